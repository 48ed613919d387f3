/* The f32 instructions that stand around `mma` in a network, and would take most of its time. */

#pragma once

#include "floats.h"

/* formats._nearest_half */
EXPORTED void nearest_halves(uint16_t *restrict result, const float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        result[i] = nearest_half(values[i]);
}

/* `cvt.rn.f16x2.f32` in conversions._pair */
EXPORTED void nearest_pairs(uint32_t *restrict result, const float *high, const float *low,
                            int64_t count) {
    for (int64_t i = 0; i < count; i++)
        result[i] = (nearest_half(high[i]) << 16) | nearest_half(low[i]);
}

enum operation { ADD, SUB, MUL, FMA }; /* calls.py repeats it */

INLINE float flushed_if(bool ftz, float value) {
    bool is_flushed = ftz & (magnitude_of(value) < F32_LEAST_NORMAL);
    return float_of(bits_of(value) & (is_flushed ? F32_SIGN : ~0u));
}

INLINE bool compute_all(uint32_t *restrict result, const float *const *operands, int64_t count,
                        enum operation operation, bool ftz) {
    const float *as = operands[0];
    const float *bs = operands[1];
    const float *cs = operands[operation == FMA ? 2 : 1]; /* the others have no third */
    uint32_t least = ~0u; /* of the magnitudes less one, which wraps a zero to the top */
    for (int64_t i = 0; i < count; i++) {
        float a = flushed_if(ftz, as[i]);
        float b = flushed_if(ftz, bs[i]);
        float value = operation == ADD   ? a + b
                      : operation == SUB ? a - b
                      : operation == MUL ? a * b
                                         : fused(a, b, flushed_if(ftz, cs[i]));
        result[i] = is_nan(value) ? F32_NAN : bits_of(value);
        uint32_t lowered = (uint32_t)magnitude_of(value) - 1;
        least = lowered < least ? lowered : least;
    }
    /* The least normal value is in doubt too: it may have been rounded up from a denormal. */
    return !ftz || least >= F32_LEAST_NORMAL;
}

INLINE bool compute(uint32_t *result, const float *const *operands, int64_t count,
                    enum operation operation, bool ftz) {
    return ftz ? compute_all(result, operands, count, operation, true)
               : compute_all(result, operands, count, operation, false);
}

/* floats.narrow_operation, for f32 to nearest. It returns false if `ftz` might flush a result.
   Each call below has constants, so that the loop has no choices left in it. */
EXPORTED bool arithmetic(uint32_t *result, const float *const *operands, int64_t count,
                         int32_t operation, bool ftz) {
    switch (operation) {
    case ADD: return compute(result, operands, count, ADD, ftz);
    case SUB: return compute(result, operands, count, SUB, ftz);
    case MUL: return compute(result, operands, count, MUL, ftz);
    default: return compute(result, operands, count, FMA, ftz);
    }
}
