// One libdevice function, named by FUNCTION, on values of type TESTED_TYPE.
template <class Call> __device__ auto apply(Call call, TESTED_TYPE a, TESTED_TYPE b) {
    if constexpr (requires { call(a, b); }) return call(a, b);
    else return call(a);
}

extern "C" __global__ void evaluate(const TESTED_TYPE* a, const TESTED_TYPE* b, TESTED_TYPE* out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    TESTED_TYPE wide = a[i] * (i % 4 == 0 ? b[i] * b[i] * b[i] * 1000 : i % 4 == 1 ? 1 : TESTED_TYPE(0.125));
    out[i] = apply([](auto... x) -> decltype(FUNCTION(x...)) { return FUNCTION(x...); }, wide, b[i]);
}
