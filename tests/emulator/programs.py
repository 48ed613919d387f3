"""Builds code objects with LLVM, and runs them on the emulator."""

import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from pytest_d4r.devices.emulator.code_object import CodeObject
from pytest_d4r.devices.emulator.dispatch import dispatch
from pytest_d4r.devices.emulator.memory import Memory
from tests.helpers import tool

TARGETS = "gfx1100", "gfx1201"
PLAIN = "-nogpuinc", "-nogpulib", "-ffp-contract=off", "-fno-math-errno", "-std=c++17"


def output_of(command, text):
    done = subprocess.run(command, input=text, capture_output=True, check=False)
    assert not done.returncode, done.stderr.decode()
    return done.stdout


def linked(relocatable):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "k.o")
        path.write_bytes(relocatable)
        output_of([tool("ld.lld-19"), "-shared", path, "-o", path.with_suffix(".hsaco")], b"")
        return path.with_suffix(".hsaco").read_bytes()


def compile_hip(source, target, *flags):
    device = "--offload-device-only", "--no-gpu-bundle-output", f"--offload-arch={target}"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "k.hsaco")
        command = [tool("clang++-19"), "-x", "hip", *device, *PLAIN, *flags, "-c", "-", "-o", path]
        output_of(command, source.encode())
        return path.read_bytes()


def compile_cuda(source, *flags):
    device = "--cuda-device-only", "--cuda-gpu-arch=sm_80", "--cuda-feature=+ptx80"
    command = [tool("clang++-19"), "-x", "cuda", *device, *PLAIN, *flags, "-S", "-", "-o", "-"]
    return output_of(command, source.encode()).decode()


def assemble(target, bodies, lanes=32):
    """A kernel for each body, with 64 bytes of arguments at s[0:1], of LDS, and of scratch.

    It rounds to nearest and keeps denormals.
    """
    lines, described = [], []
    for name, body in bodies.items():
        lines += [
            f".text\n.globl {name}\n.p2align 8\n.type {name},@function\n{name}:\n{body}\ns_endpgm",
            f".rodata\n.p2align 6\n.amdhsa_kernel {name}",
            ".amdhsa_next_free_vgpr 64\n.amdhsa_next_free_sgpr 64\n.amdhsa_kernarg_size 64",
            ".amdhsa_user_sgpr_kernarg_segment_ptr 1\n.amdhsa_float_denorm_mode_32 3",
            ".amdhsa_group_segment_fixed_size 64\n.amdhsa_private_segment_fixed_size 64",
            f".amdhsa_wavefront_size32 {int(lanes == 32)}\n.end_amdhsa_kernel",
        ]
        described.append(
            f"- {{.name: {name}, .symbol: {name}.kd, .kernarg_segment_size: 64, "
            ".kernarg_segment_align: 8, .group_segment_fixed_size: 64, .vgpr_count: 64, "
            f".private_segment_fixed_size: 64, .wavefront_size: {lanes}, .sgpr_count: 64, "
            ".max_flat_workgroup_size: 1024}"
        )
    lines += [".amdgpu_metadata\n---\namdhsa.version: [1, 2]\namdhsa.kernels:", *described]
    lines += ["...\n.end_amdgpu_metadata\n"]
    flags = "-triple=amdgcn-amd-amdhsa", f"-mcpu={target}", f"-mattr=+wavefrontsize{lanes}"
    command = [tool("llvm-mc-19"), *flags, "-filetype=obj"]
    return linked(output_of(command, "\n".join(lines).encode()))


class Gpu:
    """A code object in an address space of its own."""

    def __init__(self, code, target):
        self.target = target
        self.memory = Memory()
        self.code_object = CodeObject(code, self.memory, target)

    def put(self, values, name=""):
        """The address of a copy, and the copy."""
        values = np.ascontiguousarray(values)
        allocation = self.memory.allocate(values.nbytes, name)
        copy = allocation.data.view(values.dtype).reshape(values.shape)
        copy[...] = values
        return allocation.address, copy

    def run(self, name, *arguments, grid=(1, 1, 1), block=(32, 1, 1), seconds=60, **options):
        """Arrays go by address and numbers as 64 bits. It returns the arrays, as they end up."""
        placed = [
            self.put(each) if isinstance(each, np.ndarray) else (each, None) for each in arguments
        ]
        packed = struct.pack(f"<{len(placed)}Q", *(value for value, _ in placed))
        dispatch(self.code_object.kernels[name], packed, grid, block, seconds=seconds, **options)
        return [copy for _, copy in placed if copy is not None]
