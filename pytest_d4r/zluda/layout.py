"""The library names that programs ask for, and the order in which Windows must load them."""

from pathlib import Path

DRIVERS = ("nvcuda.dll", "libnvcuda.so", "libcuda.so.1", "libcuda.so")
ALIASES = {
    "cublas.dll": ("cublas64_11.dll",),
    "cusparse.dll": ("cusparse64_11.dll",),
    "cufft.dll": ("cufft64_10.dll",),
    "cufftw.dll": ("cufftw64_10.dll",),
    "nvrtc.dll": ("nvrtc64_112_0.dll",),
    "cublasLt.dll": ("cublasLt64_11.dll",),
    "cudnn.dll": ("cudnn64_9.dll",),
    "libnvcuda.so": ("libcuda.so", "libcuda.so.1"),
}
_HIP_LIBRARIES = ("amdhip64*", "rocblas", "rocsolver", "rocsparse", "hipfft", "hipblaslt", "MIOpen")


def load_order(library: Path, hip_folder: Path) -> list[Path]:
    hip = [path for name in _HIP_LIBRARIES for path in sorted(hip_folder.glob(f"{name}.dll"))]
    aliases = [library.with_name(a) for names in ALIASES.values() for a in names if ".dll" in a]
    return [library, *filter(Path.is_file, [library.with_name("nvml.dll"), *hip, *aliases])]
