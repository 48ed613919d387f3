"""What a capture must know of ZLUDA and HIP, against the test double of both."""

import struct
from pathlib import Path

from pytest_d4r.zluda.fatbins import pack
from tests.helpers import d4r
from tests.intercept.building import launches_in, shared_program


def build(sm, comment=""):
    """It stores a texel of `textures[index]`, whose handle cannot be traced, and its target."""
    return f""".version 8.0
.target sm_{sm}
.address_size 64
.visible .entry pick(.param .align 8 .b8 textures[16], .param .u32 index, .param .u64 out) {{
.reg .b64 at, image; .reg .b32 i; .reg .f32 v<4>; {comment}
mov.u64 at, textures; ld.param.u32 i, [index]; mad.wide.u32 at, i, 8, at; ld.param.u64 image, [at];
tex.2d.v4.f32.s32 {{v0, v1, v2, v3}}, [image, {{i, i}}];
ld.param.u64 at, [out]; st.global.f32 [at], v0; st.global.u32 [at+4], {sm};
ret; }}
""".encode()


def test_the_build_that_ran_is_kept_and_a_handle_is_no_pointer(zluda, tmp_path, monkeypatch):
    monkeypatch.setenv("DOUBLE_HANDLES_ARE_MEMORY", "1")
    Path("k.fatbin").write_bytes(pack([build(75), build(80), build(89, "// double: drop")]))
    program = shared_program("pick.c", tmp_path / "pick.so", zluda)
    d4r("capture", "kept", "--", *program, "k.fatbin").expect(0, "1 reproduced")
    (launch,) = launches_in("kept")
    assert launch.module.image == build(80)
    (output,) = launch.allocations
    assert output.expected.array.tobytes() == struct.pack("<fI", 1.5, 80)
