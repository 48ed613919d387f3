"""Test doubles for a CUDA driver and for ZLUDA, and the commands that build them.

The ZLUDA double acts as a release build of d4r's ZLUDA. These variables change that:

DOUBLE_RELEASE       v4, v5, v6 or fork: that release's missing calls, and its cache's name and key
DOUBLE_DEBUG         1: a missing call aborts, as in a debug build. Other text is its last words.
DOUBLE_CACHE_NAME    the database's path under the cache home
DOUBLE_CACHE_HOME    a cache home that no other variable moves, as upstream has on Windows
DOUBLE_CACHE_KEY     `commit` leaves the switches out of the key, as upstream does
DOUBLE_COMMIT        the commit in the key. Unless it is set, all builds are of one commit.
DOUBLE_GPUS          a number, or a list such as `gfx1036/1,gfx1201/32` (see gpus.h)
DOUBLE_NO_HIP        HIP does not tell a GPU's architecture
DOUBLE_HIP           HIP's version, as hipRuntimeGetVersion gives it
DOUBLE_ARRAYS        how many arrays fit the GPU, for the fork, which leaks one with each texture
DOUBLE_HANDLES_ARE_MEMORY  a texture's handle is the address of an allocation, as on HIP
DOUBLE_FAULT         an edit to each module, as `old=>new` or `old=>new if SWITCH`
DOUBLE_JOURNAL       a file that gets a line for each module that is compiled
"""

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


def build_dlls_for_wine(folder):
    """Cross-compiles the ZLUDA double into `right`, and one that miscompiles into `wrong`."""

    def on_windows(path):
        return f"Z:{path}"

    def build(source, library, **defines):
        library.parent.mkdir(parents=True, exist_ok=True)
        defines["HOOKS_FOLDER"] = on_windows(FOLDER)
        flags = [f'-D{name}="{value}"' for name, value in defines.items()]
        command = ["x86_64-w64-mingw32-gcc", "-std=gnu11", "-shared", f"-I{cuda_include()}", *flags]
        subprocess.run([*command, FOLDER / source, "-o", library], check=True)

    host = folder / "host.dll"
    build("host_driver.c", host)
    build("hip_properties.c", folder / "hip" / "bin" / "amdhip64_7.dll")
    for name, fault in (("right", ""), ("wrong", "mul.rn.f32=>mul.rz.f32")):
        build("zluda_like.c", folder / name / "nvcuda.dll", TARGET=on_windows(host), FAULT=fault)
