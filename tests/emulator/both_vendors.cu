// Kernels that clang builds for AMD and for NVIDIA, and whose every output bit is defined.
// A thread reads six words, and each PUT writes one more row of the output.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef long long i64;
typedef _Float16 half;
typedef half half2 __attribute__((ext_vector_type(2)));
typedef short short2 __attribute__((ext_vector_type(2)));
typedef u16 ushort2 __attribute__((ext_vector_type(2)));
typedef u32 uint4 __attribute__((ext_vector_type(4)));

#define DEVICE __attribute__((device))
#define INLINE DEVICE static inline __attribute__((always_inline))
#define CALLED DEVICE __attribute__((noinline))
#define SHARED __attribute__((shared))
#define AS(type, value) __builtin_bit_cast(type, value)
#define MIN __builtin_elementwise_min
#define MAX __builtin_elementwise_max

#ifdef __HIP__
#define THREAD(axis) __builtin_amdgcn_workitem_id_##axis()
#define BLOCK(axis) __builtin_amdgcn_workgroup_id_##axis()
#define SIZE(axis) __builtin_amdgcn_workgroup_size_##axis()
#define BLOCKS(axis) (__builtin_amdgcn_grid_size_##axis() / SIZE(axis))
INLINE void barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
INLINE u32 shuffle(u32 value, u32 lane) { return __builtin_amdgcn_ds_bpermute(4 * lane, value); }
INLINE u32 ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }
#else
#define THREAD(axis) __nvvm_read_ptx_sreg_tid_##axis()
#define BLOCK(axis) __nvvm_read_ptx_sreg_ctaid_##axis()
#define SIZE(axis) __nvvm_read_ptx_sreg_ntid_##axis()
#define BLOCKS(axis) __nvvm_read_ptx_sreg_nctaid_##axis()
INLINE void barrier() { __nvvm_bar_sync(0); }
INLINE u32 shuffle(u32 value, u32 lane) { return __nvvm_shfl_sync_idx_i32(-1, value, lane, 31); }
INLINE u32 ballot(bool vote) { return __nvvm_vote_ballot_sync(-1, vote); }
#endif

// The vendors give different NaNs, so every NaN is written as one.
struct Rows {
    u32* next;
    u32 stride;
    DEVICE __attribute__((always_inline)) void word(u32 value) { *next = value; next += stride; }
};
INLINE void put(Rows& rows, u32 value) { rows.word(value); }
INLINE void put(Rows& rows, int value) { rows.word(value); }
INLINE void put(Rows& rows, u64 value) { rows.word(value); rows.word(value >> 32); }
INLINE void put(Rows& rows, i64 value) { put(rows, u64(value)); }
INLINE void put(Rows& rows, float value) { rows.word(value != value ? ~0u : AS(u32, value)); }
INLINE void put(Rows& rows, double value) { put(rows, value != value ? ~0ull : AS(u64, value)); }
INLINE void put(Rows& rows, half value) { rows.word(value != value ? ~0u : AS(u16, value)); }
INLINE void put(Rows& rows, half2 value) { put(rows, half(value.x)); put(rows, half(value.y)); }
INLINE void put(Rows& rows, short2 value) { rows.word(AS(u32, value)); }
INLINE void put(Rows& rows, ushort2 value) { rows.word(AS(u32, value)); }
#define PUT(value) put(rows, value)

// `local` is the thread's number in its block. With `is_uniform`, a block's threads read the same
// words, so that AMD's compiler uses scalar instructions.
#define KERNEL(name, body, is_uniform)                                                     \
    extern "C" __attribute__((global)) void name(const u32* __restrict in,                 \
                                                 u32* __restrict out, u32* counters) {     \
        u32 local = (THREAD(z) * SIZE(y) + THREAD(y)) * SIZE(x) + THREAD(x);               \
        u32 block = (BLOCK(z) * BLOCKS(y) + BLOCK(y)) * BLOCKS(x) + BLOCK(x);              \
        u32 size = SIZE(x) * SIZE(y) * SIZE(z), id = block * size + local;                 \
        Rows rows{out + id, size * BLOCKS(x) * BLOCKS(y) * BLOCKS(z)};                     \
        const u32* mine = in + 6 * (is_uniform ? (BLOCK(y) * 9 + BLOCK(x)) * 7 + BLOCK(z) : id); \
        body(rows, Words{mine[0], mine[1], mine[2], mine[3], mine[4], mine[5], local, size, id, in, counters}); \
    }
struct Words { u32 a, b, c, d, e, f, local, size, id; const u32* in; u32* counters; };
INLINE u64 pair(u32 low, u32 high) { return u64(high) << 32 | low; }

INLINE void on_integers(Rows& rows, Words w) {
    u32 a = w.a, b = w.b, c = w.c;
    int i = a, j = b, k = c;
    PUT(a + b + c); PUT(a - b); PUT(a * b + c); PUT((a ^ b) + c); PUT(a & ~b | ~(a ^ c));
    PUT((a & b) | (~a & c)); PUT(a << (b & 31) | c); PUT(a >> (b & 31)); PUT(i >> (b & 31));
    PUT(a / (b | 1)); PUT(a % (b | 1)); PUT(i / (j >> 1 | 2)); PUT(i % (j >> 1 | 2)); PUT(a / 7);
    PUT((a >> 12) / (b >> 20 | 1)); PUT((i >> 8) * (j >> 8) + k); PUT(u64(a >> 8) * (b >> 8));
    PUT(i64(i >> 8) * (j >> 8)); PUT(i64(i) * j + i64(pair(w.d, w.e))); PUT(u32(u64(a) * b >> 32));
    PUT(MIN(MIN(i, j), k)); PUT(MAX(MAX(a, b), c)); PUT(MAX(MIN(i, j), k)); PUT(MIN(MAX(i, -9), 99));
    PUT(i < 0 ? 0u - a : a); PUT(a >> 7 & 0x3ff); PUT(i << 5 >> 20); PUT(int(short(a)) + (signed char)b);
    PUT(__builtin_popcount(a) + b); PUT(a ? __builtin_clz(a) : 32); PUT(a ? __builtin_ctz(a) : 32);
    PUT(__builtin_bitreverse32(a)); PUT(__builtin_bswap32(a)); PUT(a << 9 | b >> 23);
    PUT(__builtin_elementwise_add_sat(a, b)); PUT(__builtin_elementwise_sub_sat(i, j));
    PUT(int(i < j) + 2 * (a <= b) + 4 * (a == c) + 8 * (i >= 1000) + 16 * (a >> (b & 31) & 1));
    u64 x = pair(a, b), y = pair(c, w.d);
    PUT(x + y); PUT(x - y); PUT(x * y); PUT(x / (y >> (w.e & 63) | 1)); PUT(x << (c & 63));
    PUT(x >> (c & 63)); PUT(i64(x) >> (c & 63)); PUT(MIN(i64(x), i64(y))); PUT(x > y ? x & y : x ^ ~y);
    PUT(__builtin_popcountll(x)); PUT(x ? __builtin_clzll(x) : 64); PUT(u64(__builtin_bitreverse64(x)));
}
KERNEL(integers, on_integers, false)
KERNEL(scalar_integers, on_integers, true)

INLINE void on_narrow_integers(Rows& rows, Words w) {
    u16 a = w.a, b = w.b >> 16, c = w.c;
    PUT(u16(a * b + c)); PUT(short(a - b) >> (c & 15)); PUT(u16(a << (c & 15))); PUT(u8(a) / (u8(b) | 1));
    PUT(short(a) < short(b) ? a : c); PUT(MAX(MAX(a, b), c)); PUT(u32(a) * b + w.d);
    short2 p = AS(short2, w.a), q = AS(short2, w.b);
    ushort2 r = AS(ushort2, w.c), s = AS(ushort2, w.d);
    PUT(p + q.yx); PUT(p - q); PUT(r * s + r.yy); PUT(MAX(p, q)); PUT(MIN(r, s)); PUT(p >> (q & 15));
    PUT(r << 3); PUT(__builtin_elementwise_add_sat(p, q)); PUT(__builtin_elementwise_sub_sat(r, s));
}
KERNEL(narrow_integers, on_narrow_integers, false)

// Where zeros of both signs meet, or a NaN signals, the vendors' minimum and maximum may differ.
#define ORDINARY(x) (x == x && x != 0 ? x : decltype(x)(3))
#define ROUNDINGS(x) PUT(__builtin_elementwise_floor(x)); PUT(__builtin_elementwise_ceil(x)); \
    PUT(__builtin_elementwise_trunc(x)); PUT(__builtin_elementwise_roundeven(x));
#define ARITHMETIC(x, y, z) PUT(x + y); PUT(x - y); PUT(x * y); PUT(-__builtin_elementwise_abs(x) * 4); \
    PUT(__builtin_elementwise_fma(x, y, z)); PUT(__builtin_elementwise_fma(x, -y, x * y));
#define ORDER(x, y, z) PUT(MIN(ORDINARY(x), ORDINARY(y))); PUT(MAX(MAX(ORDINARY(x), ORDINARY(y)), ORDINARY(z))); \
    PUT(int(x < y) + 2 * !(x >= z) + 4 * (y == z) + 8 * (x != y) + 16 * __builtin_isunordered(x, y));

INLINE void on_floats(Rows& rows, Words w) {
    float x = AS(float, w.b), y = AS(float, w.d), z = AS(float, w.f);
    ARITHMETIC(x, y, z) ROUNDINGS(x) ORDER(x, y, z)
    PUT(__builtin_fmaf(x, 1.2345f, y)); PUT(__builtin_fmaf(x, y, 1.2345f));
    PUT(float(w.a)); PUT(float(int(w.a))); PUT(float(w.a >> 8 & 255)); PUT(float(pair(w.a, w.c)));
    PUT(__builtin_fabsf(x) < 2e9f ? int(x) : 0); PUT(x > -1 && x < 4e9f ? u32(x) : 0);
    PUT(__builtin_fabsf(x) < 9e18f ? i64(x) : 0); PUT(double(x));
#ifndef FLUSHES  // where the vendors flush, or round, these differently
    PUT(x / y); PUT(1 / x); PUT(__builtin_sqrtf(x)); PUT(half(x)); PUT(__builtin_copysignf(x, y));
    PUT(__builtin_isinf(x) + 2 * __builtin_isnormal(x));
#endif
}
KERNEL(floats, on_floats, false)
KERNEL(scalar_floats, on_floats, true)

INLINE void on_doubles(Rows& rows, Words w) {
    double x = AS(double, pair(w.a, w.b)), y = AS(double, pair(w.c, w.d)), z = AS(double, pair(w.e, w.f));
    ARITHMETIC(x, y, z) ROUNDINGS(x) ORDER(x, y, z)
    PUT(x / y); PUT(1 / x); PUT(__builtin_sqrt(x)); PUT(x * 1234.5); PUT(float(x));
    PUT(double(int(w.a))); PUT(double(pair(w.a, w.c))); PUT(__builtin_fabs(x) < 9e18 ? i64(x) : 0);
}
KERNEL(doubles, on_doubles, false)

INLINE void on_halves(Rows& rows, Words w) {
    half2 p = AS(half2, w.b), q = AS(half2, w.d), r = AS(half2, w.f);
    half x = p.y, y = q.y, z = r.x;
    ARITHMETIC(x, y, z) ROUNDINGS(x) ORDER(x, y, z) ARITHMETIC(p, q.yx, r)
    PUT(float(x)); PUT(half(short(w.a))); PUT(half(u16(w.a))); PUT(x > -3e4f && x < 3e4f ? short(x) : 0);
    PUT(__builtin_fmaf(x, -float(y), AS(float, w.f))); PUT((half2{x + y, z * y} + half(2)));
}
KERNEL(halves, on_halves, false)
KERNEL(scalar_halves, on_halves, true)

// AMD rounds by the wave's mode, and NVIDIA by the instruction's.
#ifdef __HIP__
#define ROUNDED(type, mode, name, amd, ptx, operands, ...) { type result; \
    asm volatile("s_round_mode 5*" #mode "\n" amd " %0, " operands "\ns_round_mode 0" \
                 : "=v"(result) : __VA_ARGS__); PUT(result); }
#define F "v"
#define D "v"
#define R "v"
#else
#define ROUNDED(type, mode, name, amd, ptx, operands, ...) { type result; \
    asm(ptx(#name) " %0, " operands ";" : RESULT_##type(result) : __VA_ARGS__); PUT(result); }
#define RESULT_float "=f"
#define RESULT_double "=d"
#define RESULT_half "=h"
#define F "f"
#define D "d"
#define R "r"
#endif
#define ADD32(name) "add." name ".f32"
#define MUL32(name) "mul." name ".f32"
#define FMA32(name) "fma." name ".f32"
#define ADD64(name) "add." name ".f64"
#define MUL64(name) "mul." name ".f64"
#define FMA64(name) "fma." name ".f64"
#define NARROW64(name) "cvt." name ".f32.f64"
#define NARROW32(name) "cvt." name ".f16.f32"
#define FROM_INT(name) "cvt." name ".f32.s32"
#define IN_MODE(mode, name) \
    ROUNDED(float, mode, name, "v_add_f32", ADD32, "%1, %2", F(x), F(y)) \
    ROUNDED(float, mode, name, "v_add_f32", ADD32, "%1, %2", F(x), F(-x)) \
    ROUNDED(float, mode, name, "v_mul_f32", MUL32, "%1, %2", F(x), F(y)) \
    ROUNDED(float, mode, name, "v_fma_f32", FMA32, "%1, %2, %3", F(x), F(y), F(z)) \
    ROUNDED(double, mode, name, "v_add_f64", ADD64, "%1, %2", D(p), D(q)) \
    ROUNDED(double, mode, name, "v_mul_f64", MUL64, "%1, %2", D(p), D(q)) \
    ROUNDED(double, mode, name, "v_fma_f64", FMA64, "%1, %2, %3", D(p), D(q), D(r)) \
    ROUNDED(float, mode, name, "v_cvt_f32_f64", NARROW64, "%1", D(p)) \
    ROUNDED(half, mode, name, "v_cvt_f16_f32", NARROW32, "%1", F(x)) \
    ROUNDED(float, mode, name, "v_cvt_f32_i32", FROM_INT, "%1", R(w.a))

INLINE void in_each_mode(Rows& rows, Words w) {
    float x = AS(float, w.b), y = AS(float, w.d), z = AS(float, w.f);
    double p = AS(double, pair(w.a, w.b)), q = AS(double, pair(w.c, w.d)), r = AS(double, pair(w.e, w.f));
    // Neighbouring waves are in different modes at once.
    switch (w.id / 64 % 3) {
    case 0: IN_MODE(1, rp) break;
    case 1: IN_MODE(2, rm) break;
    case 2: IN_MODE(3, rz) break;
    }
}
KERNEL(rounding_modes, in_each_mode, false)

__attribute__((constant)) int digits[4] = {3, 1, 4, 1};
DEVICE int table[3] = {5, 9, 2};
DEVICE int* middle = &table[1];
struct Five { u32 values[5]; };
struct Next { DEVICE virtual u32 of(u32 x) { return x + 1; } };
struct Triple : Next { DEVICE u32 of(u32 x) override { return 3 * x; } };
CALLED u32 fibonacci(u32 n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
CALLED Five doubled(Five five, u32 at) { five.values[at % 5] *= 2; return five; }
CALLED u32 exchange(u32* anywhere, u32 value) { u32 old = *anywhere; *anywhere = value; return old; }

INLINE void with_calls(Rows& rows, Words w) {
    SHARED u32 tile[128];
    Next next;
    Triple triple;
    u32 chosen = 0, own = w.c;
    switch (w.a % 6) {
    case 0: chosen = fibonacci(w.b % 6); break;
    case 1: chosen = digits[w.b & 3] + *middle; break;
    case 2: chosen = (w.b & 1 ? &next : &triple)->of(w.c); break;
    case 3: for (u32 n = w.b % 29 + 1; n != 1 && chosen < 9; ++chosen) n = n & 1 ? 3 * n + 1 : n / 2; break;
    case 4: if (w.c & 1) return;
    }
    PUT(chosen); PUT(doubled({w.a, w.b, w.c, w.d, w.e}, w.f).values[w.e % 5]);
    tile[w.local] = w.d;
    *rows.next = w.e;
    u32* anywhere[] = {&own, &tile[w.local], rows.next};
    u32 old = exchange(anywhere[w.b % 3], w.f);
    PUT(*rows.next + old); PUT(own); PUT(tile[w.local]);
}
KERNEL(calls, with_calls, false)

INLINE void through_memory(Rows& rows, Words w) {
    SHARED u32 words[256];
    SHARED u64 wide[256];
    SHARED uint4 quads[128];
    SHARED u8 bytes[512];
    words[w.local] = w.a; words[w.local + 128] = w.b;
    wide[w.local] = pair(w.c, w.d); wide[w.local + 128] = pair(w.e, w.f);
    quads[w.local] = uint4{w.a, w.c, w.e, w.f};
    bytes[4 * w.local] = w.a; bytes[4 * w.local + 1] = w.b >> 16; ((u16*)bytes)[2 * w.local + 1] = w.c >> 16;
    barrier();
    u32 other = w.e % w.size;
    PUT(words[other] - words[other + 128]); PUT(wide[other] ^ wide[other + 128]);
    uint4 quad = quads[other];
    PUT(quad.x + quad.y * quad.z - quad.w); PUT((signed char)bytes[w.f % (4 * w.size)]);
    PUT((short2{((short*)bytes)[other], ((short*)bytes)[w.local]}));
    for (u32 step = 64; step; step /= 2) {
        barrier();
        if (w.local < step && w.local + step < w.size) words[w.local] += words[w.local + step];
    }
    barrier();
    PUT(words[0]);
    u32 own[12] = {w.a, w.b, w.c, w.d, w.e, w.f};
    u8 many[200];
    for (u32 at = 0; at < 200; at += 25) many[at] = w.a + at;
    own[w.b % 12] += w.c;
    PUT(own[w.d % 12] + own[w.size % 7]); PUT(many[w.d % 8 * 25]);
    const u8* input = (const u8*)w.in + w.a % 999;
    u64 unaligned;
    __builtin_memcpy(&unaligned, input, 8);
    PUT(unaligned); PUT(((const short*)w.in)[w.b % 999]); PUT(*(const signed char*)input);
}
KERNEL(memory, through_memory, false)

// Whatever the order of the threads, these end the same.
#define ATOMICS(at) \
    __atomic_fetch_add(at, w.a, 0); __atomic_fetch_add(at + 1 + w.b % 3, 1, 0); \
    __atomic_fetch_sub(at + 4, w.b, 0); __atomic_fetch_xor(at + 5, w.c, 0); \
    __atomic_fetch_max(at + 6 + w.a % 2, w.d, 0); __atomic_fetch_min((int*)at + 8, int(w.e), 0); \
    __atomic_fetch_or(at + 9, w.a & w.b & w.c & 0xff00f, 0); __atomic_fetch_add((u64*)(at + 10), pair(w.a, w.b), 0); \
    __atomic_fetch_add((float*)at + 12 + w.id % 64, float(w.a & 15), 0);

INLINE void with_atomics(Rows& rows, Words w) {
    SHARED u32 totals[76] __attribute__((aligned(8)));
    if (w.local < 76) totals[w.local] = 0;
    barrier();
    ATOMICS(totals) ATOMICS(w.counters)
    __atomic_fetch_xor(w.counters + 80, __atomic_fetch_add(w.counters + 81, 3, 0), 0);
    u32 seen = 0, factor = w.c | 1;
    while (w.local % 16 == 0 &&
           !__atomic_compare_exchange_n(w.counters + 82, &seen, (seen + 1) * factor - 1, false, 0, 0));
    barrier();
    PUT(totals[w.local % 76]);
    *rows.next = w.a;
    u32 expected = w.b & 1 ? w.a : w.c;
    __atomic_compare_exchange_n(rows.next, &expected, w.d, false, 0, 0);
    PUT(__atomic_exchange_n(rows.next, w.e, 0)); PUT(expected);
}
KERNEL(atomics, with_atomics, false)

INLINE void across_lanes(Rows& rows, Words w) {
    PUT(shuffle(w.a, w.b & 31)); PUT(ballot(w.c & 1));
}
KERNEL(lanes, across_lanes, false)
