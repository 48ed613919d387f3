/* The special function unit. numerics/sfu.py has the model.

   A table is (3, rows): all constant coefficients, then the linear, then the quadratic ones. */

#pragma once

#include "floats.h"

enum {
    X_BITS = 17, /* of an argument. Those above them choose the row. */
    CHUNK = 256, /* lanes whose intermediate values stay in the cache */
};

/* The operand of ex2 with 23 bits after the point. */
INLINE int32_t exp2_argument(float value) {
    bool is_negative = bits_of(value) >> 31;
    /* From these on, the result is zero or infinity. */
    int32_t most = is_negative ? magnitude_of(127) : magnitude_of(128);
    int32_t magnitude = smaller(magnitude_of(value), most);
    int32_t fixed = (int32_t)(float_of(magnitude) * 0x1p23f);
    /* A negative fraction is inverted, not negated, which leaves it one step lower. */
    int32_t negative = (fixed & F32_FRACTION) ? ~fixed : -fixed;
    return is_negative ? negative : fixed;
}

/* sfu.squares, of an `x` without its two lowest bits. They never count. */
INLINE uint16_t square(uint16_t upper) {
    uint16_t total = 0;
#pragma GCC unroll 15
    for (int bit = 0; bit < 15; bit++) {
        /* All ones or zero: the bit moves to the sign's place, and is then spread. */
        uint16_t if_set = (int16_t)(upper << (15 - bit)) >> 15;
        total += if_set & (upper >> (14 - bit));
    }
    return total >> 1;
}

/* Of at most CHUNK arguments. Each stage has its own loop, so all but the last are vectorized. */
static void interpolate_chunk(double *restrict sums, const uint32_t *arguments, int length,
                              const double *table, int32_t rows) {
    uint16_t uppers[CHUNK];
    int32_t chosen[CHUNK];
    double xs[CHUNK], squares[CHUNK];
    for (int i = 0; i < length; i++) {
        int32_t x = arguments[i] & ((1 << X_BITS) - 1);
        chosen[i] = smaller(arguments[i] >> X_BITS, rows - 1);
        xs[i] = x;
        uppers[i] = x >> 2;
    }
    for (int i = 0; i < length; i++)
        squares[i] = square(uppers[i]);
    const double *linear = table + rows;
    const double *quadratic = linear + rows;
#pragma GCC unroll 4
    for (int i = 0; i < length; i++)
        sums[i] = quadratic[chosen[i]] * squares[i] + linear[chosen[i]] * xs[i] + table[chosen[i]];
}

/* sfu._interpolate */
EXPORTED void interpolate(double *sums, const uint32_t *arguments, int64_t count,
                          const double *table, int32_t rows) {
    for (int64_t first = 0; first < count; first += CHUNK) {
        int length = count - first < CHUNK ? count - first : CHUNK;
        interpolate_chunk(sums + first, arguments + first, length, table, rows);
    }
}

/* sfu.exp2 */
EXPORTED void exp2_approximately(uint32_t *restrict result, const float *values, int64_t count,
                                 const double *table, int32_t rows) {
    for (int64_t first = 0; first < count; first += CHUNK) {
        int length = count - first < CHUNK ? count - first : CHUNK;
        int32_t fixed[CHUNK];
        uint32_t fractions[CHUNK];
        for (int i = 0; i < length; i++) {
            fixed[i] = exp2_argument(values[first + i]);
            fractions[i] = fixed[i] & F32_FRACTION;
        }
        double sums[CHUNK];
        interpolate_chunk(sums, fractions, length, table, rows);
        for (int i = 0; i < length; i++) {
            /* The whole part already lies where an f32 has its exponent. */
            uint32_t bits = bits_of(cut_to_f32(sums[i])) + (fixed[i] & ~F32_FRACTION);
            uint32_t flushed = (bits & F32_INFINITY) ? bits : (bits & F32_SIGN);
            result[first + i] = is_nan(values[first + i]) ? F32_NAN : flushed;
        }
    }
}
