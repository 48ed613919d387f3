import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_d4r.errors import InputError
from pytest_d4r.ptx.binaries.modules import parse_binary
from pytest_d4r.ptx.grammar import Tokens, operand
from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.syntax import Address, Name, Number, Pair, Vector, spell
from tests.samples import HEAD, MODULE

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)
names = (
    st.from_regex(r"[%a-z][a-z0-9_]{1,5}", fullmatch=True)
    .filter(lambda n: n != "generic")
    .map(Name)
)
scalars = (
    names
    | st.builds(Number, st.integers(1 - 2**63, 2**64 - 1))
    | st.builds(Number, st.integers(0, 2**32 - 1), st.just(4))
)
vectors = st.lists(scalars, min_size=1, max_size=4).map(lambda items: Vector(tuple(items)))
addresses = st.builds(Address, names, st.integers(-999, 999), st.just(()) | st.tuples(vectors))


@seeded
@given(scalars | vectors | addresses | st.builds(Pair, names, names))
def test_an_operand_parses_back_from_its_spelling(value):
    assert operand(Tokens(spell(value))) == value


@seeded
@given(st.sampled_from([" ", "\t", "\r\n", " /* ; } */ ", " // x; {\n"]))
def test_spacing_and_comments_do_not_matter(gap):
    def instructions(text):
        parsed = ParsedModule(text, "m")
        return [
            (i.opcode, i.operands, i.guard)
            for i in parsed.body(parsed.entry("mix_kernel")).instructions
        ]

    assert instructions(MODULE.replace(" ", gap).replace(",", f"{gap},")) == instructions(MODULE)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1 + 2 * 3", 7),
        ("010", 8),
        ("0b11U", 3),
        ("-7 / 2", -3),
        ("(1 << 4) | 1", 17),
        ("1 ? 2 : 3", 2),
        ("WARP_SZ", 32),
    ],
)
def test_constant_expressions(text, value):
    assert operand(Tokens(text)) == Number(value)


def test_parameters_are_laid_out_by_their_own_alignment():
    parameters = (
        ".param .u8 a, .param .u64 .ptr .global .align 1 b, .param .align 16 .b8 c[20], .param "
        ".f32 d"
    )
    assert ParsedModule(f"{HEAD}.entry k({parameters}) {{ ret; }}", "m").entry(
        "k"
    ).parameter_layout() == [(0, 1), (8, 8), (16, 20), (36, 4)]


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("{\n\nret\n}", "m:6: .*missing"),
        ("{\nret;", "m:4: .*never closed"),
        ("{" * 99 + "}" * 99, "nest more than 64"),
    ],
)
def test_errors_name_the_line(body, problem):
    def parse_all():
        parsed = ParsedModule(f"{HEAD}.entry k() {body}", "m")
        parsed.body(parsed.entry("k"))

    with pytest.raises(InputError, match=problem):
        parse_all()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            ".version 8.4\n.entry k() {\n\xa0ret; }",
            r"k.ptx:3: the character '\\xa0' is not allowed",
        ),
        (".version 8.4\n.entry k() { \0 ret; }", "k.ptx has NUL bytes"),
        ("\n", "k.ptx is empty"),
    ],
)
def test_a_refusal_names_what_cannot_be_seen(text, cause):
    def read():
        (build,) = parse_binary(text.encode(), "k.ptx").builds
        parsed = ParsedModule(build.module.ptx, "k.ptx")
        parsed.body(parsed.entry("k"))

    with pytest.raises(InputError, match=cause):
        read()
