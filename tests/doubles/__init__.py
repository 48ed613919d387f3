"""Test doubles for a CUDA driver and for ZLUDA, and the commands that build them."""

import subprocess
import sysconfig
from pathlib import Path

FOLDER = Path(__file__).parent
NVIDIA = "libcuda.so.1"


def cuda_include():
    roots = Path(sysconfig.get_path("purelib"), "nvidia", "cu13"), Path("/usr/local/cuda")
    return next(root / "include" for root in roots if (root / "include" / "cuda.h").is_file())


def compile_command(source, library, **defines):
    defines["HOOKS_FOLDER"] = FOLDER
    flags = [f'-D{name}="{value}"' for name, value in defines.items()]
    includes = [f"-I{FOLDER}", f"-I{cuda_include()}"]
    shared = ["-shared", "-fPIC", "-Wl,-Bsymbolic"]
    return ["cc", "-std=gnu11", *shared, *includes, *flags, str(source), "-o", str(library), "-ldl"]


def _build(source, library, **defines):
    library.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(compile_command(FOLDER / source, library, **defines), check=True)
    return library


def build_host_driver(folder):
    return _build("host_driver.c", folder / "libhost.so")


def build_zluda_like(folder, target, fault=""):
    return _build("zluda_like.c", folder / "libnvcuda.so", TARGET=target, FAULT=fault)
