"""Forms that ptxas takes and few compilers write. The expected words are an H200's."""

import pytest

from pytest_d4r.errors import DeviceError, InputError
from pytest_d4r.ptx.binaries.modules import parse_binary
from pytest_d4r.ptx.grammar import Tokens, operand
from pytest_d4r.ptx.syntax import spell
from tests.devices.kernels import run_words
from tests.samples import HEAD

TABLES = """.global .align 16 .u32 t[8] = {10, 20, 30, 40, 50, 60, 70, 80};
    .global .v2 .u32 pairs[4] = {{1, 2}, {3, 4}, {5, 6}, {7, 8}};"""
LOGIC = """and.b32 r1, r0, 1; setp.ge.u32 p1, r0, 2; lop3.{}.b32 r2|p0, r1, 0, 0, 0xfc, {}p1;
    selp.b32 r8, 10, 0, p0; add.u32 r8, r8, r2;"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("ld.global.u32 r8, t[r0];", [10, 20, 30, 40]),
        ("ld.global.u8 r8, t[r0+1];", [20, 30, 40, 50]),
        ("sub.u32 r1, r0, 2; ld.global.u32 r8, t[r1+2];", [10, 20, 30, 40]),
        ("cvt.u16.u32 h0, r0; mov.u64 w0, t[h0]; ld.global.u32 r8, [w0];", [10, 20, 30, 40]),
        ("ld.global.u32 r8, pairs[r0];", [1, 2, 3, 4]),
        (LOGIC.format("and", ""), [0, 1, 0, 11]),
        (LOGIC.format("or", "!"), [10, 11, 0, 11]),
        (
            """L: .branchtargets A, N<2>, B; brx.idx r0, L; A: mov.u32 r8, 1; bra E;
            N0: mov.u32 r8, 2; bra E; N1: mov.u32 r8, 3; bra E; B: mov.u32 r8, 4; E:""",
            [1, 2, 3, 4],
        ),
        (
            """mov.u64 w1, t; createpolicy.range.global.L2::evict_last.b64 w0, [w1], 16, 32;
            createpolicy.cvt.L2.b64 w0, w0; ld.global.L2::cache_hint.u32 r8, [w1], w0;""",
            [10] * 4,
        ),
        (".shared .b8 s[200]; st.shared.u8 [s], 1; mov.u32 r8, %total_smem_size;", [256] * 4),
    ],
)
def test_it_gives_the_gpus_result(body, expected):
    assert run_words(body, block=4, preamble=TABLES).tolist() == expected


def test_a_register_that_indexes_an_array_is_unsigned():
    with pytest.raises(DeviceError, match="out of bounds"):
        run_words("mov.u32 r1, -1; mov.u64 w0, t[r1]; ld.global.u32 r8, [w0+4];", preamble=TABLES)


def test_an_element_is_spelled_as_it_was_written():
    assert spell(operand(Tokens("table[%r1+2]"))) == "table[%r1+2]"


VARIADIC = """.func (.param .b32 result) second(.param .b32 count, .param .align 8 .b8 rest[]) {
    .local .b32 frame[4]; .reg .b32 x; .reg .b64 first; .reg .pred p;
    st.local.b32 [frame+4], 777; ld.param.b32 x, [count]; setp.ne.u32 p, x, 0;
    mov.b64 first, rest; @p ld.local.b32 x, [first+4]; st.param.b32 [result], x; }"""


@pytest.mark.parametrize(
    ("count", "arguments", "expected"), [(1, "n, more", [0, 1, 2, 3]), (0, "n", [0] * 4)]
)
def test_a_variadic_function_gets_its_further_arguments_or_none(count, arguments, expected):
    body = f"""{{ .param .b32 n; .param .b32 got; .param .align 8 .b8 more[8];
        st.param.b32 [n], {count}; st.param.b32 [more+4], r0;
        call (got), second, ({arguments}); ld.param.b32 r8, [got]; }}"""
    assert run_words(body, block=4, preamble=VARIADIC).tolist() == expected


def test_a_special_register_that_the_device_lacks_is_refused_by_name():
    with pytest.raises(DeviceError, match=r"%current_graph_exec .* special register"):
        run_words("mov.u64 w0, %current_graph_exec;")


def test_an_archive_of_ptx_is_named_as_one():
    with pytest.raises(InputError, match=r"libk.a is an archive .* `ar x`"):
        parse_binary(f"!<arch>\nk.o/  0  0  0  644  60  `\n{HEAD}".encode(), "libk.a")
