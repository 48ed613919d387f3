"""What whole programs rely on: a grid's barrier, `assert`, `alloca`, and references to images."""

from .floats import ANY_NAN
from .form import BLOCK, Form
from .images import image

_BLOCKS = 4
# The barrier of cooperative groups. Its counter is the second word of a space that the driver
# names in two registers. The first block adds so much that the last arrival flips the top bit.
_GRID_BARRIER = f"""
    mov.u32 t0, %envreg1; mov.u32 t1, %envreg2; mov.b64 w1, {{t1, t0}};
    bar.sync 0;
    mov.u32 t0, %tid.x; setp.ne.u32 p0, t0, 0; @p0 bra passed;
    setp.eq.u32 p0, lane, 0; selp.u32 t0, {2**31 - (_BLOCKS - 1)}, 1, p0;
    membar.gl; atom.add.u32 t1, [w1+4], t0;
    waiting: ld.volatile.u32 t2, [w1+4]; xor.b32 t2, t2, t1; setp.ge.s32 p0, t2, 0;
    @p0 bra waiting;
    membar.gl;
    passed: bar.sync 0;"""
# Each thread's result is what a thread of another block stored before the barrier.
_ACROSS_THE_GRID = f"""
    ld.param.u64 w0, [b_at]; mad.wide.u32 at, lane, 4, w0; st.global.b32 [at], a;
    {_GRID_BARRIER}
    xor.b32 t0, lane, {_BLOCKS * BLOCK - 1}; mad.wide.u32 at, t0, 4, w0;
    ld.volatile.global.b32 d, [at];"""

_ASSERT_FUNCTION = """.extern .func __assertfail(
    .param .b64 text, .param .b64 file, .param .b32 line, .param .b64 function, .param .b64 size);
.global .b8 words[2] = {97, 0};"""
# A launch that fails has no outputs to record, so this assertion holds in every thread.
_ASSERT = """
    setp.lt.u32 p0, a, 1000; @p0 bra holds;
    cvta.global.u64 w0, words;
    { .param .b64 text; .param .b64 file; .param .b32 line; .param .b64 function; .param .b64 size;
    st.param.b64 [text], w0; st.param.b64 [file], w0; st.param.b32 [line], 1;
    st.param.b64 [function], w0; st.param.b64 [size], 1;
    call.uni __assertfail, (text, file, line, function, size); }
    holds: add.u32 d, a, b;"""

# Two pieces whose size depends on the thread. The second is filled, and must not touch the first.
_ALLOCATE = """
    add.u32 t0, a, 1; mul.wide.u32 at, t0, 4;
    alloca.u64 w0, at, 16; mad.wide.u32 w0, a, 4, w0; st.local.b32 [w0], b;
    SAVE
    alloca.u64 w1, at, 16; mov.u32 t1, 0;
    filling: mad.wide.u32 at, t1, 4, w1; st.local.b32 [at], t1;
    add.u32 t1, t1, 1; setp.lt.u32 p0, t1, t0; @p0 bra filling;
    ld.local.b32 t2, [at];
    RESTORE
    ld.local.b32 d, [w0]; add.u32 d, d, t2;"""


def forms():
    lanes = _BLOCKS * BLOCK
    yield Form("grid.sync", "u32", "bits bits", _ACROSS_THE_GRID, lanes=lanes, scales=False)
    yield Form("call+assert", "u32", "few bits", _ASSERT, lanes=256, preamble=_ASSERT_FUNCTION)
    for name, save, restore in (
        ("alloca.u64", "", ""),
        ("stackrestore.u64", ".reg .b64 saved; stacksave.u64 saved;", "stackrestore.u64 saved;"),
    ):
        body = _ALLOCATE.replace("SAVE", save).replace("RESTORE", restore)
        yield Form(name, "u32", "few bits", body, lanes=256)
    yield from _texture_references()
    yield from _surface_references()


def _fetch(opcode, label, operands, stored, *, buffers=None, **sampler):
    place = "{a, b}" if ".2d." in opcode else "{a}"
    return Form(
        f"{opcode}+reference-{label}",
        "f32*4",
        operands,
        f"{opcode} <d>, [named, {place}];",
        ANY_NAN,
        lanes=256,
        preamble=".global .texref named;",
        image=stored,
        bind={"named": {"texture": "image", **sampler}},
        buffers=buffers or {},
    )


def _texture_references():
    plane = "tex.2d.v4.f32.f32"
    stored = image("f32", 4, edges=False)
    yield _fetch(plane, "point", "place place", stored)
    yield _fetch(plane, "wrap-linear", "place place", stored, filter="linear", address="wrap")
    bytes_image = image("unorm8", 4, edges=False)
    yield _fetch(plane, "unorm8", "texel texel", bytes_image, filter="linear", normalized=False)
    buffers = {"texels": {"type": "f32", "shape": stored["fill"].size, "fill": stored["fill"]}}
    line = {"format": "f32", "channels": 4, "over": "texels", "width": 5}
    yield _fetch(
        "tex.1d.v4.f32.s32", "linear-memory", "near", line, buffers=buffers, normalized=False
    )
    pitched = line | {"height": 2, "pitch": 128}
    yield _fetch(plane, "pitched", "place place", pitched, buffers=buffers, filter="linear")


def _surface_references():
    common = {
        "lanes": 256,
        "preamble": ".global .surfref named;",
        "image": image("f32", 1, 16, 16),
        "bind": {"named": {"surface": "image"}},
    }
    load = "shl.b32 a, a, 2; suld.b.2d.b32.clamp {d}, [named, {a, b}];"
    yield Form("suld.b.2d.b32.clamp+reference", "b32", "index index", load, **common)
    store = """and.b32 t0, lane, 15; shl.b32 t0, t0, 2; shr.u32 t1, lane, 4;
        sust.b.2d.b32.trap [named, {t0, t1}], {a};"""
    yield Form("sust.b.2d.b32.trap+reference", "", "bits", store, scales=False, **common)
