"""The part of the CUDA driver API that ZLUDA implements, through ctypes."""

import ctypes
import os
import sys
from ctypes import (
    Structure,
    Union,
    c_char_p,
    c_float,
    c_int,
    c_size_t,
    c_ubyte,
    c_uint,
    c_uint64,
    c_void_p,
)
from typing import Any, NoReturn

from pytest_d4r.errors import DeviceError, OutOfMemoryError

MEMORY_HOST = 1
MEMORY_ARRAY = 3
ARRAY_LAYERED = 1
ARRAY_SURFACE_LDST = 2
ARRAY_CUBEMAP = 4
RESOURCE_ARRAY = 0
RESOURCE_LINEAR = 2
RESOURCE_PITCHED = 3
OVERRIDE_FORMAT = 1
MULTIPROCESSOR_COUNT = 16
COMPUTE_MAJOR = 75
COMPUTE_MINOR = 76
PTX_TARGET = 5  # CU_FUNC_ATTRIBUTE_PTX_VERSION, which despite its name is the module's target
MAX_DYNAMIC_SHARED_BYTES = 8
OUT_OF_MEMORY = 2
NOT_FOUND = 500
COOPERATIVE_LAUNCH_TOO_LARGE = 720
NOT_SUPPORTED = 801
REFUSALS = (1, 701, NOT_SUPPORTED)  # what cuLaunchKernel returns before anything has run
_ACCESS_VIOLATION = 0xC0000005

# Older builds of ZLUDA cannot describe an error, and these names are the same on every driver.
ERROR_NAMES = {
    1: "INVALID_VALUE",
    2: "OUT_OF_MEMORY",
    3: "NOT_INITIALIZED",
    4: "DEINITIALIZED",
    34: "STUB_LIBRARY",
    46: "DEVICE_UNAVAILABLE",
    100: "NO_DEVICE",
    101: "INVALID_DEVICE",
    200: "INVALID_IMAGE",
    201: "INVALID_CONTEXT",
    209: "NO_BINARY_FOR_GPU",
    214: "ECC_UNCORRECTABLE",
    218: "INVALID_PTX",
    221: "JIT_COMPILER_NOT_FOUND",
    222: "UNSUPPORTED_PTX_VERSION",
    300: "INVALID_SOURCE",
    302: "SHARED_OBJECT_SYMBOL_NOT_FOUND",
    303: "SHARED_OBJECT_INIT_FAILED",
    304: "OPERATING_SYSTEM",
    400: "INVALID_HANDLE",
    401: "ILLEGAL_STATE",
    500: "NOT_FOUND",
    700: "ILLEGAL_ADDRESS",
    701: "LAUNCH_OUT_OF_RESOURCES",
    702: "LAUNCH_TIMEOUT",
    710: "ASSERT",
    714: "HARDWARE_STACK_ERROR",
    715: "ILLEGAL_INSTRUCTION",
    716: "MISALIGNED_ADDRESS",
    717: "INVALID_ADDRESS_SPACE",
    718: "INVALID_PC",
    719: "LAUNCH_FAILED",
    800: "NOT_PERMITTED",
    801: "NOT_SUPPORTED",
    802: "SYSTEM_NOT_READY",
    803: "SYSTEM_DRIVER_MISMATCH",
    804: "COMPAT_NOT_SUPPORTED_ON_DEVICE",
    912: "INVALID_CLUSTER_SIZE",
    999: "UNKNOWN",
}


class CUDA_ARRAY_DESCRIPTOR(Structure):
    _fields_ = (
        ("Width", c_size_t),
        ("Height", c_size_t),
        ("Format", c_int),
        ("NumChannels", c_uint),
    )


class CUDA_ARRAY3D_DESCRIPTOR(Structure):
    _fields_ = (
        ("Width", c_size_t),
        ("Height", c_size_t),
        ("Depth", c_size_t),
        ("Format", c_int),
        ("NumChannels", c_uint),
        ("Flags", c_uint),
    )


class CUDA_MEMCPY2D(Structure):
    _fields_ = (
        *(
            (side + name, kind)
            for side in ("src", "dst")
            for name, kind in (
                ("XInBytes", c_size_t),
                ("Y", c_size_t),
                ("MemoryType", c_int),
                ("Host", c_void_p),
                ("Device", c_uint64),
                ("Array", c_void_p),
                ("Pitch", c_size_t),
            )
        ),
        ("WidthInBytes", c_size_t),
        ("Height", c_size_t),
    )


class CUDA_MEMCPY3D(Structure):
    _fields_ = (
        *(
            (name.format(side), kind)
            for side, number in (("src", 0), ("dst", 1))
            for name, kind in (
                ("{}XInBytes", c_size_t),
                ("{}Y", c_size_t),
                ("{}Z", c_size_t),
                ("{}LOD", c_size_t),
                ("{}MemoryType", c_int),
                ("{}Host", c_void_p),
                ("{}Device", c_uint64),
                ("{}Array", c_void_p),
                (f"reserved{number}", c_void_p),
                ("{}Pitch", c_size_t),
                ("{}Height", c_size_t),
            )
        ),
        ("WidthInBytes", c_size_t),
        ("Height", c_size_t),
        ("Depth", c_size_t),
    )


_TEXELS_IN_MEMORY = ("start", c_uint64), ("format", c_int), ("channels", c_uint)


class LinearMemory(Structure):
    _fields_ = (*_TEXELS_IN_MEMORY, ("size", c_size_t))


class PitchedMemory(Structure):
    _fields_ = (*_TEXELS_IN_MEMORY, ("width", c_size_t), ("height", c_size_t), ("pitch", c_size_t))


class _Resource(Union):
    _fields_ = (
        ("array", c_void_p),
        ("linear", LinearMemory),
        ("pitch2D", PitchedMemory),
        ("reserved", c_int * 32),
    )


class CUDA_RESOURCE_DESC(Structure):
    _fields_ = (("resType", c_int), ("res", _Resource), ("flags", c_uint))


class CUDA_TEXTURE_DESC(Structure):
    _fields_ = (
        ("addressMode", c_int * 3),
        ("filterMode", c_int),
        ("flags", c_uint),
        ("maxAnisotropy", c_uint),
        ("mipmapFilterMode", c_int),
        ("mipmapLevelBias", c_float),
        ("minMipmapLevelClamp", c_float),
        ("maxMipmapLevelClamp", c_float),
        ("borderColor", c_float * 4),
        ("reserved", c_int * 12),
    )


_P = c_void_p
# ZLUDA v4 has these, but for the ones that features.py asks about. A debug build aborts on any
# call that it lacks.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDeviceGetCount": (_P,),
    "cuDeviceGet": (_P, c_int),
    "cuDeviceGetName": (_P, c_int, c_int),
    "cuDeviceGetAttribute": (_P, c_int, c_int),
    "cuDeviceTotalMem_v2": (_P, c_int),
    "cuDriverGetVersion": (_P,),
    "cuDevicePrimaryCtxRetain": (_P, c_int),
    "cuCtxCreate_v2": (_P, c_uint, c_int),
    "cuCtxSetCurrent": (_P,),
    "cuCtxSynchronize": (),
    "cuModuleLoadData": (_P, c_char_p),
    "cuModuleGetFunction": (_P, _P, c_char_p),
    "cuModuleUnload": (_P,),
    "cuFuncGetAttribute": (_P, c_int, _P),
    "cuFuncSetAttribute": (_P, c_int, c_int),
    "cuLaunchKernel": (_P, *[c_uint] * 7, _P, _P, _P),
    "cuMemAlloc_v2": (_P, c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemHostAlloc": (_P, c_size_t, c_uint),
    "cuMemcpyHtoD_v2": (c_uint64, _P, c_size_t),
    "cuMemcpyDtoH_v2": (_P, c_uint64, c_size_t),
    "cuMemsetD8_v2": (c_uint64, c_ubyte, c_size_t),
    "cuMemcpy2D_v2": (_P,),
    "cuArrayCreate_v2": (_P, _P),
    "cuArray3DCreate_v2": (_P, _P),
    "cuArrayDestroy": (_P,),
    "cuTexObjectCreate": (_P, _P, _P, _P),
    "cuTexObjectDestroy": (c_uint64,),
    "cuSurfObjectCreate": (_P, _P),
    "cuSurfObjectDestroy": (c_uint64,),
    "cuEventCreate": (_P, c_uint),
    "cuEventRecord": (_P, _P),
    "cuEventElapsedTime": (_P, _P, _P),
    # These are called only for a launch that needs them. ZLUDA gained them later, or lacks them.
    "cuLaunchCooperativeKernel": (_P, *[c_uint] * 7, _P, _P),
    "cuModuleGetGlobal_v2": (_P, _P, _P, c_char_p),
    "cuMemcpy3D_v2": (_P,),
    "cuModuleGetTexRef": (_P, _P, c_char_p),
    "cuModuleGetSurfRef": (_P, _P, c_char_p),
    "cuTexRefSetArray": (_P, _P, c_uint),
    "cuTexRefSetAddress_v2": (_P, _P, c_uint64, c_size_t),
    "cuTexRefSetAddress2D_v3": (_P, _P, c_uint64, c_size_t),
    "cuTexRefSetFormat": (_P, c_int, c_int),
    "cuTexRefSetAddressMode": (_P, c_int, c_int),
    "cuTexRefSetFilterMode": (_P, c_int),
    "cuTexRefSetFlags": (_P, c_uint),
    "cuTexRefSetBorderColor": (_P, _P),
    "cuSurfRefSetArray": (_P, _P, c_uint),
}


def exit_at_once(status: int) -> NoReturn:
    """Runs none of the driver's code on the way out, since that may wait for a hung GPU."""
    if sys.platform == "win32":  # where even os._exit calls each DLL
        this_process = c_void_p(-1)
        ctypes.WinDLL("kernel32").TerminateProcess(this_process, c_uint(status))
    os._exit(status)


class LibraryMissing(DeviceError):
    """The driver is not installed."""


class LaunchRefused(DeviceError):
    """The driver did not start the kernel, and is as sound as before."""


class CallError(DeviceError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Driver:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._invoke(name, *arguments):
            words = f"CUDA_ERROR_{ERROR_NAMES[status]}" if status in ERROR_NAMES else "see cuda.h"
            problem = f"{name} failed with error {status}: {words}"
            # Not a `CallError`, so that nobody takes it for a refusal and tries another way.
            if status == OUT_OF_MEMORY:
                raise OutOfMemoryError(problem)
            raise CallError(problem, status)

    def create(self, name: str, kind: Any, *arguments: Any) -> Any:
        """For calls whose first parameter receives the result."""
        result = kind()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def _invoke(self, name: str, *arguments: Any) -> int:
        try:
            function = getattr(self.library, name)
        except AttributeError:
            raise DeviceError(f"the library has no {name}. Is it a CUDA driver?") from None
        function.argtypes = SIGNATURES[name]
        try:
            return int(function(*arguments))
        except OSError as error:
            # On Windows, ctypes turns a crash into an exception. The driver is past trusting.
            if sys.platform == "win32":
                print(f"{name}: {error}", file=sys.stderr, flush=True)
                is_access = "access violation" in str(error)
                exit_at_once(_ACCESS_VIOLATION if is_access else error.winerror or 1)
            raise
