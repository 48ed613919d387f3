"""Launches that read an image whose earlier contents the capture lacks."""

import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.errors import UnprovenError
from pytest_d4r.model import Module
from pytest_d4r.ptx.handles import image_reads
from pytest_d4r.sources.capture.facts import LaunchFacts
from pytest_d4r.sources.capture.folder import Capture
from pytest_d4r.sources.capture.reader import LaunchReader, Supplies, check_surface_reads
from tests import samples
from tests.helpers import edit, run_pytest

FETCH = "tex.2d.v4.f32.s32 {f0, f1, f2, f3}, [h, {x, x}];"
LOAD = "suld.b.2d.b32.zero {x}, [h, {x, x}];"
REGISTERS = ".reg .b64 h, g, at; .reg .b32 x, y; .reg .f32 f<4>; .reg .pred q;"
FUNCTION = (
    f".func f(.param .align 8 .b8 s[16]) {{ {REGISTERS} ld.param.u64 h, [s+8]; {FETCH} ret; }}\n"
)


def module_of(body, before=""):
    kernel = f".visible .entry k(.param .u64 first, .param .align 8 .b8 p[32])\n{{ {REGISTERS}"
    return Module(f"{samples.HEAD}{before}{kernel}\n{body}\nret; }}", "k.ptx")


@pytest.mark.parametrize(
    ("body", "offsets", "is_traced"),
    [
        ("ld.param.u64 h, [first]; READ", {0}, True),
        ("ld.param.v2.u64 {g, h}, [p+8]; READ", {24}, True),
        (
            "mov.b64 at, p; add.u64 at, at, 8; ld.param.u64 g, [at+8]; mov.b64 h, g; READ",
            {24},
            True,
        ),
        ("ld.param.v2.u32 {x, y}, [p]; mov.b64 h, {x, y}; READ", {8}, True),
        ("ld.param.u64 g, [p]; ld.param.u64 at, [p+8]; selp.b64 h, g, at, q; READ", {8, 16}, True),
        ("ld.param.u64 h, [p+8]; ld.param.u64 h, [p]; READ ld.param.u64 h, [p+16];", {8}, True),
        ("ld.param.u64 h, [p]; @q ld.param.u64 h, [p+8]; READ", {8, 16}, True),
        ("ld.param.u64 h, [p]; again: READ ld.param.u64 h, [p+8]; @q bra again;", {8, 16}, True),
        ("ld.param.u64 h, [p]; { .reg .b64 h; ld.param.u64 h, [p+8]; } READ", {8}, True),
        ("mov.b64 h, 0; READ", set(), True),
        ("ld.param.u64 at, [first]; ld.global.u64 h, [at]; READ", set(), False),
        ("mov.b64 at, p; mad.wide.u32 at, x, 8, at; ld.param.u64 h, [at]; READ", set(), False),
        (
            "mov.b64 at, p; a: ld.param.u64 h, [at]; READ add.u64 at, at, 8; @q bra a;",
            {8, 16},
            False,
        ),
    ],
)
def test_a_handle_is_traced_to_its_arguments(body, offsets, is_traced):
    (read,) = image_reads(module_of(body.replace("READ", FETCH)), "k")
    assert (read.offsets, read.is_traced) == (offsets, is_traced)


def test_a_handle_is_traced_into_a_function_only_if_that_is_called():
    call = (
        "ld.param.v2.u64 {g, h}, [p]; { .param .align 8 .b8 a[16]; st.param.b64 [a], g; "
        "st.param.b64 [a+8], h; call.uni f, (a); }"
    )
    (read,) = image_reads(module_of(call, FUNCTION), "k")
    assert (read.offsets, read.is_traced) == ({16}, True)
    assert image_reads(module_of("", FUNCTION), "k") == ()


def test_every_read_that_nvcc_made_of_the_denoiser_is_traced():
    module = Module(samples.denoiser_module(), "denoiser")
    kernels = [line.split()[2].rstrip("(") for line in module.ptx.splitlines() if ".entry" in line]
    reads = [read for kernel in kernels for read in image_reads(module, kernel)]
    assert {(read.is_traced, len(read.offsets)) for read in reads} == {(True, 1)}


@pytest.fixture
def folder():
    """A launch with a texture at offset 8 and a surface at offset 16."""
    samples.write_bridge("capture", {1: "k"})
    return Path("capture/replay/replay-000001-k")


def read_launch():
    capture = Capture(Path("capture"))
    return LaunchReader(capture, capture.entries[0], LaunchFacts(), Supplies())


def check(body, zero_stand_ins=False):
    launch = replace(read_launch().launch, module=module_of(body))
    return check_surface_reads(launch, zero_stand_ins=zero_stand_ins)


@pytest.mark.parametrize("read", [FETCH, LOAD, FETCH.replace("tex.2d", "tld4.r.2d")])
def test_reading_a_surface_needs_its_earlier_contents(folder, read):
    body = f"ld.param.u64 h, [p+8]; {read}"
    with pytest.raises(UnprovenError, match=r"k.ptx:6 reads the surface at offset 16.*surface-16"):
        check(body)
    assert "stand-in of zeros" in check(body, zero_stand_ins=True).notes[0]
    (folder / "surface-16.bin").write_bytes(bytes(128))
    assert check(body).notes == ()


def test_a_texture_and_our_own_recording_need_nothing(folder):
    assert check(f"ld.param.u64 h, [p]; {FETCH}").notes == ()
    Path("capture/d4r.toml").write_text('[provenance]\nrecorded_by = "pytest-d4r 0.1.0"\n')
    assert check(f"ld.param.u64 h, [p+8]; {LOAD}").notes == ()


@pytest.mark.parametrize(
    "body", [f"ld.global.u64 h, [at]; {FETCH}", f"ld.global.u64 h, [at]; {LOAD}", f"{FETCH} ?"]
)
def test_a_handle_that_cannot_be_traced_may_be_a_surfaces(folder, body):
    with pytest.raises(UnprovenError, match="may read the surface at offset 16"):
        check(body)


def test_a_texture_that_may_have_been_overwritten_needs_its_earlier_contents(folder):
    dumped = samples.dump(Path("capture"), 1, 8)
    earlier = dumped.read_bytes()
    dumped.write_bytes(samples.dump(Path("capture"), 1, 16).read_bytes())
    assert "as texture-8.bin" in read_launch().missing_inputs[0]
    (folder / "texture-8.bin").write_bytes(earlier)
    reader = read_launch()
    assert (reader.missing_inputs, reader.launch.textures[0].data.array.tobytes()) == ([], earlier)


def test_a_texture_handle_of_zero_is_an_absent_input(folder):
    samples.dump(Path("capture"), 1, 8).unlink()
    assert "texture at offset 8" in read_launch().missing_inputs[0]
    args = bytearray((folder / "args.bin").read_bytes())
    struct.pack_into("<Q", args, 8, 0)
    (folder / "args.bin").write_bytes(args)
    reader = read_launch()
    assert (reader.missing_inputs, reader.launch.textures) == ([], ())
    assert reader.launch.args == args


def test_a_run_calls_such_a_launch_unproven_whether_or_not_it_would_match():
    capture = samples.write_bridge("capture", dict.fromkeys((1, 2, 3), "blend_kernel"))
    edit(capture / "modules" / "sample.ptx", "[texture, {u, v}]", "[surface, {u, v}]")
    # Launch 2 gets the outputs that zeros would give, and launch 3 its surface's earlier contents.
    for sequence in (2, 3):
        folder = capture / "replay" / f"replay-{sequence:06}-blend_kernel"
        arena = np.fromfile(folder / "alloc-0.bin", np.float32)
        arena[64:96] *= np.float32(1.1)
        arena.tofile(samples.dump(capture, sequence, 0))
        arena[64:96].tofile(samples.dump(capture, sequence, 16))
    (folder / "surface-16.bin").write_bytes(bytes(128))
    edit(capture / "modules" / "sample.ptx", "{u, v}]", "{0f00000000, 0f40400000}]")
    done = run_pytest("--d4r-capture=capture", "--d4r-device=cpu").expect(1, "surface-16.bin")
    assert done.states == {1: "unproven", 2: "unproven", 3: "identical"}
