"""A test double of ZLUDA that is linked to ROCm, and modules for it. See zluda_on_hip.c."""

import re
import subprocess
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

from pytest_d4r.devices.driver.device import DriverDevice
from pytest_d4r.zluda.discovery import Zluda
from pytest_d4r.zluda.switches import Switches
from tests import doubles
from tests.devices.driver_launches import launch_of
from tests.emulator.programs import compile_hip
from tests.helpers import tool

SOURCE = doubles.FOLDER / "zluda_on_hip.c"
KERNEL = 'extern "C" __attribute__((global)) void'
ENDLESS = "while (*(volatile unsigned *)at);"
INCREMENT = "at[1] = at[0] + 1;"


def build_zluda(folder, build="good", soname="libamdhip64.so.7"):
    """The ROCm that it is linked to lies in its own RPATH, and aborts if it is ever called."""
    rocm = folder / "rocm"
    rocm.mkdir(parents=True)
    names = sorted(set(re.findall(r"\bhip[A-Z]\w+", SOURCE.read_text())))
    (rocm / "versions").write_text("hip_4.2 { hip*; }; hip_6.0 { hipGetDevicePropertiesR0600; };")
    shared = tool("cc"), "-w", "-shared", "-fPIC"
    for file, functions in {soname: names, "librocblas.so.4": ["rocblas_initialize"]}.items():
        text = "".join(f"int {name}(void) {{ __builtin_trap(); }}" for name in functions)
        flags = f"-Wl,-soname,{file},--version-script={rocm / 'versions'}", "-o", rocm / file
        subprocess.run([*shared, "-xc", "-", *flags], input=text.encode(), check=True)
    library = folder / "libnvcuda.so"
    flags = "-std=gnu11", f'-DBUILD="{build}"', f"-Wl,-z,now,--disable-new-dtags,-rpath,{rocm}"
    subprocess.run([*shared, *flags, SOURCE, *rocm.glob("lib*"), "-o", library], check=True)
    return library


@cache
def code_of(body=INCREMENT, target="gfx1100", before=""):
    return compile_hip(f"{before}\n{KERNEL} probe(unsigned *at) {{ {body} }}", target, "-O1")


def launch_with(name="module", target="gfx1100", **objects):
    """A launch of `probe` that each build, by name, runs with this code object."""
    folder = Path(name).absolute()
    for build, code in objects.items():
        (folder / build).mkdir(parents=True, exist_ok=True)
        (folder / build / f"{target}.hsaco").write_bytes(code)
    return launch_of(preamble=f"// object: {folder}")


def setup_of(library, emulate="gfx1100", switches=None):
    zluda = Zluda(library)
    switches = switches or Switches()
    setup = zluda.driver_setup(switches, None, zluda.cache_home(switches, None), emulate)
    return replace(setup, image_of=None)


def emulated(library, emulate="gfx1100", **variables):
    setup = setup_of(library, emulate)
    return closing(DriverDevice(replace(setup, environment=setup.environment | variables)))
