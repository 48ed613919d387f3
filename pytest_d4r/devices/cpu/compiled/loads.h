/* Loads from shared memory. Memory.load is their reference, and reports what they refuse. */

#pragma once

#include "common.h"

/* Lane i has `limit` bytes from `memory + starts[i]`, and wants those at `addresses[i] + offset`.
   calls.py repeats this declaration. */
struct accesses {
    const char *memory;
    const int64_t *starts;
    const uint32_t *addresses;
    int64_t count;
    int64_t limit;
    uint32_t offset;
};

/* Each block's memory is far from the last one's, so the CPU cannot guess what comes next. It is
   told of the lane that is AHEAD, once in each RUN of lanes. */
enum { AHEAD = 256, RUN = 8 };

/* It wraps around, so one that is negative counts as too large. */
INLINE uint32_t address_of(const struct accesses *accesses, int64_t lane) {
    return accesses->addresses[lane] + accesses->offset;
}

INLINE const char *item_of(const struct accesses *accesses, int64_t lane) {
    return accesses->memory + accesses->starts[lane] + address_of(accesses, lane);
}

/* For a lane whose address has not been checked. C allows no pointer that leaves its array, so the
   sum is made of integers. A prefetch never faults. */
INLINE void prefetch_item(const struct accesses *accesses, int64_t lane) {
    uintptr_t start = (uintptr_t)(accesses->memory + accesses->starts[lane]);
    __builtin_prefetch((const void *)(start + address_of(accesses, lane)));
}

/* Whether some addresses are in bounds and aligned, told from the highest and from the OR of all.
   A size is a power of two. */
INLINE bool is_sound(const struct accesses *accesses, uint32_t highest, uint32_t any, int size) {
    return (int64_t)highest + size <= accesses->limit && !(any & (size - 1));
}

INLINE void copy_items(char *restrict result, const struct accesses *restrict accesses, int size) {
    int64_t lane = 0;
    for (; lane + AHEAD < accesses->count; lane += RUN) {
        prefetch_item(accesses, lane + AHEAD);
        for (int64_t each = lane; each < lane + RUN; each++)
            memcpy(result + each * size, item_of(accesses, each), size);
    }
    for (; lane < accesses->count; lane++)
        memcpy(result + lane * size, item_of(accesses, lane), size);
}

/* `ld.shared`, whose result is (lanes, size). Returns false if an access is out of bounds or
   misaligned, or has a size that is not listed. */
EXPORTED bool load(char *result, const struct accesses *accesses, int64_t size) {
    uint32_t highest = 0;
    uint32_t any = 0;
    for (int64_t lane = 0; lane < accesses->count; lane++) {
        uint32_t address = address_of(accesses, lane);
        highest = address > highest ? address : highest;
        any |= address;
    }
    if (!is_sound(accesses, highest, any, size))
        return false;
    /* With a constant size, each copy is one instruction. */
    switch (size) {
    case 1: copy_items(result, accesses, 1); return true;
    case 2: copy_items(result, accesses, 2); return true;
    case 4: copy_items(result, accesses, 4); return true;
    case 8: copy_items(result, accesses, 8); return true;
    case 16: copy_items(result, accesses, 16); return true;
    default: return false;
    }
}

enum { TILE_ROWS = 8 };
typedef uint16_t tile_row __attribute__((vector_size(16)));

/* Interleaving the first half of the rows with the second, three times, transposes. */
INLINE void transpose_tile(tile_row rows[TILE_ROWS]) {
    for (int round = 0; round < 3; round++) {
        tile_row mixed[TILE_ROWS];
        for (int n = 0; n < 4; n++) {
            mixed[2 * n] = SHUFFLE(tile_row, rows[n], rows[n + 4], 0, 8, 1, 9, 2, 10, 3, 11);
            mixed[2 * n + 1] = SHUFFLE(tile_row, rows[n], rows[n + 4], 4, 12, 5, 13, 6, 14, 7, 15);
        }
        for (int n = 0; n < TILE_ROWS; n++)
            rows[n] = mixed[n];
    }
}

/* `ldmatrix`, whose result is (tiles, lanes). Returns false as `load` does. Each 8 lanes of a warp
   give the rows of one tile, and the tile's 32 words then go to the warp's lanes in order. */
EXPORTED bool load_tiles(uint32_t *restrict result, const struct accesses *restrict accesses,
                         int32_t tiles, bool transposes) {
    for (int64_t first = 0; first < accesses->count; first += WARP)
        for (int tile = 0; tile < tiles; tile++) {
            tile_row rows[TILE_ROWS];
            for (int row = 0; row < TILE_ROWS; row++) {
                int64_t lane = first + tile * TILE_ROWS + row;
                uint32_t address = address_of(accesses, lane);
                if (!is_sound(accesses, address, address, sizeof(tile_row)))
                    return false;
                if (row % 2 == 0 && lane + AHEAD < accesses->count)
                    prefetch_item(accesses, lane + AHEAD);
                memcpy(&rows[row], item_of(accesses, lane), sizeof(tile_row));
            }
            if (transposes)
                transpose_tile(rows);
            memcpy(result + tile * accesses->count + first, rows, sizeof rows);
        }
    return true;
}
