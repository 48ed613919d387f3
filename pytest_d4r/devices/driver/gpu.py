"""One open GPU and its loaded modules. It lives in the worker process."""

import ctypes
from ctypes import c_int, c_size_t, c_void_p

from pytest_d4r.devices.driver import api
from pytest_d4r.errors import DeviceError


class Gpu:
    def __init__(self, driver: api.Driver, ordinal: int, spread: bool) -> None:
        """With `spread`, the ordinal wraps around the number of GPUs."""
        self.driver = driver
        driver.call("cuInit", 0)
        self.count: int = driver.create("cuDeviceGetCount", c_int)
        if not self.count or (ordinal >= self.count and not spread):
            raise DeviceError(f"there is no GPU {ordinal}: the driver sees {self.count}")
        device = self._device = driver.create("cuDeviceGet", c_int, ordinal % self.count)
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name) - 1, device)
        self.name = name.value.decode(errors="replace")
        self.capability = "".join(
            str(driver.create("cuDeviceGetAttribute", c_int, attribute, device))
            for attribute in (api.COMPUTE_MAJOR, api.COMPUTE_MINOR)
        )
        driver.create("cuCtxCreate_v2", c_void_p, 0, device)
        self._modules: dict[str, int] = {}
        self.functions: dict[tuple[str, str], int] = {}

    def driver_version(self) -> int:
        return int(self.driver.create("cuDriverGetVersion", c_int))

    def memory_bytes(self) -> int:
        return int(self.driver.create("cuDeviceTotalMem_v2", c_size_t, self._device))

    def load(self, key: str, image: bytes) -> None:
        self.unload(key)
        self._modules[key] = self.driver.create("cuModuleLoadData", c_void_p, image)

    def unload(self, key: str) -> None:
        if key in self._modules:
            self.functions = {k: f for k, f in self.functions.items() if k[0] != key}
            self.driver.call("cuModuleUnload", self._modules.pop(key))

    def missing_kernels(self, key: str, kernels: list[str]) -> list[str]:
        missing = []
        for kernel in (kernel for kernel in kernels if (key, kernel) not in self.functions):
            try:
                self.functions[key, kernel] = self.driver.create(
                    "cuModuleGetFunction", c_void_p, self._modules[key], kernel.encode()
                )
            except api.CallError as error:
                if error.status != api.NOT_FOUND:
                    raise
                missing.append(kernel)
        return missing
