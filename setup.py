"""Builds the optional C libraries, and copies the shipped captures and failures into a wheel.

They are the hook that `d4r capture` preloads, and the CPU device's loops. All else is in
pyproject.toml.
"""

import os
import runpy
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py


class BuildWithCaptures(build_py):
    def run(self):
        super().run()
        if self.editable_mode:  # which finds them in the checkout
            return
        shipped = Path(self.build_lib, "pytest_d4r", "shipped")
        self.mkpath(str(shipped))
        for pack in Path("captures").glob("*/capture.d4rpack"):
            folder = shipped / pack.parent.name
            self.mkpath(str(folder))
            self.copy_file(str(pack), str(folder))
        self.copy_file("suites/upstream-zluda.toml", str(shipped))


class BuildWithFixedNames(build_ext):
    """The libraries are loaded by path, and Python 3.15 would add the platform to their names."""

    def get_ext_filename(self, fullname):
        return os.path.join(*fullname.split(".")) + ".abi3.so"


building = runpy.run_path("pytest_d4r/intercept/building.py")
hook = Extension(
    "pytest_d4r.intercept._hook",
    sources=["pytest_d4r/intercept/hook.c", "pytest_d4r/intercept/hip_relay.c"],
    depends=["pytest_d4r/intercept/calls.h"],
    extra_compile_args=building["compile_flags"](),
    libraries=building["LIBRARIES"],
    optional=True,  # without a compiler the install goes on, and `d4r capture` says what to do
)

LOOPS = Path("pytest_d4r/devices/cpu/compiled")
loops_building = runpy.run_path(str(LOOPS / "building.py"))


def loops(name):
    return Extension(
        ".".join([*LOOPS.parts, f"_{name}"]),
        sources=[str(LOOPS / f"{name}.c")],
        depends=[str(each) for each in loops_building["sources"]()],
        extra_compile_args=loops_building["compile_flags"](name),
        extra_link_args=loops_building["EXACT_FLAGS"],
        optional=True,  # without it, NumPy gives the same bits
    )


libraries = [hook, loops("plain")]
if sysconfig.get_platform().endswith("x86_64"):
    libraries.append(loops("avx2"))

commands = {"build_py": BuildWithCaptures, "build_ext": BuildWithFixedNames}
# A wheel for Windows can be built on Linux too.
if sys.platform == "linux" and not os.environ.get("D4R_PURE_WHEEL"):
    setup(
        cmdclass=commands,
        ext_modules=libraries,
        # The libraries are no Python modules, so one wheel suits every version.
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
else:
    setup(cmdclass=commands)
