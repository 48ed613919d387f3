/* The record of which memory a launch's share of blocks has accessed. */

#pragma once

#include "common.h"

INLINE bool mark_items(char *restrict flags, uint64_t items, const int64_t *indices, int64_t count,
                       int32_t shift, int width) {
    for (int64_t i = 0; i < count; i++) {
        uint64_t item = (uint64_t)indices[i] >> shift;
        if (item >= items)
            return false;
        memset(flags + item * width, 1, width);
    }
    return true;
}

/* footprint._mark_lines and _mark_bytes. Each index names the item `index >> shift`, whose `width`
   flags are set. It stops and returns false at one that lies outside the `size` flags. */
EXPORTED bool mark(char *flags, int64_t size, const int64_t *indices, int64_t count, int32_t shift,
                   int32_t width) {
    switch (width) {
    case 1: return mark_items(flags, size, indices, count, shift, 1);
    case 4: return mark_items(flags, size / 4, indices, count, shift, 4);
    case 8: return mark_items(flags, size / 8, indices, count, shift, 8);
    case 16: return mark_items(flags, size / 16, indices, count, shift, 16);
    default: return mark_items(flags, size / width, indices, count, shift, width);
    }
}
