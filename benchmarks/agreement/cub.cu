// Block and warp primitives of CUB, on 128 threads with four values each.
#include <cub/block/block_discontinuity.cuh>
#include <cub/block/block_histogram.cuh>
#include <cub/block/block_load.cuh>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>

#define KERNEL(name, ...)                                                            \
    __device__ void name##_body(TESTED_TYPE (&v)[4], __VA_ARGS__::TempStorage& room);          \
    extern "C" __global__ void name(const TESTED_TYPE* in, TESTED_TYPE* out) {                           \
        using Load = cub::BlockLoad<TESTED_TYPE, 128, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>;      \
        using Store = cub::BlockStore<TESTED_TYPE, 128, 4, cub::BLOCK_STORE_TRANSPOSE>;        \
        __shared__ union { Load::TempStorage load; Store::TempStorage store; } io;   \
        __shared__ __VA_ARGS__::TempStorage room;                                    \
        TESTED_TYPE v[4];                                                                      \
        Load(io.load).Load(in + blockIdx.x * 512, v);                                \
        name##_body(v, room);                                                        \
        __syncthreads();                                                             \
        Store(io.store).Store(out + blockIdx.x * 512, v);                            \
    }                                                                                \
    using name##_type = __VA_ARGS__;                                                 \
    __device__ void name##_body(TESTED_TYPE (&v)[4], __VA_ARGS__::TempStorage& room)

struct Less { __device__ bool operator()(TESTED_TYPE a, TESTED_TYPE b) const { return a < b; } };

KERNEL(radix_sort, cub::BlockRadixSort<TESTED_TYPE, 128, 4>) { radix_sort_type(room).Sort(v); }
KERNEL(merge_sort, cub::BlockMergeSort<TESTED_TYPE, 128, 4>) { merge_sort_type(room).Sort(v, Less{}); }
KERNEL(raking_scan, cub::BlockScan<TESTED_TYPE, 128>) { raking_scan_type(room).ExclusiveSum(v, v); }
KERNEL(warp_scans, cub::BlockScan<TESTED_TYPE, 128, cub::BLOCK_SCAN_WARP_SCANS>) {
    warp_scans_type(room).InclusiveSum(v, v);
}
KERNEL(reduce, cub::BlockReduce<TESTED_TYPE, 128>) {
    TESTED_TYPE total = reduce_type(room).Sum(v);
    if (threadIdx.x == 0) v[0] = total;
}
KERNEL(raking_reduce, cub::BlockReduce<TESTED_TYPE, 128, cub::BLOCK_REDUCE_RAKING>) {
    TESTED_TYPE total = raking_reduce_type(room).Sum(v[1], 77);
    if (threadIdx.x == 0) v[0] = total;
}
KERNEL(histogram, cub::BlockHistogram<unsigned char, 128, 4, 128>) {
    __shared__ unsigned counts[128];
    unsigned char bins[4];
    for (int i = 0; i < 4; ++i) bins[i] = int(v[i]) & 127;
    histogram_type(room).Histogram(bins, counts);
    __syncthreads();
    v[0] = counts[threadIdx.x];
}
KERNEL(heads, cub::BlockDiscontinuity<TESTED_TYPE, 128>) {
    int flags[4];
    heads_type(room).FlagHeads(flags, v, Less{});
    for (int i = 0; i < 4; ++i) v[i] = flags[i];
}
KERNEL(segments, cub::WarpReduce<TESTED_TYPE>) {
    TESTED_TYPE total = segments_type(room).HeadSegmentedSum(v[0], v[1] > 300);
    if (v[1] > 300) v[2] = total;
}
KERNEL(narrow_scan, cub::WarpScan<TESTED_TYPE, 8>) { narrow_scan_type(room).InclusiveSum(v[0], v[1]); }
