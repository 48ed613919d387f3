import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_d4r.build.compilers import Source, check_version
from pytest_d4r.build.jit import Jit
from pytest_d4r.build.passes import Pass
from pytest_d4r.devices.protocol import DeviceInfo
from pytest_d4r.errors import BuildError
from pytest_d4r.run.options import Options
from pytest_d4r.support.cache import BuildCache
from tests.helpers import d4r, tool, wait_until

CPU = DeviceInfo("cpu", "")
BUILD = "from tests.build.test_jit import build; build({!r})"


@pytest.fixture(autouse=True)
def sources():
    Path("inner").mkdir()
    Path("inner/deep.h").write_text("#define VALUE 1234\n")
    Path("outer.h").write_text('#include "inner/deep.h"\n')
    Path("k.cu").write_text(
        '#include "outer.h"\nextern "C" __global__ void k(int* p) { *p = VALUE; }\n'
    )


def build(compiler, passes=(), device=CPU, **options):
    return (
        Jit(Options(compiler=str(compiler), **options))
        .build(Source(Path("k.cu").absolute(), arch=""), passes, device)
        .module.ptx
    )


def logging_nvcc(after=""):
    """The real nvcc behind a script that notes each compile."""
    script = Path("logging-nvcc").absolute()
    script.write_text(
        f'#!/bin/sh\n{tool("nvcc")} "$@" || exit\n[ "$1" = -ptx ] || exit 0\necho ran >> '
        f"runs\n{after}\n"
    )
    script.chmod(0o755)
    return script


def start_build(compiler):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(
        [sys.executable, "-c", BUILD.format(str(compiler))], env=environment, start_new_session=True
    )


def runs():
    return len(Path("runs").read_text().split()) if Path("runs").exists() else 0


def entries():
    return list(BuildCache(None).folder.glob("*.entry"))


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_editing_a_nested_header_rebuilds(compiler):
    assert "1234" in build(compiler)
    Path("inner/deep.h").write_text("#define VALUE 5678\n")
    assert "5678" in build(compiler)


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_a_compile_error_is_shown_at_the_users_line(compiler):
    Path("k.cu").write_text("\n\n__global__ void k() { missing(); }")
    with pytest.raises(BuildError, match=r"k\.cu\(3\).*missing"):
        build(compiler)


def test_four_processes_compile_once_and_a_damaged_entry_is_rebuilt():
    compiler = logging_nvcc()
    assert [each.wait() for each in [start_build(compiler) for _ in range(4)]] == [0] * 4
    assert runs() == 1
    (entry,) = entries()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert "1234" in build(compiler)
    assert runs() == 2


def test_a_kill_during_a_compile_leaves_no_entry():
    compiler = logging_nvcc("[ -e go ] || sleep 60")
    process = start_build(compiler)
    wait_until(runs)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert not entries()
    Path("go").touch()
    assert "1234" in build(compiler)


def test_passes_are_part_of_the_key_and_the_cache_can_be_pruned():
    for value in ("11", "22"):
        assert f", {value};" in build(
            "nvrtc", [Pass(value, lambda ptx, value=value: ptx.replace("1234", value))]
        )
    d4r("cache", "prune").expect(0, "removed 0 entries", "builds: 3")
    d4r("cache", "prune", "--max-mb=0").expect(0, "removed 3 entries")


def test_ptx_is_held_to_what_the_driver_accepts():
    ptx = build("nvrtc", device=DeviceInfo("cuda", "", "sm_80", "CUDA 12.4"))
    assert ".version 8.4" in ptx
    assert ".target sm_80" in ptx


def test_commands_are_shown_with_their_registers(progress_lines):
    build("nvcc", show_commands=True)
    shown = "".join(progress_lines)
    assert "-std=c++20" in shown
    assert "registers" in shown


def test_the_floor_compares_versions_and_not_text():
    assert check_version("nvcc", (12, 10)) == "12.10"
    with pytest.raises(BuildError, match=r"12\.3 or newer"):
        check_version("nvcc", (12, 2))


@pytest.mark.parametrize(
    ("compiler", "name", "encoding"),
    [("nvrtc", "K.CU", "cp1252"), ("nvcc", "K.CU", "utf-16"), ("nvrtc", "K.PTX", "utf-16")],
)
def test_a_source_compiles_however_it_was_saved(compiler, name, encoding):
    code = ".entry k() { ret; }" if "PTX" in name else 'extern "C" __global__ void k() {}'
    Path(name).write_text(f"// größe\r{code}\r", encoding, newline="")
    d4r("compile", name, f"--compiler={compiler}", "-o", "OUT.PTX").expect(0)
    assert b".entry k(" in Path("OUT.PTX").read_bytes()


def test_a_header_whose_line_ends_nvrtc_would_misread_is_refused():
    Path("inner/deep.h").write_bytes(b"#define VALUE 1\n// note\r#define FAST\r")
    with pytest.raises(BuildError, match=r"deep.h has lines that end in a bare carriage return"):
        build("nvrtc")
