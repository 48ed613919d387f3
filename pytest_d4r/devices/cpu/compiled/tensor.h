/* `d = a @ b + c` of floats or bytes, from registers to registers. The references for every bit
   are numerics/tensor.py and matrices._integer_product.

   A sum of floats is made in steps. Each adds a few products to the total so far:

   1. It finds the `top`, the largest exponent among those terms.
   2. It scales each term by 2 ** (KEPT_BITS - top), and cuts it to an integer.
   3. It adds the integers, scales the sum back, and rounds once. */

#pragma once

#include "fragments.h"

enum {
    MOST_SUMS = 256,
    KEPT_BITS = 25,
    LEAST_TOP_FOR_F16 = -21, /* by the type of d */
    LEAST_TOP_FOR_F32 = -133,
    OF_ZERO = -1000, /* the exponent of a zero, so low that its products never count */
};

#define EACH_TERM(k, at) _Pragma("GCC unroll 16") for (int k = 0; k < at.terms; k++)
#define EACH_SUM(row, column, step)                  \
    for (int row = 0; row < step->form->rows; row++) \
        for (int column = 0; column < step->form->columns; column++)

/* calls.py repeats this declaration. */
struct product {
    int32_t rows, columns, depth;
    int32_t step_depth;  /* how many products one step adds: 4, 8 or 16 */
    int32_t adds_c_last; /* the steps then start from zero */
    int32_t saturates;   /* of integers */
    struct fragment d, a, b, c; /* b is given column by column */
};

/* Returns whether all values are finite. `is_wide` says that they have the range of an f32. */
static bool find_exponents(struct matrix *matrix, int elements, bool is_wide) {
    int32_t least = is_wide ? F32_LEAST_EXPONENT : F16_LEAST_EXPONENT;
    /* Where the sums are f16, an f32 denormal in c counts as zero. */
    int32_t largest_zero = is_wide ? 0 : F32_FRACTION;
    int32_t largest[GROUP] = {0};
    for (int e = 0; e < elements; e++)
        EACH_WARP(w) {
            int32_t magnitude = magnitude_of(matrix->values[e][w]);
            int32_t exponent = larger(exponent_of(magnitude), least);
            matrix->exponents[e][w] = magnitude > largest_zero ? exponent : OF_ZERO;
            largest[w] = larger(largest[w], magnitude);
        }
    bool are_finite = true;
    EACH_WARP(w) are_finite &= is_finite(float_of(largest[w]));
    return are_finite;
}

/* As cut_to_f32, also where the result is denormal. */
INLINE float cut_to_any_f32(double sum) {
    float near = cut_to_f32(sum);
    bool overshot = (fabs(near) > fabs(sum)) & is_finite(near);
    return float_of(bits_of(near) - overshot); /* one step back toward zero */
}

/* Adding a number whose last bit is one f16 step rounds, and taking it away again is exact. That is
   the binade times 2 ** (52 - 10), and times 1.5 so that a negative sum keeps its exponent too. */
INLINE float round_to_f16(double sum) {
    double binade = double_of(bits_of_double(sum) & F64_INFINITY);
    double shifter = (binade > 0x1p-14 ? binade : 0x1p-14) * 0x1.8p42;
    float rounded = (float)((sum + shifter) - shifter);
    bool fits = magnitude_of(rounded) < magnitude_of(F16_OVERFLOW);
    return fits ? rounded : copysignf(INFINITY, rounded);
}

/* One step: `totals += a @ b`, over the terms from `first`. Each pass below goes over all sums, so
   that the CPU can overlap one sum with the next. */
struct step {
    const struct product *form;
    struct matrix *a, *b, *totals;
    int first;
    _Alignas(64) int16_t tops[MOST_SUMS][GROUP]; /* what the terms are aligned to */
    _Alignas(64) int32_t sums[MOST_SUMS][GROUP]; /* of the products, aligned and cut */
};

/* Where one sum's terms start in a and in b, how many there are, and its place in the totals. */
struct place {
    int in_a, in_b, terms, sum;
};

INLINE struct place place_of(const struct step *step, int row, int column, int terms) {
    return (struct place){
        .in_a = row * step->form->depth + step->first,
        .in_b = column * step->form->depth + step->first,
        .terms = terms,
        .sum = row * step->form->columns + column,
    };
}

INLINE void find_top(struct step *step, struct place at) {
    int16_t least = step->form->d.type == F16 ? LEAST_TOP_FOR_F16 : LEAST_TOP_FOR_F32;
    const int16_t *of_total = step->totals->exponents[at.sum];
    int16_t top[GROUP];
    EACH_WARP(w) top[w] = of_total[w] > least ? of_total[w] : least;
    EACH_TERM(k, at) EACH_WARP(w) {
        int16_t exponent = step->a->exponents[at.in_a + k][w] + step->b->exponents[at.in_b + k][w];
        top[w] = exponent > top[w] ? exponent : top[w];
    }
    EACH_WARP(w) step->tops[at.sum][w] = top[w];
}

/* Each product is scaled so that a conversion to an integer cuts it. Sixteen just fit an int32. */
INLINE void add_wide_products(struct step *step, struct place at) {
    double scale[GROUP];
    EACH_WARP(w) scale[w] = double_power(KEPT_BITS - step->tops[at.sum][w]);
    int32_t sum[GROUP] = {0};
    EACH_TERM(k, at) EACH_WARP(w) {
        double product = (double)step->a->values[at.in_a + k][w] * step->b->values[at.in_b + k][w];
        sum[w] += (int32_t)(product * scale[w]);
    }
    EACH_WARP(w) step->sums[at.sum][w] = sum[w];
}

/* Products of f16 are exact in a float, which is twice as fast. */
INLINE void add_narrow_products(struct step *step, struct place at) {
    float scale[GROUP];
    EACH_WARP(w) {
        /* Beyond these limits the scale might be no float. Below them all products are zero, and
           above them one is not finite. */
        int32_t top = smaller(larger(step->tops[at.sum][w], 2 * F16_LEAST_EXPONENT), F32_BIAS);
        scale[w] = float_power(KEPT_BITS - top);
    }
    int32_t sum[GROUP] = {0};
    EACH_TERM(k, at) EACH_WARP(w) {
        float product = step->a->values[at.in_a + k][w] * step->b->values[at.in_b + k][w];
        sum[w] += (int32_t)(product * scale[w]);
    }
    EACH_WARP(w) step->sums[at.sum][w] = sum[w];
}

/* Of the step's products and of the total `before` it, which is cut as they were. */
INLINE double exact_total(const struct step *step, int sum, int w, float before) {
    double scale = double_power(KEPT_BITS - step->tops[sum][w]);
    /* This negates the exponent, which gives 1 / scale without a division. */
    double unit = double_of(2 * bits_of_double(1) - bits_of_double(scale));
    int32_t addend = (int32_t)(before * scale);
    return ((double)step->sums[sum][w] + addend) * unit;
}

/* Whether they have the range of an f32. The others fit an f16. */
INLINE bool has_wide_factors(const struct product *form) {
    return form->a.type == BF16 || form->a.type == TF32;
}

INLINE void add_products(struct step *restrict step, int terms) {
    EACH_SUM(row, column, step) find_top(step, place_of(step, row, column, terms));
    if (has_wide_factors(step->form))
        EACH_SUM(row, column, step) add_wide_products(step, place_of(step, row, column, terms));
    else
        EACH_SUM(row, column, step) add_narrow_products(step, place_of(step, row, column, terms));
}

static void run_finite_step(struct step *restrict step) {
    /* With a constant, the loops over the terms are unrolled. */
    switch (step->form->step_depth) {
    case 4: add_products(step, 4); break;
    case 8: add_products(step, 8); break;
    case 16: add_products(step, 16); break;
    }
    for (int sum = 0; sum < step->form->rows * step->form->columns; sum++) {
        float *restrict total = step->totals->values[sum];
        if (step->form->d.type == F16)
            EACH_WARP(w) total[w] = round_to_f16(exact_total(step, sum, w, total[w]));
        else if (has_wide_factors(step->form)) /* adding zero turns an underflow's -0 into +0 */
            EACH_WARP(w) total[w] = cut_to_any_f32(exact_total(step, sum, w, total[w])) + 0.0f;
        else
            EACH_WARP(w) total[w] = cut_to_f32(exact_total(step, sum, w, total[w]));
    }
}

INLINE void zero_if_not_finite(float *values) {
    EACH_WARP(w) values[w] = is_finite(values[w]) ? values[w] : 0;
}

/* A sum with an infinity or a NaN among its terms has IEEE 754's result. */
static void run_any_step(struct step *restrict step) {
    int terms = step->form->step_depth;
    double plain[MOST_SUMS][GROUP]; /* the sums as IEEE 754 has them */
    EACH_SUM(row, column, step) {
        struct place at = place_of(step, row, column, terms);
        EACH_WARP(w) plain[at.sum][w] = step->totals->values[at.sum][w];
        for (int k = 0; k < terms; k++) EACH_WARP(w) {
            double left = step->a->values[at.in_a + k][w];
            plain[at.sum][w] += left * step->b->values[at.in_b + k][w];
        }
        zero_if_not_finite(step->totals->values[at.sum]);
    }
    /* C does not define the integer of such a term, and no finite result depends on one. */
    for (int row = 0; row < step->form->rows; row++)
        for (int k = 0; k < terms; k++)
            zero_if_not_finite(step->a->values[place_of(step, row, 0, terms).in_a + k]);
    for (int column = 0; column < step->form->columns; column++)
        for (int k = 0; k < terms; k++)
            zero_if_not_finite(step->b->values[place_of(step, 0, column, terms).in_b + k]);
    run_finite_step(step);
    for (int sum = 0; sum < step->form->rows * step->form->columns; sum++) {
        float *total = step->totals->values[sum];
        EACH_WARP(w) total[w] = fabs(plain[sum][w]) <= DBL_MAX ? total[w] : (float)plain[sum][w];
    }
}

/* `totals += a @ b`. It spoils a and b. */
static void run_steps(const struct product *form, struct matrix *a, struct matrix *b,
                      struct matrix *totals) {
    struct step step; /* an initializer would clear its arrays, which takes long */
    step.form = form;
    step.a = a;
    step.b = b;
    step.totals = totals;
    bool are_finite = find_exponents(a, form->rows * form->depth, has_wide_factors(form));
    are_finite &= find_exponents(b, form->columns * form->depth, has_wide_factors(form));
    for (step.first = 0; step.first < form->depth; step.first += form->step_depth) {
        are_finite &= find_exponents(totals, form->rows * form->columns, form->d.type == F32);
        if (are_finite)
            run_finite_step(&step);
        else
            run_any_step(&step);
    }
}

/* A sum of products of bytes stays below 2**24, so it is exact in a float. */
static void add_integers(const struct product *form, const struct matrix *a, const struct matrix *b,
                         struct matrix *restrict totals) {
    for (int row = 0; row < form->rows; row++)
        for (int column = 0; column < form->columns; column++) {
            const float(*left)[GROUP] = &a->values[row * form->depth];
            const float(*right)[GROUP] = &b->values[column * form->depth];
            float sum[GROUP] = {0};
            for (int k = 0; k < form->depth; k++)
                EACH_WARP(w) sum[w] += left[k][w] * right[k][w];
            float *total = totals->values[row * form->columns + column]; /* the bits of an s32 */
            EACH_WARP(w) {
                int64_t exact = (int64_t)(int32_t)bits_of(total[w]) + (int32_t)sum[w];
                int32_t limit = exact < 0 ? INT32_MIN : INT32_MAX;
                bool is_limited = form->saturates && exact != (int32_t)exact;
                total[w] = float_of(is_limited ? limit : (int32_t)exact);
            }
        }
}

/* `mma` and `wmma.mma`.
   `registers` are those of d, a, b and c in turn, each with a word for every lane. */
EXPORTED void multiply_add(const struct product *form, uint32_t *const *registers, int64_t warps) {
    const uint32_t *const *in_a = (const uint32_t *const *)registers + form->d.registers;
    const uint32_t *const *in_b = in_a + form->a.registers;
    const uint32_t *const *in_c = in_b + form->b.registers;
    int sums = form->rows * form->columns;
    _Alignas(64) struct matrix a, b, c, from_zero;
    for (int64_t first = 0; first < warps; first += GROUP) {
        struct group group = {
            .first = first,
            .count = warps - first < GROUP ? warps - first : GROUP,
            .has_next = first + 2 * GROUP <= warps,
        };
        read_matrix(&a, form->rows * form->depth, &form->a, in_a, group);
        read_matrix(&b, form->columns * form->depth, &form->b, in_b, group);
        read_matrix(&c, sums, &form->c, in_c, group);
        if (form->d.type == S32) {
            add_integers(form, &a, &b, &c);
        } else if (form->adds_c_last) {
            memset(from_zero.values, 0, sums * sizeof from_zero.values[0]);
            run_steps(form, &a, &b, &from_zero);
            for (int e = 0; e < sums; e++)
                EACH_WARP(w) c.values[e][w] += from_zero.values[e][w];
        } else {
            run_steps(form, &a, &b, &c);
        }
        write_matrix(&c, sums, &form->d, registers, group);
    }
}
