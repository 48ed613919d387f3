"""The part of the CUDA driver API that ZLUDA implements, through ctypes."""

import ctypes
from ctypes import (
    Structure,
    c_char_p,
    c_float,
    c_int,
    c_size_t,
    c_ubyte,
    c_uint,
    c_uint64,
    c_void_p,
)
from typing import Any

from pytest_d4r.errors import DeviceError

MEMORY_HOST, MEMORY_ARRAY = 1, 3
ARRAY_SURFACE_LDST = 2
COMPUTE_MAJOR, COMPUTE_MINOR = 75, 76
MAX_DYNAMIC_SHARED_BYTES = 8
NOT_FOUND = 500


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


class CUDA_RESOURCE_DESC(Structure):
    # `res` is a union of 128 bytes. For resType 0, its first word is the array.
    _fields_ = (("resType", c_int), ("res", c_void_p * 16), ("flags", c_uint))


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
# Only calls that ZLUDA has: a debug build aborts on any other.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDeviceGetCount": (_P,),
    "cuDeviceGet": (_P, c_int),
    "cuDeviceGetName": (_P, c_int, c_int),
    "cuDeviceGetAttribute": (_P, c_int, c_int),
    "cuDeviceTotalMem_v2": (_P, c_int),
    "cuDriverGetVersion": (_P,),
    "cuCtxCreate_v2": (_P, c_uint, c_int),
    "cuCtxSynchronize": (),
    "cuGetErrorString": (c_int, _P),
    "cuModuleLoadData": (_P, c_char_p),
    "cuModuleGetFunction": (_P, _P, c_char_p),
    "cuModuleUnload": (_P,),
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
}


class CallError(DeviceError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Driver:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._invoke(name, *arguments):
            text = c_char_p()
            self._invoke("cuGetErrorString", status, ctypes.byref(text))
            words = (text.value or b"no description").decode(errors="replace")
            raise CallError(f"{name} failed with error {status}: {words}", status)

    def create(self, name: str, kind: Any, *arguments: Any) -> Any:
        """For calls whose first parameter receives the result."""
        result = kind()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def _invoke(self, name: str, *arguments: Any) -> int:
        try:
            function = getattr(self._library, name)
        except AttributeError:
            raise DeviceError(f"the library has no {name}. Is it a CUDA driver?") from None
        function.argtypes = SIGNATURES[name]
        return int(function(*arguments))
