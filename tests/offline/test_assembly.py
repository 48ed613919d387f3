"""Reading what the real LLVM writes for AMD GPUs."""

import subprocess

from pytest_d4r.devices.compiler.assembly import read_kernels, target_of
from pytest_d4r.model.code import changed_kernels
from pytest_d4r.ptx.binaries.amdgpu import parse_code_object
from tests.helpers import tool

SOURCE = """
__attribute__((noinline)) static int helper(int x) { return x * FACTOR; }
__constant int table[4] = {1, 2, 3, LAST};
#if EXTRA
kernel void first(global int *p) { while (p[0]) p[p[1]]--; }
#endif
kernel void calls(global int *p) { p[0] = helper(p[1]); }
kernel void looks_up(global int *p) { p[0] = table[p[1]]; }
kernel void loops(global int *p) {
    volatile local int shared[25];
    volatile int private_words[64];
    while (p[0]) p[p[1]] += shared[p[2]] + private_words[p[3]];
}
"""


def compiled(output, *, factor=77, last=4, extra=0):
    defines = [f"-DFACTOR={factor}", f"-DLAST={last}", f"-DEXTRA={extra}"]
    flags = ["--target=amdgcn-amd-amdhsa", "-mcpu=gfx1100", "-nogpulib", "-O2", output, *defines]
    command = [tool("clang-19"), "-x", "cl", "-cl-no-stdinc", *flags, "-o", "-", "-"]
    return subprocess.run(command, input=SOURCE.encode(), capture_output=True, check=True).stdout


def kernels(**changes):
    return read_kernels(compiled("-S", **changes).decode())


def test_the_figures_are_those_of_the_code_object():
    assembly = compiled("-S").decode()
    found = read_kernels(assembly)
    assert target_of(assembly) == "gfx1100"
    assert found["loops"].figures["shared"] == 25 * 4
    assert found["loops"].figures["scratch"] >= 64 * 4
    described = parse_code_object(compiled("-c"), "the object").kernels
    assert {name: (c.figures["vgprs"], c.figures["sgprs"]) for name, c in found.items()} == {
        kernel.name: (kernel.vgprs, kernel.sgprs) for kernel in described
    }


def test_a_kernel_changes_with_what_it_calls_or_reads_and_not_with_its_neighbours():
    plain = kernels()
    assert changed_kernels(plain, kernels(factor=79)) == ["calls"]
    assert changed_kernels(plain, kernels(last=5)) == ["looks_up"]
    assert changed_kernels(plain, kernels(extra=1)) == []
