"""Instructions in which the threads of a warp or a block work together."""

from .form import Form

# The clamp is in the low bits, and the mask of a segment from bit 8.
_SEGMENTS = {"warp": 0x1F, "width8": 0x181F, "clamp11": 11, "from0": 0, "width4from0": 0x1C00}
_ODD_LANES = "and.b32 t0, lane, 1; setp.eq.u32 p0, t0, 0; mov.b32 d, 0; @p0 bra done;"


def forms():
    for mode in ("up", "down", "bfly", "idx"):
        opcode = f"shfl.sync.{mode}.b32"
        for name, c in _SEGMENTS.items():
            body = f"{opcode} d|p, a, b, {c}, -1;"
            yield Form(f"{opcode}+{name}", "u32 pred", "bits amount", body, lanes=256)
        body = f"{opcode} d|p, a, b, c, -1;"
        yield Form(f"{opcode}+any", "u32 pred", "bits lane bits", body, lanes=256)
    # Whole warps agree in the first half, or `all` and `uni` would never hold.
    agreeing = "setp.lt.u32 p0, lane, 128; setp.lt.u32 p1, lane, 64; @p0 mov.pred a, p1;"
    for mode in ("all", "any", "uni"):
        for sign, suffix in (("", ""), ("!", "+negated")):
            body = f"{agreeing} vote.sync.{mode}.pred d, {sign}a, -1;"
            yield Form(f"vote.sync.{mode}.pred{suffix}", "pred", "pred", body, lanes=256)
    yield Form("vote.sync.ballot.b32", "u32", "pred", "vote.sync.ballot.b32 d, a, -1;")
    body = f"{_ODD_LANES} vote.sync.ballot.b32 d, a, 0xAAAAAAAA; done:"
    yield Form("vote.sync.ballot.b32+divergent", "u32", "pred", body)
    body = "and.b32 t0, lane, 16; shl.b32 t1, 0xFFFF, t0; vote.sync.ballot.b32 d, a, t1;"
    yield Form("vote.sync.ballot.b32+halves", "u32", "pred", body)
    yield Form("activemask.b32", "u32", "", f"{_ODD_LANES} activemask.b32 d; done:", lanes=128)
    yield Form("match.any.sync.b32", "u32", "few", "match.any.sync.b32 d, a, -1;", lanes=256)
    body = "cvt.u64.u32 w0, a; shl.b64 w0, w0, 40; match.any.sync.b64 d, w0, -1;"
    yield Form("match.any.sync.b64", "u32", "few", body, lanes=256)
    body = "setp.lt.u32 p0, lane, 80; selp.b32 t0, 7, a, p0; match.all.sync.b32 d|p, t0, -1;"
    yield Form("match.all.sync.b32", "u32 pred", "few", body, lanes=256)
    for suffix in (
        "add.s32",
        "min.s32",
        "max.s32",
        "min.u32",
        "max.u32",
        "and.b32",
        "or.b32",
        "xor.b32",
    ):
        yield Form(f"redux.sync.{suffix}", suffix[-3:], "u32", f"redux.sync.{suffix} d, a, -1;")
    yield Form("bar.red.popc.u32", "u32", "pred", "bar.red.popc.u32 d, 0, !a;")
    for logic in ("and", "or"):
        body = (
            "setp.lt.u32 p0, lane, 300; setp.lt.u32 p1, lane, 128; @p0 mov.pred a, p1; "
            f"bar.red.{logic}.pred d, 1, a;"
        )
        yield Form(f"bar.red.{logic}.pred", "pred", "pred", body)
    yield Form(
        "bar.arrive",
        "u32",
        "bits",
        """
        .shared .align 4 .b32 box[64];
        mov.u32 t0, %tid.x; and.b32 t1, t0, 63; mov.u32 t2, box; mad.lo.u32 t2, t1, 4, t2;
        mov.b32 d, a; setp.lt.u32 p0, t0, 64; @p0 bra consume;
        st.shared.b32 [t2], a; bar.arrive 3, 128; bra done;
        consume: bar.sync 3, 128; ld.shared.b32 d, [t2];
        done:""",
    )
    names = ("laneid", "lanemask_eq", "lanemask_lt", "lanemask_le", "lanemask_gt", "lanemask_ge")
    for name in (*names, "ntid.x", "nctaid.x"):
        yield Form(f"mov.u32+{name}", "u32", "", f"mov.u32 d, %{name};", lanes=256)
