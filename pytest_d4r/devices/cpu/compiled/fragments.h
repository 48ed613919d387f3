/* Moves matrices between a warp's registers and arrays of floats, as ../fragments.py does.

   A register has each warp's 32 words side by side. Here the order is the other way around: the
   same element of GROUP warps lies side by side. The innermost loops go over those warps, and the
   compiler turns each into a few vector instructions. */

#pragma once

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "floats.h"

enum {
    GROUP = 16,
    MOST_ELEMENTS = 512, /* of a matrix */
    MOST_WORDS = 8 * WARP,
    WORDS_IN_A_LINE = 16, /* of the cache */
};

/* Unrolled first, this loop would not be vectorized. */
#define EACH_WARP(w) _Pragma("GCC unroll 1") for (int w = 0; w < GROUP; w++)

/* calls.py repeats these two declarations. */
enum type { F16, BF16, TF32, F32, E4M3, E5M2, S8, U8, S32 };

struct fragment {
    int32_t type;
    int32_t registers;
    /* For each element of the matrix: its word among the warp's, and its lowest bit there. */
    int32_t words[MOST_ELEMENTS];
    int32_t shifts[MOST_ELEMENTS];
};

struct matrix {
    float values[MOST_ELEMENTS][GROUP];
    int16_t exponents[MOST_ELEMENTS][GROUP]; /* tensor.h works them out */
};

/* A fragment's registers: the word of lane l in register r is row `r * WARP + l`. */
typedef uint32_t words_t[MOST_WORDS][GROUP];

/* The `count` warps from `first`. Only the last group can have fewer than GROUP. */
struct group {
    int64_t first;
    int count;
    bool has_next; /* whether a whole group follows */
};

/* Four words, anywhere in an array of words. */
typedef uint32_t quad __attribute__((vector_size(16), aligned(4), may_alias));

/* Copies 4x4 words, with rows as columns. Each row is `step` words after the last. */
INLINE void transpose_quads(uint32_t *to, int to_step, const uint32_t *from, int from_step) {
    quad rows[4];
    for (int n = 0; n < 4; n++)
        rows[n] = *(const quad *)(from + n * from_step);
    /* Interleaving the first half with the second, twice, transposes. */
    for (int round = 0; round < 2; round++) {
        quad mixed[4];
        for (int n = 0; n < 2; n++) {
            mixed[2 * n] = SHUFFLE(quad, rows[n], rows[n + 2], 0, 4, 1, 5);
            mixed[2 * n + 1] = SHUFFLE(quad, rows[n], rows[n + 2], 2, 6, 3, 7);
        }
        for (int n = 0; n < 4; n++)
            rows[n] = mixed[n];
    }
    for (int n = 0; n < 4; n++)
        *(quad *)(to + n * to_step) = rows[n];
}

/* `from` is (rows, columns), and both are multiples of 4. */
INLINE void transpose(uint32_t *restrict to, const uint32_t *from, int rows, int columns) {
    for (int row = 0; row < rows; row += 4)
        for (int column = 0; column < columns; column += 4)
            transpose_quads(to + column * rows + row, rows, from + row * columns + column, columns);
}

static void read_words(words_t words, const uint32_t *const *registers, int count,
                       struct group group) {
    uint32_t padded[GROUP * WARP];
    for (int r = 0; r < count; r++) {
        const uint32_t *lanes = registers[r] + group.first * WARP;
        for (int lane = 0; group.has_next && lane < GROUP * WARP; lane += WORDS_IN_A_LINE)
            __builtin_prefetch(lanes + GROUP * WARP + lane, /* to write */ 0, /* into L2 */ 2);
        if (group.count < GROUP) { /* the warps that it lacks work on zeros */
            memset(padded, 0, sizeof padded);
            memcpy(padded, lanes, group.count * WARP * sizeof *lanes);
            lanes = padded;
        }
        transpose((uint32_t *)&words[r * WARP], lanes, GROUP, WARP);
    }
}

static void write_words(words_t words, uint32_t *const *registers, int count, struct group group) {
    uint32_t lanes[GROUP * WARP];
    for (int r = 0; r < count; r++) {
        transpose(lanes, (uint32_t *)&words[r * WARP], WARP, GROUP);
        memcpy(registers[r] + group.first * WARP, lanes, group.count * WARP * sizeof *lanes);
    }
}

INLINE void from_halves(float *restrict values, const uint16_t *halves) {
#ifdef __F16C__
    for (int w = 0; w < GROUP; w += 8)
        _mm256_storeu_ps(values + w, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(halves + w))));
#else
    EACH_WARP(w) values[w] = from_half(halves[w]);
#endif
}

/* One element of each warp, from bit `shift` of its word. A float holds any of them exactly. */
INLINE void decode(float *restrict values, const uint32_t *words, int shift, enum type type) {
    uint16_t parts[GROUP];
    EACH_WARP(w) parts[w] = words[w] >> shift;
    switch (type) {
    case F32:
    case S32: /* it travels as the float with its bits */
        EACH_WARP(w) values[w] = float_of(words[w]);
        break;
    case TF32:
        EACH_WARP(w) values[w] = float_of(words[w] & TF32_DIGITS);
        break;
    case BF16:
        EACH_WARP(w) values[w] = float_of((uint32_t)parts[w] << 16);
        break;
    case F16:
        from_halves(values, parts);
        break;
    case E5M2: /* the upper half of an f16 */
        EACH_WARP(w) parts[w] <<= 8;
        from_halves(values, parts);
        break;
    case S8:
        EACH_WARP(w) values[w] = (int8_t)parts[w];
        break;
    case U8:
        EACH_WARP(w) values[w] = (uint8_t)parts[w];
        break;
    case E4M3:
        EACH_WARP(w) parts[w] = e4m3_as_half(parts[w]);
        from_halves(values, parts);
        EACH_WARP(w) values[w] *= 256;
        break;
    }
}

static void read_matrix(struct matrix *restrict matrix, int elements,
                        const struct fragment *fragment, const uint32_t *const *registers,
                        struct group group) {
    _Alignas(64) words_t words;
    read_words(words, registers, fragment->registers, group);
    for (int e = 0; e < elements; e++)
        decode(matrix->values[e], words[fragment->words[e]], fragment->shifts[e], fragment->type);
}

/* Of f16, s32 or f32, which are the types that a sum can have. */
static void write_matrix(const struct matrix *restrict matrix, int elements,
                         const struct fragment *fragment, uint32_t *const *registers,
                         struct group group) {
    _Alignas(64) words_t words;
    memset(words, 0, fragment->registers * WARP * sizeof words[0]);
    for (int e = 0; e < elements; e++) {
        uint32_t *word = words[fragment->words[e]];
        int shift = fragment->shifts[e];
        const float *value = matrix->values[e];
        if (fragment->type == F16)
            EACH_WARP(w) word[w] |= nearest_half(value[w]) << shift;
        else if (fragment->type == S32)
            EACH_WARP(w) word[w] = bits_of(value[w]);
        else
            EACH_WARP(w) word[w] = is_nan(value[w]) ? F32_NAN : bits_of(value[w]);
    }
    write_words(words, registers, fragment->registers, group);
}
