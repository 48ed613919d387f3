/* Floats and their bits. Nothing here branches, so the compiler can vectorize a loop around it. */

#pragma once

#include <float.h>
#include <math.h>

#include "common.h"

/* These would change bits. The build fails, and the install goes on with NumPy alone. Methods 0 and
   16 are those that work a float out as a float, and GCC tells of any flag that breaks IEEE 754. */
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ ||       \
    (FLT_EVAL_METHOD != 0 && FLT_EVAL_METHOD != 16) || \
    (defined(__GCC_IEC_559) && __GCC_IEC_559 == 0)
#error "the loops need IEEE 754 arithmetic"
#endif

/* Patterns of bits. Infinity's is also the mask of the exponent. */
#define F32_SIGN 0x80000000u
#define F32_MAGNITUDE 0x7FFFFFFFu
#define F32_INFINITY 0x7F800000u
#define F32_FRACTION 0x007FFFFFu
#define F32_LEAST_NORMAL 0x00800000
#define F32_NAN 0x7FFFFFFFu /* NVIDIA's */
#define F16_SIGN 0x8000
#define F16_MAGNITUDE 0x7FFF
#define F16_INFINITY 0x7C00
#define F16_LEAST_NORMAL 0x0400
#define F16_NAN 0x7FFFu
#define E4M3_SIGN 0x80
#define E4M3_MAGNITUDE 0x7F /* and its only NaN */
#define TF32_DIGITS 0xFFFFE000u
#define F64_INFINITY 0x7FF0000000000000u
#define F64_BELOW_F32 ((uint64_t)0x1FFFFFFF) /* the digits that an f32 lacks */

enum {
    F16_FRACTION_BITS = 10,
    F32_FRACTION_BITS = 23,
    F64_FRACTION_BITS = 52,
    F32_SPARE_BITS = F32_FRACTION_BITS - F16_FRACTION_BITS,
    F16_BIAS = 15,
    F32_BIAS = 127,
    F64_BIAS = 1023,
    F16_LEAST_EXPONENT = 1 - F16_BIAS,
    F32_LEAST_EXPONENT = 1 - F32_BIAS,
    F16_OVERFLOW = 65536, /* the first power of two that is no f16 */
};

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint64_t bits_of_double(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE double double_of(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The bits but the sign. They are ordered as the magnitudes are, with NaNs above infinity. */
INLINE int32_t magnitude_of(float value) { return (int32_t)(bits_of(value) & F32_MAGNITUDE); }

INLINE bool is_nan(float value) { return magnitude_of(value) > (int32_t)F32_INFINITY; }

INLINE bool is_finite(float value) { return magnitude_of(value) < (int32_t)F32_INFINITY; }

/* Of a magnitude. A denormal's is one below the least. */
INLINE int32_t exponent_of(int32_t magnitude) {
    return (magnitude >> F32_FRACTION_BITS) - F32_BIAS;
}

/* 2 ** exponent, which must be a normal value of the type. */
INLINE float float_power(int32_t exponent) {
    return float_of((uint32_t)(exponent + F32_BIAS) << F32_FRACTION_BITS);
}

INLINE double double_power(int32_t exponent) {
    return double_of((uint64_t)(uint32_t)(exponent + F64_BIAS) << F64_FRACTION_BITS);
}

INLINE float from_half(uint16_t bits) {
    int32_t magnitude = bits & F16_MAGNITUDE;
    uint32_t rebias = (F32_BIAS - F16_BIAS) << F32_FRACTION_BITS;
    uint32_t normal = ((uint32_t)magnitude << F32_SPARE_BITS) + rebias;
    uint32_t denormal = bits_of((float)magnitude * 0x1p-24f); /* it counts steps of 2 ** -24 */
    uint32_t widened = magnitude < F16_LEAST_NORMAL ? denormal : normal;
    widened |= magnitude >= F16_INFINITY ? F32_INFINITY : 0;
    return float_of(widened | ((uint32_t)(bits & F16_SIGN) << 16));
}

/* The bits of an f16 that is 256 times smaller than the e4m3 in the low byte of `bits`. */
INLINE uint16_t e4m3_as_half(uint16_t bits) {
    uint16_t magnitude = bits & E4M3_MAGNITUDE;
    /* The shift puts the 3 bits of the fraction at the top of an f16's 10. */
    uint16_t widened = magnitude == E4M3_MAGNITUDE ? F16_NAN : (uint16_t)(magnitude << 7);
    return widened | (uint16_t)((bits & E4M3_SIGN) << 8);
}

/* `a * b + c`, rounded once, with the CPU's instruction or without. */
INLINE float fused(float a, float b, float c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    return fmaf(a, b, c);
#else
    double product = (double)a * b; /* exact */
    double total = product + c;
    /* Knuth's two-sum gives exactly what the sum lost, or a NaN if the total is not finite. */
    double from_c = total - product;
    double error = (product - (total - from_c)) + (c - from_c);
    /* An inexact total is cut toward zero, and an odd last bit stands for the rest. Then it is
       never a tie between two floats, so the second rounding is right. */
    uint64_t bits = bits_of_double(total);
    uint64_t overshot = (bits ^ bits_of_double(error)) >> 63; /* 1 if the signs differ */
    double odd = double_of((bits - overshot) | 1);
    return (float)(fabs(error) > 0 ? odd : total);
#endif
}

/* Adding a power of two whose last bit is one f16 step rounds. The low bits of that sum then count
   the steps, and the power gives the exponent. */
INLINE uint32_t nearest_half(float value) {
    int32_t magnitude = smaller(magnitude_of(value), magnitude_of(F16_OVERFLOW));
    int32_t exponent = larger(exponent_of(magnitude), F16_LEAST_EXPONENT);
    float power = float_power(exponent + F32_SPARE_BITS);
    uint32_t steps = bits_of(float_of(magnitude) + power) - bits_of(power);
    /* The steps include the leading 1, which carries into the exponent. */
    uint32_t narrowed = steps + ((uint32_t)(exponent - F16_LEAST_EXPONENT) << F16_FRACTION_BITS);
    uint32_t sign = (bits_of(value) & F32_SIGN) >> 16;
    return is_nan(value) ? F16_NAN : (sign | narrowed);
}

/* The f32 next to `sum` toward zero, but infinity where it overflows. A denormal is rounded. */
INLINE float cut_to_f32(double sum) {
    double digits = double_of(bits_of_double(sum) & ~F64_BELOW_F32);
    return (float)digits;
}
