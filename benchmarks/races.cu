// Kernels for 2 blocks of 256 threads, on 2,048 words that count up from 1.
// A `racy_` one has a race in shared memory, and a `clean_` one has a defined result.
// Beside those pairs, `faulty_` and `sound_` ones try global memory and the finer points.
#define KERNEL(name) extern "C" __global__ void name(int* y)
#define T threadIdx.x
#define LANE (threadIdx.x % 32)
#define OWN y[blockIdx.x * 256 + threadIdx.x]
#define SHARED __shared__ __align__(16) int s[512]
#define FILLED SHARED; s[T] = OWN; s[T + 256] = -OWN; __syncthreads()
#define BARRIER(kind, number, threads) asm volatile("bar." #kind " " #number ", " #threads ";" ::: "memory")

__device__ unsigned offset_of(void* p) { return __cvta_generic_to_shared(p); }
__device__ void start(long long* barrier, int count) {
    if (T == 0) asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(offset_of(barrier)), "r"(count) : "memory");
    __syncthreads();
}
__device__ long long arrive(long long* barrier) {
    long long token;
    asm volatile("mbarrier.arrive.shared.b64 %0, [%1];" : "=l"(token) : "r"(offset_of(barrier)) : "memory");
    return token;
}
__device__ void wait(long long* barrier, long long token) {
    for (int done = 0; !done;)
        asm volatile("{ .reg .pred p; mbarrier.test_wait.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(offset_of(barrier)), "l"(token) : "memory");
}
__device__ __noinline__ int peek(int* p) { return *p; }

KERNEL(racy_flip) { SHARED; s[T] = OWN; OWN = s[255 - T]; }
KERNEL(clean_flip) { FILLED; OWN = s[255 - T]; }

KERNEL(racy_overwrite) { FILLED; int v = s[255 - T]; s[T] = v + 1000; __syncthreads(); OWN = s[T]; }
KERNEL(clean_overwrite) { FILLED; int v = s[255 - T]; __syncthreads(); s[T] = v + 1000; __syncthreads(); OWN = s[T ^ 1]; }

KERNEL(racy_one_cell) { SHARED; s[0] = OWN; __syncthreads(); OWN = s[0]; }
KERNEL(clean_one_cell) { SHARED; if (T == 9) s[0] = OWN; __syncthreads(); OWN = s[0]; }

KERNEL(racy_two_writers) { SHARED; if (T == 0) s[0] = OWN; if (T == 200) s[y[2047] - 2048] = 3; __syncthreads(); OWN = peek(s); }
KERNEL(clean_two_writers) { SHARED; if (T == 0) s[0] = OWN; __syncthreads(); if (T == 200) s[0] += 3; __syncthreads(); OWN = s[0]; }

KERNEL(racy_broadcast) { FILLED; if (T == 100) s[0] = 7777; OWN = peek(s); }
KERNEL(clean_broadcast) { FILLED; OWN = peek(s); }

KERNEL(racy_counter) { FILLED; s[T % 8] += OWN; __syncthreads(); OWN = s[T % 8]; }
KERNEL(clean_counter) { FILLED; atomicAdd(&s[T % 8], OWN); __syncthreads(); OWN = s[T % 8]; }

KERNEL(racy_early_total) { FILLED; atomicAdd(&s[0], 1); OWN = peek(s); }
KERNEL(clean_total) { FILLED; atomicMax(&s[0], OWN); atomicAdd(&s[1], 1); __syncthreads(); OWN = s[0] + s[1]; }

KERNEL(racy_late_reset) { FILLED; if (T == 0) s[0] = 0; atomicAdd(&s[0], 1); __syncthreads(); OWN = s[0]; }
KERNEL(clean_reset) { FILLED; if (T == 0) s[0] = 0; __syncthreads(); atomicAdd(&s[0], 1); __syncthreads(); OWN = s[0]; }

KERNEL(racy_tree) { FILLED; for (int n = 128; n; n /= 2) if (T < n) s[T] += s[T + n]; __syncthreads(); OWN = s[0]; }
KERNEL(clean_tree) { FILLED; for (int n = 128; n; n /= 2) { if (T < n) s[T] += s[T + n]; __syncthreads(); } OWN = s[0]; }

KERNEL(racy_lockstep) {
    FILLED; volatile int* v = s;
    if (T < 32) for (int n = 16; n; n /= 2) v[T] += v[T + n];
    __syncthreads(); OWN = s[0];
}
KERNEL(clean_warp_tree) {
    FILLED;
    if (T < 32) for (int n = 16; n; n /= 2) { int v = s[T + n]; __syncwarp(); s[T] += v; __syncwarp(); }
    __syncthreads(); OWN = s[0];
}

KERNEL(racy_scan) { FILLED; for (int n = 1; n < 256; n *= 2) { if (T >= n) s[T] += s[T - n]; __syncthreads(); } OWN = s[T]; }
KERNEL(clean_scan) {
    FILLED;
    for (int n = 1; n < 256; n *= 2) { int v = T >= n ? s[T - n] : 0; __syncthreads(); s[T] += v; __syncthreads(); }
    OWN = s[T];
}

KERNEL(racy_past_the_warp) { SHARED; s[T] = OWN; __syncwarp(); OWN = s[T ^ 32]; }
KERNEL(clean_in_the_warp) { SHARED; s[T] = OWN; __syncwarp(); OWN = s[T ^ 31]; }

KERNEL(racy_past_the_mask) { SHARED; s[T] = OWN; __syncwarp(LANE < 16 ? 0xFFFF : 0xFFFF0000); OWN = s[T ^ 16]; }
KERNEL(clean_in_the_mask) { SHARED; s[T] = OWN; __syncwarp(LANE < 16 ? 0xFFFF : 0xFFFF0000); OWN = s[T ^ 15]; }

KERNEL(racy_tiles) {
    SHARED; int sum = 0;
    for (int n = 0; n < 4; n++) { s[T] = y[1024 + 256 * n + T]; __syncthreads(); sum += s[(T + 64) % 256]; }
    OWN = sum;
}
KERNEL(clean_tiles) {
    SHARED; int sum = 0;
    for (int n = 0; n < 4; n++) { s[n % 2 * 256 + T] = y[1024 + 256 * n + T]; __syncthreads(); sum += s[n % 2 * 256 + (T + 64) % 256]; }
    OWN = sum;
}

KERNEL(racy_bytes) { FILLED; ((char*)s)[T] = 99; OWN = s[(T + 32) % 64]; }
KERNEL(clean_bytes) { FILLED; ((char*)s)[T] = T; __syncthreads(); OWN = s[T % 64]; }

KERNEL(racy_vector) { FILLED; int4 v = ((int4*)s)[T % 64]; if (T == 250) s[3] = 5555; __syncthreads(); OWN = v.x + v.y + v.z + v.w + s[3]; }
KERNEL(clean_vector) { FILLED; int4 v = ((int4*)s)[T % 64]; if (T == 250) s[259] = 5555; __syncthreads(); OWN = v.x + v.y + v.z + v.w + s[259]; }

KERNEL(racy_halves) { SHARED; s[T] = OWN; if (T < 128) BARRIER(sync, 1, 128); else BARRIER(sync, 2, 128); OWN = s[T ^ 128]; }
KERNEL(clean_halves) { SHARED; s[T] = OWN; if (T < 128) BARRIER(sync, 1, 128); else BARRIER(sync, 2, 128); OWN = s[T ^ 64]; }

KERNEL(racy_producer) { FILLED; if (T < 128) { BARRIER(arrive, 1, 256); s[T] = 4444; } else { BARRIER(sync, 1, 256); OWN = s[T - 128]; } }
KERNEL(clean_producer) { FILLED; if (T < 128) { s[T] = 4444; BARRIER(arrive, 1, 256); } else { BARRIER(sync, 1, 256); OWN = s[T - 128]; } }

KERNEL(racy_mbarrier) { __shared__ long long b; FILLED; start(&b, 256); long long token = arrive(&b); s[T] = 3333; wait(&b, token); OWN = s[255 - T]; }
KERNEL(clean_mbarrier) { __shared__ long long b; FILLED; start(&b, 256); s[T] = 3333; wait(&b, arrive(&b)); OWN = s[255 - T]; }

KERNEL(racy_neighbour) { FILLED; int v = peek(&s[T + 1]); v += peek(&s[T]); s[T] = v; __syncthreads(); OWN = s[T]; }
KERNEL(clean_neighbour) { FILLED; int v = peek(&s[T + 1]); v += peek(&s[T]); int n = __syncthreads_count(v & 2); s[T] = v + n; OWN = peek(&s[T]); }

KERNEL(racy_transpose) { FILLED; s[T / 16 * 17 + T % 16] = 3 * OWN; OWN = s[T % 16 * 17 + T / 16]; }
KERNEL(clean_transpose) { FILLED; s[T / 16 * 17 + T % 16] = 3 * OWN; __syncthreads(); OWN = s[T % 16 * 17 + T / 16]; }

KERNEL(racy_halo) { FILLED; if (T == 0) s[256] = 2222; OWN = s[T] + s[T + 1]; }
KERNEL(clean_halo) { FILLED; if (T == 0) s[256] = 2222; __syncthreads(); OWN = s[T] + s[T + 1]; }

#define ORDER_PAIR(n) if (T < (T ^ n)) { int low = s[T]; int high = s[T ^ n]; s[T] = max(low, high); s[T ^ n] = min(low, high); }
KERNEL(racy_sort) { FILLED; for (int n = 128; n; n /= 2) ORDER_PAIR(n); __syncthreads(); OWN = s[T]; }
KERNEL(clean_sort) { FILLED; for (int n = 128; n; n /= 2) { ORDER_PAIR(n); __syncthreads(); } OWN = s[T]; }

#define WARP_TOTAL int v = __reduce_add_sync(~0u, OWN); if (LANE == 0) s[T / 32] = v
KERNEL(racy_warp_totals) { FILLED; WARP_TOTAL; OWN = s[T % 8]; }
KERNEL(clean_warp_totals) { FILLED; WARP_TOTAL; __syncthreads(); OWN = s[T % 8]; }

KERNEL(racy_compaction) { FILLED; if (T % 2) s[T / 2] = 5 * OWN; OWN = s[T]; }
KERNEL(clean_compaction) { FILLED; if (T % 2) s[T / 2] = 5 * OWN; __syncthreads(); OWN = s[T]; }

KERNEL(faulty_unwritten) { SHARED; if (T) s[T] = OWN; __syncthreads(); OWN = s[255 - T]; }
KERNEL(faulty_blocks_overlap) { y[T] = blockIdx.x; }
KERNEL(faulty_global_shift) { int v = y[blockIdx.x * 256 + T + 1]; __syncthreads(); OWN = v; }
KERNEL(faulty_global_counter) { y[2000] += T; }
KERNEL(faulty_last_block) {
    __shared__ bool is_last; OWN += 1; __syncthreads();
    if (T == 0) is_last = atomicAdd(&y[2000], 1) == 2002;
    __syncthreads();
    if (is_last) y[1024 + T] = y[T] + y[256 + T];
}
KERNEL(sound_last_block) {
    __shared__ bool is_last; OWN += 1; __syncthreads();
    if (T == 0) { __threadfence(); is_last = atomicAdd(&y[2000], 1) == 2002; __threadfence(); }
    __syncthreads();
    if (is_last) y[1024 + T] = y[T] + y[256 + T];
}
KERNEL(sound_global_flip) { int v = y[blockIdx.x * 256 + 255 - T]; __syncthreads(); OWN = v; }
KERNEL(sound_same_value) { SHARED; s[0] = 5; y[2000] = 1; OWN = peek(s); }
KERNEL(faulty_shuffle) { SHARED; s[T] = OWN; int v = __shfl_xor_sync(~0u, OWN, 1); OWN = v + s[T ^ 1]; }
KERNEL(sound_lock) {
    if (T) return;
    while (atomicCAS(&y[2000], 2001, 0) != 2001) {}
    __threadfence(); y[2001] += 1; __threadfence();
    atomicExch(&y[2000], 2001);
}

// One thread of each block works through `volatile`. Cell n starts as n + 1.
#define LEADER volatile int* v = y; int b = blockIdx.x; if (T) return
__device__ __noinline__ int poll(volatile int* p) { return *p; }

KERNEL(faulty_volatile_sum) { LEADER; v[0] += 1; }
KERNEL(faulty_volatile_sum_and_fence) { LEADER; v[0] += b + 1; __threadfence(); }
KERNEL(faulty_volatile_sums_in_a_loop) { LEADER; for (int n = 0; n < y[9]; n++) v[0] += y[100 + n]; }
KERNEL(faulty_volatile_pair) { LEADER; int first = v[0], second = v[1]; v[0] = first + 1; v[1] = second + 1; }
KERNEL(faulty_volatile_histogram) { LEADER; v[v[100 + b] / 64] += 1; }
KERNEL(faulty_volatile_maximum) { LEADER; if (y[100 + b] > v[0]) v[0] = y[100 + b]; }
KERNEL(faulty_volatile_maximum_in_a_loop) { LEADER; for (int n = 0; n < y[9]; n++) { int x = y[100 + 50 * b + n]; if (x > v[0]) v[0] = x; } }
KERNEL(faulty_volatile_tickets) { LEADER; for (int n = 0; n < y[9]; n++) { int ticket = v[0]; v[0] = ticket + 1; if (ticket == 20) y[1] = b; } }
KERNEL(faulty_volatile_sum_after_an_atomic) { LEADER; if (atomicAdd(&y[1], 1) < 100) v[0] += 1; }
KERNEL(faulty_volatile_store_after_a_load) { LEADER; v[0] = v[100 + b]; }
KERNEL(faulty_fence_with_no_flag) { LEADER; atomicAdd(&y[1], 1); y[0] += 1; __threadfence(); }
KERNEL(sound_volatile_turns) { LEADER; while (v[0] != b + 1) {} v[0] += 1; }
KERNEL(sound_volatile_turns_with_sleep) { LEADER; while (v[0] < b + 1) __nanosleep(20); v[0] = b + 2; }
KERNEL(sound_volatile_turns_by_a_call) { LEADER; while (poll(v) != b + 1) {} v[0] = b + 2; }
KERNEL(sound_volatile_turns_in_the_loop) { LEADER; for (bool done = false; !done;) if (v[0] == b + 1) { v[0] = b + 2; done = true; } }
KERNEL(sound_volatile_sum_behind_a_flag) { LEADER; while (v[0] != b + 1) {} v[1] += 5; __threadfence(); v[0] = b + 2; }
KERNEL(sound_volatile_sum_under_a_lock) { LEADER; while (atomicCAS(&y[0], 1, 0) != 1) {} v[1] += 5; __threadfence(); v[0] = 1; }
KERNEL(sound_volatile_flag_raised_once) { LEADER; if (v[1] == 2) v[1] = 7; }
KERNEL(sound_volatile_flag_taken_down) { LEADER; if (b == 0) v[0] = 5; else if (v[0] == 5) v[0] = 0; }
KERNEL(sound_volatile_turns_of_blocks) {
    volatile int* v = y; __shared__ int turn;
    do { __syncthreads(); if (T == 0) turn = v[0]; __syncthreads(); } while (turn != blockIdx.x + 1);
    v[256 + T] += 1; __syncthreads();
    if (T == 9) v[0] = blockIdx.x + 2;
}
KERNEL(faulty_volatile_sum_before_an_atomic) { LEADER; if (b == 0) v[0] += 1; else atomicAdd(&y[0], 1); }
KERNEL(faulty_volatile_sum_beside_an_atomic) { LEADER; if (b == 1) v[0] += 1; else atomicAdd(&y[0], 1); }
KERNEL(sound_volatile_turns_polled_by_atomics) { LEADER; while (atomicAdd(&y[0], 0) != b + 1) {} v[0] += 1; }

// Scopes, and plain accesses to what atomics also reach.
KERNEL(faulty_fence_for_a_block) { LEADER; y[100 + b] = 0; __threadfence_block(); if (atomicAdd(&y[0], 1) == 2) y[1] = y[100] + y[101]; }
KERNEL(faulty_fence_after_its_flag) { LEADER; y[100 + b] = 0; int n = atomicAdd(&y[0], 1); __threadfence(); if (n == 2) y[1] = y[100] + y[101]; }
KERNEL(sound_fence_passed_on) {
    volatile int* v = y; int b = blockIdx.x;
    if (b == 0 && T == 99) { y[5] = 0; __threadfence_block(); atomicExch_block(&y[1], 0); }
    if (b == 0 && T == 0) { while (v[1]) {} __threadfence(); v[0] = y[5]; }
    if (b == 1 && T == 0) { while (v[0]) {} __threadfence(); y[6] = y[5]; }
}
KERNEL(faulty_atomic_for_a_block) { atomicAdd_block(&y[0], 1); }
KERNEL(faulty_atomics_of_two_scopes) { if (blockIdx.x) atomicAdd(&y[0], 1); else atomicAdd_block(&y[0], 1); }
KERNEL(sound_atomic_for_a_block) { atomicAdd_block(&y[blockIdx.x], 1); }
KERNEL(sound_count_reset_by_the_last) { LEADER; if (atomicAdd(&y[0], 1) == 2) y[0] = 0; }
KERNEL(faulty_count_reset_by_the_first) { LEADER; if (atomicAdd(&y[0], 1) == 1) y[0] = 7; }
KERNEL(sound_compare_and_swap_loop) { int seen = y[0], guess; if (T < 3) do { guess = seen; seen = atomicCAS(&y[0], guess, 3 * guess); } while (seen != guess); }
KERNEL(faulty_compare_and_swap_once) { int guess = y[0]; atomicCAS(&y[0], guess, 3 * guess); }
KERNEL(faulty_read_only_cache) { OWN = 5; __syncthreads(); y[1024 + blockIdx.x * 256 + T] = __ldg(&y[blockIdx.x * 256 + 255 - T]); }
KERNEL(sound_read_only_cache) { OWN = 2 * __ldg(&OWN); }

// An atomic orders nothing unless its thread acts on what it finds.
KERNEL(faulty_count_that_nobody_reads) {
    OWN = 0; __threadfence(); __syncthreads();
    if (T == 0) atomicAdd(&y[2000], 1);
    __syncthreads();
    if (blockIdx.x) y[1024 + T] = y[T];
}
KERNEL(faulty_count_in_place_of_a_barrier) { SHARED; s[T] = OWN; __threadfence_block(); atomicAdd(&y[2000], 1); OWN = s[255 - T]; }

// Threads may store one value in any order, but a change of it must follow them all.
KERNEL(faulty_flag_cleared_by_all) { SHARED; s[0] = 0; __syncwarp(); if (OWN % 256 == 0) s[0] = 1; __syncthreads(); OWN = s[0]; }
KERNEL(sound_flag_cleared_by_all) { SHARED; s[0] = 0; __syncthreads(); if (OWN % 256 == 0) s[0] = 1; __syncthreads(); OWN = s[0]; }
KERNEL(faulty_count_cleared_by_each_block) { if (T == 0) y[2000] = 0; __syncthreads(); if (OWN == 400) atomicAdd(&y[2000], 1); }
KERNEL(faulty_count_cleared_by_each_thread) { y[2000 + blockIdx.x] = 0; if (T == 255) atomicAdd(&y[2000 + blockIdx.x], 1); }
KERNEL(sound_table_from_each_block) { y[1024 + T] = 3 * T; __syncthreads(); OWN = y[1279 - T]; }
KERNEL(sound_table_from_each_warp) { SHARED; s[LANE] = 3 * LANE; __syncwarp(); OWN = s[31 - LANE]; }
KERNEL(sound_table_in_pieces) { for (int n = T; n < y[999]; n += 256) y[1024 + n] = n; __syncthreads(); OWN = y[1024 + 3 * T]; }
KERNEL(faulty_table_with_no_barrier) { y[1024 + T] = 3 * T; OWN = y[1279 - T]; }
KERNEL(faulty_table_changed_after_all_agreed) { SHARED; s[0] = 5; __syncthreads(); if (T == 0) s[y[2047] - 2048] = 6; OWN = peek(s); }

// Elements of a vector that nothing uses, and `free`.
#define LOAD_VECTOR(p) int a, b, c, d; asm volatile("ld.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "l"(p) : "memory")
#define THREE_OF_FOUR SHARED; if (T % 4 != 3) s[T] = OWN; __syncthreads(); LOAD_VECTOR(s + T % 64 * 4)
KERNEL(sound_padding_in_a_vector) { THREE_OF_FOUR; OWN = a + b + c; }
KERNEL(faulty_padding_in_a_vector) { THREE_OF_FOUR; OWN = a + b + d; }
#define FROM_THE_HEAP __shared__ int* p; if (T == 0) p = (int*)malloc(1024); __syncthreads(); p[T] = T; __syncthreads(); OWN = p[255 - T]
KERNEL(faulty_early_free) { FROM_THE_HEAP; if (T == 0) free(p); }
KERNEL(sound_free) { FROM_THE_HEAP; __syncthreads(); if (T == 0) free(p); }
