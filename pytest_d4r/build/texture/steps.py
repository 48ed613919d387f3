"""From a helper and an edited module to a verified code object. Each step is cached."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from pytest_d4r import __version__
from pytest_d4r.binaries.amdgpu import parse_code_object
from pytest_d4r.build.cache import BuildCache, Product
from pytest_d4r.build.texture import bitcode
from pytest_d4r.build.texture.recipe import KernelRecipe, TextureRecipe
from pytest_d4r.build.texture.toolchain import Toolchain
from pytest_d4r.build.tools import Runner, identity, prerequisites, tail
from pytest_d4r.devices.driver.device import DriverDevice
from pytest_d4r.errors import BuildError, DeviceError, InputError, UsageError
from pytest_d4r.launch import Module
from pytest_d4r.settings import Settings
from pytest_d4r.support.files import read_bytes
from pytest_d4r.zluda.discovery import Zluda, rocm_libraries, with_library_folders
from pytest_d4r.zluda.switches import EXTRA_BC, PREFIX, Switches

Files = Mapping[str, bytes]
_HELPER_FLAGS = (
    *("-x", "hip", "-std=c++20", "-nogpuinc", "-nogpulib", "-O3", "-mno-wavefrontsize64"),
    *("--offload-device-only", "-fgpu-rdc", "-emit-llvm", "-c"),
    *("-Xclang", "-fdenormal-fp-math=dynamic", "-DD4R_ACCURACY"),
)
_ACCURATE = {
    "WMMA": 1,
    "WMMA_FP8": 1,
    "WMMA_FP8_NATIVE": 0,
    "WMMA_F16_REFERENCE": 1,
    "IMPLICIT_MAX_BLOCK": 256,
}


def emitter_switches(recipe: TextureRecipe, entry: KernelRecipe) -> dict[str, str]:
    usual = {**_ACCURATE, "WGP": int(recipe.shader_mode == "wgp")}
    switches = {
        "D4R_PREFER_ACCURACY": "1",
        **{PREFIX + k: str(v) for k, v in usual.items()},
        **entry.switches,
    }
    return {key: value for key, value in sorted(switches.items()) if value is not None}


class Steps:
    def __init__(self, recipe: TextureRecipe, tools: Toolchain, settings: Settings) -> None:
        self._recipe, self._tools, self._settings = recipe, tools, settings
        self._cache = BuildCache(settings.cache_dir)
        self._runner = Runner(settings.compile_timeout, settings.show_commands)

    def _cached(self, facts: Iterable[object], make: Callable[[Path], Product]) -> Files:
        def in_scratch() -> Product:
            with tempfile.TemporaryDirectory(prefix="d4r-") as scratch:
                return make(Path(scratch))

        return self._cache.get(
            (f if isinstance(f, bytes) else repr(f) for f in (__version__, *facts)), in_scratch
        )

    def compiler_version(self) -> str:
        def make(_: Path) -> Product:
            return Product(
                {
                    "log": self._runner.run(
                        "checking the tools", [self._tools.clang, "--version"]
                    ).encode()
                }
            )

        return (
            self._cached(("version", identity(self._tools.clang)), make)["log"]
            .decode()
            .partition("\n")[0]
            .strip()
        )

    def build(self, kernel: str, entry: KernelRecipe, edited: Module) -> tuple[bytes, Files]:
        """The code object, and each step's log."""
        if not (helper := entry.helper or self._recipe.helper):
            raise UsageError(
                "name the HIP helper with --helper. d4r's is kernels/tex/sust_only.hip."
            )
        compiled = self._compile(kernel, helper, entry.helper_flags)
        linkable = self._make_linkable(kernel, compiled["bitcode"])
        emitted = self._emit(
            kernel, edited, linkable["bitcode"], emitter_switches(self._recipe, entry)
        )
        self._verify(kernel, emitted)
        logs = {
            "helper.log": compiled["log"],
            "bitcode.log": linkable["log"],
            "emit.log": emitted["log"],
        }
        return emitted["object"], logs

    def _compile(self, kernel: str, helper: Path, flags: tuple[str, ...]) -> Files:
        options = [
            *_HELPER_FLAGS,
            f"--offload-arch={self._recipe.gpu_arch}",
            f"-DD4R_KERNEL_NAME={kernel}",
            *flags,
        ]

        def make(scratch: Path) -> Product:
            output, rule = scratch / "helper.bc", scratch / "helper.d"
            command = [self._tools.clang, *options, "-MD", "-MF", rule, helper, "-o", output]
            log = self._runner.run(f"{kernel}: compiling the helper", list(map(str, command)))
            return Product(
                {"bitcode": read_bytes(output), "log": log.encode()},
                prerequisites(read_bytes(rule)),
            )

        return self._cached(
            ("helper", identity(self._tools.clang), options, helper, read_bytes(helper)), make
        )

    def _make_linkable(self, kernel: str, compiled: bytes) -> Files:
        tools, step = self._tools, f"{kernel}: making the bitcode linkable"

        def make(scratch: Path) -> Product:
            (scratch / "helper.bc").write_bytes(compiled)
            log = self._runner.run(
                step, [tools.disassembler, "helper.bc", "-o", "helper.ll"], folder=scratch
            )
            text = scratch / "helper.ll"
            text.write_text(bitcode.make_linkable(text.read_text("utf-8")), "utf-8")
            log += self._runner.run(
                step, [tools.assembler, "helper.ll", "-o", "linkable.bc"], folder=scratch
            )
            return Product({"bitcode": read_bytes(scratch / "linkable.bc"), "log": log.encode()})

        return self._cached(
            ("linkable", identity(tools.disassembler), identity(tools.assembler), compiled), make
        )

    def _emit(self, kernel: str, edited: Module, helper: bytes, switches: dict[str, str]) -> Files:
        emitter, step = self._tools.emitter, f"{kernel}: emitting the code object"

        def make(scratch: Path) -> Product:
            output, text = scratch / "out", scratch / "edited.ptx"
            output.mkdir()
            text.write_bytes(edited.image)
            (scratch / "helper.bc").write_bytes(helper)
            chosen = Switches(tuple(switches.items())).with_value(
                EXTRA_BC, str(scratch / "helper.bc")
            )
            if isinstance(emitter, Zluda):
                log = self._dump(
                    step,
                    emitter,
                    edited,
                    kernel,
                    chosen.with_value(f"{PREFIX}DUMP_DIR", str(output)),
                    scratch,
                )
            else:
                log = self._runner.run(
                    step, [emitter, text, output, self._recipe.gpu_arch], self._environment(chosen)
                )
            found = {
                name: next(output.rglob(file), None)
                for name, file in (("object", "module.hsaco"), ("llvm", "opt.ll"))
            }
            if not found["object"]:
                raise BuildError(f"{step} wrote no module.hsaco:\n{tail(log)}")
            return Product(
                {
                    "log": log.encode(),
                    **{name: path.read_bytes() for name, path in found.items() if path},
                }
            )

        tool = identity(emitter.library if isinstance(emitter, Zluda) else emitter)
        return self._cached(
            ("emit", tool, self._recipe.gpu_arch, switches, edited.image, helper), make
        )

    def _environment(self, switches: Switches) -> dict[str, str]:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("D4R_")}
        # The emitter needs ZLUDA's and HIP's libraries.
        folders = (
            self._recipe.zluda_root,
            rocm_libraries(self._settings.rocm or self._recipe.hip_root),
        )
        return with_library_folders(environment, [str(f) for f in folders if f]) | dict(
            switches.values
        )

    def _dump(
        self,
        step: str,
        zluda: Zluda,
        edited: Module,
        kernel: str,
        switches: Switches,
        scratch: Path,
    ) -> str:
        setup = zluda.driver_setup(switches, self._settings.rocm, scratch / "cache")
        try:
            with closing(
                DriverDevice(replace(setup, compile_timeout=self._settings.compile_timeout))
            ) as device:
                return device.load(edited, kernel).log
        except DeviceError as error:
            raise BuildError(
                f"{step} through {zluda.library}, as there is no d4r_emit: {error}"
            ) from None

    def _verify(self, kernel: str, emitted: Files) -> None:
        step, recipe = f"{kernel}: verifying the code object", self._recipe
        try:
            built = parse_code_object(emitted["object"], "the emitter's module.hsaco")
        except InputError as error:
            raise BuildError(f"{step}: {error}") from None
        if built.target != recipe.gpu_arch:
            raise BuildError(
                f"{step}: it is for {built.target}, not {recipe.gpu_arch}. Does the emitter know "
                "that target?"
            )
        if not (modes := [each.shader_mode for each in built.kernels if each.name == kernel]):
            raise BuildError(
                f"{step}: it lacks the kernel. ZLUDA skips PTX that it cannot "
                f"parse.\n{tail(emitted['log'].decode())}"
            )
        if "llvm" in emitted:
            modes.append(bitcode.shader_mode_in(emitted["llvm"].decode(errors="replace"), kernel))
        if wrong := [mode or "the default" for mode in modes if mode != recipe.shader_mode]:
            raise BuildError(
                f"{step}: the emitter ignored the shader mode {recipe.shader_mode} and used "
                f"{wrong[0]}. Use a newer d4r_emit."
            )
