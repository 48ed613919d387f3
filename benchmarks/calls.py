"""What a warm call through `d4r_kernel` costs beyond the device's own run of the same launch.

python -m benchmarks.calls [DEVICE]
"""

import statistics
import sys
import time

import numpy as np

from pytest_d4r.kernels import KernelFactory
from pytest_d4r.kernels.calls import CallRunner, Journal
from pytest_d4r.run.options import Options
from pytest_d4r.run.run import Run

SOURCE = """
__constant__ float bias;
template <class T, int N> __global__ void scale(T a, const T* x, T* y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = a * x[i] + bias;
}
"""
ROUNDS = 500


def milliseconds(work):
    started = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - started)


def main(device_name):
    with Run(Options(device=device_name, compiler="nvrtc")) as run:
        device = run.candidate()
        kernel = KernelFactory(CallRunner(run, device, None, Journal()))
        scale = kernel(SOURCE, "scale<float, 4>", symbols={"bias": np.float32(1)})
        x = np.arange(1024, dtype="f4")
        y = np.zeros(1024, "f4")
        launch = scale[4, 256](2.5, x, y).launch
        assert (y == 2.5 * x + 1).all()
        calls = []
        runs = []
        for _ in range(ROUNDS):
            calls.append(milliseconds(lambda: scale[4, 256](2.5, x, y)))
            runs.append(milliseconds(lambda: device.backend.run(launch)))
    call = statistics.median(calls)
    run = statistics.median(runs)
    print(f"{device.info.name}: a call takes {call:.3f} ms, and the device's run {run:.3f} ms")
    print(f"the fixture adds {call - run:.3f} ms ({call / run:.2f}x), by medians of {ROUNDS}")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "cpu")
