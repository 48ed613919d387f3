"""Rare and old PTX. ptxas accepts each module here, and each kernel stores 7."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import DeviceError, InputError
from pytest_d4r.model import Module
from pytest_d4r.ptx.parser import ParsedModule, entry_names
from pytest_d4r.ptx.ptxas import spelled_out
from pytest_d4r.sources.recipe.variables import initial_bytes, module_variables
from tests.devices.kernels import launch_of
from tests.helpers import run, tool

NEW = ".version 9.0 .target sm_90 .address_size 64"
OLD = ".version 2.3 .target sm_20 .address_size 64"
OLDEST = ".version 1.4 .target sm_13"
SEVEN = "mov.u32 r, 7;"
VARIABLE = ".global .u32 g = 7;"
LOAD = "ld.global.u32 r, [g];"

CASES = {
    "hidden parameter": (NEW, ".entry other(.hidden .param .b8 extra[8]) { ret; }", SEVEN),
    "declared kernel": (NEW, ".extern .entry child(.param .u32 n);", SEVEN),
    "prototype, variable": (OLD, f".func f()\n{VARIABLE} .func f() {{ ret; }}", LOAD),
    "prototype, kernel": (OLD, ".extern .func f() .extern .func h(.reg .b32 a)", SEVEN),
    "prototype in a body": (NEW, "", f".extern .func f(); {SEVEN}"),
    "target in a body": (NEW, "", f".target sm_90\n{SEVEN}"),
    "file, variable": (NEW, f'.file 1\n"a.cu", 12, 34 {VARIABLE}', LOAD),
    "line markers": (NEW, f'#line 3 "a.cu"\n{VARIABLE}', f'# 3 "a.cu" 1\n{LOAD}'),
    "extern after definition": (NEW, f".visible {VARIABLE} .extern .global .u32 g;", LOAD),
    "reference with fields": (NEW, ".global .texref t = {filter_mode = nearest};", SEVEN),
    "decimals that wrap": (NEW, ".global .align 4 .b8 g[] = {7, 256, 0, 0};", LOAD),
    "octal": (NEW, ".global .u32 g[] = {1, 010};", "ld.global.u32 r, [g+4]; sub.u32 r, r, 1;"),
    "rows": (NEW, ".global .u32 g[2][2] = {{1}, {7, 2}};", "ld.global.u32 r, [g+4];"),
    "numbered variables": (
        NEW,
        ".global .u32 g<0x2>;",
        "st.global.u32 [g0], 7; st.global.u32 [g1], 1; ld.global.u32 r, [g0];",
    ),
    "local of the module": (
        OLD,
        ".local .u32 m; .func f() { st.local.u32 [m], 7; ret; }",
        ".local .u32 own; call f; st.local.u32 [own], 1; ld.local.u32 r, [m];",
    ),
    "vector of a special": (NEW, "", ".reg .v4 .u32 v; mov.v4.u32 v, %ntid; add.u32 r, v.x, 6;"),
    "envreg": (NEW, "", "mov.u32 r, %envreg1; and.b32 r, r, 0; add.u32 r, r, 7;"),
    "mad": (OLDEST, "", ".reg .f32 f; mad.f32 f, 2.0, 3.0, 1.0; cvt.rzi.u32.f32 r, f;"),
    "no denormals": (OLDEST, "", "mov.b32 r, 1; add.f32 r, r, r; add.u32 r, r, 7;"),
    "hints": (
        NEW,
        "",
        "griddepcontrol.wait; pmevent 1; fence.proxy.async;"
        f"applypriority.global.L2::evict_normal [o], 128; {SEVEN}",
    ),
    "lacking, not reached": (
        NEW,
        "",
        f".reg .pred p; setp.eq.u64 p, o, 0; @p barrier.cluster.arrive; {SEVEN}",
    ),
}


def module_text(head, declarations, body):
    return f"""{head}\n{declarations}
.entry k(.param .u64 out) {{ .reg .b32 r; .reg .b64 o; ld.param.u64 o, [out];
{body}
st.global.u32 [o], r; ret; }}\n"""


def stored_by(text, device=None):
    launch = replace(launch_of("", bytes(128), block=1), module=Module(text, "k.ptx"))
    return (device or CpuDevice()).run(launch).allocations[0].view(np.uint32)[0]


def assemble(text):
    Path("k.ptx").write_text(text)
    run(Path(tool("nvcc")).with_name("ptxas"), "-arch=sm_90", "k.ptx", "-o", "k.cubin").expect(0)


@pytest.mark.parametrize("name", CASES)
def test_what_ptxas_accepts_is_read_rightly(name):
    text = module_text(*CASES[name])
    assemble(text)
    assert stored_by(text) == 7


def test_a_kernel_that_is_only_declared_is_not_listed():
    text = module_text(*CASES["declared kernel"])
    assert entry_names(text) == ParsedModule(text, "k.ptx").entries == ["k"]


def test_a_kernel_with_no_body_does_not_swallow_the_next():
    with pytest.raises(InputError, match=r"k\.ptx:3: expected the body of cut"):
        ParsedModule(module_text(NEW, ".entry cut()", SEVEN), "k.ptx")


def test_a_register_that_functions_share_is_refused():
    text = module_text(OLD, ".reg .u32 m; .func f() { mov.u32 m, 7; }", "call f; mov.u32 r, m;")
    with pytest.raises(DeviceError, match="the register m is shared between functions"):
        stored_by(text)


def test_constant_expressions_have_the_values_and_signedness_that_ptxas_gives():
    atoms = ["(-7)", "(-7U)", "(3)", "(3U)", "(0x8000000000000001)"]
    signs = ["||", "&&", "|", "^", "&", "==", "<", ">=", "<<", ">>", "+", "-", "*", "/", "%"]
    signs += ["? 1U :", "* 0 ? 1U :"]
    values = list(map(" ".join, itertools.product(atoms, signs, atoms)))
    values += map("".join, itertools.product(["-", "~", "!", "(.s64)", "(.u64)"], atoms))
    values += [f"({each}) * 0 - 1 < 0" for each in values]
    text = f"{NEW}\n.visible .const .u64 table[] = {{{', '.join(values)}}};\n"
    assemble(text)
    with Path("k.cubin").open("rb") as cubin:
        theirs = np.frombuffer(ELFFile(cubin).get_section_by_name(".nv.constant3").data(), "u8")
    ours = ParsedModule(text, "k.ptx").scope.variables["table"].initializer
    assert [number.value % 2**64 for number in ours] == theirs.tolist()


def assert_laid_out_as_by_ptxas(declarations):
    """Each has `#` for its name."""
    lines = [
        f".visible .const {each.replace('#', f'v{n}')};" for n, each in enumerate(declarations)
    ]
    module = Module(module_text(NEW, "\n".join(lines), SEVEN), "k.ptx")
    assemble(module.ptx)
    with Path("k.cubin").open("rb") as file:
        cubin = ELFFile(file)
        bank = cubin.get_section_by_name(".nv.constant3").data()
        symbols = {each.name: each for each in cubin.get_section_by_name(".symtab").iter_symbols()}
    for line, (name, variable) in zip(lines, module_variables(module).items(), strict=True):
        theirs = bank[symbols[name]["st_value"] :][: symbols[name]["st_size"]]
        assert initial_bytes(module, variable).tobytes() == theirs, line


def test_short_rows_of_initial_values_lie_where_ptxas_puts_them():
    assert_laid_out_as_by_ptxas(
        [
            ".u32 #[2][3] = {{1, 2}, {4}}",
            ".u8 #[][3] = {{1}, {4}, {5}}",
            ".u8 #[3][3] = {{1}, {}, {5}}",
            ".u8 #[][3] = {{1}, {}, {}}",
            ".u16 #[2][2][3] = {{{1}, {2, 3}}, {{4}}}",
            ".u8 #[][2][3] = {{{1}}, {{4}, {5}}}",
            ".f32 #[2][2] = {{1.0}, {2.0}}",
            ".u8 #[2] = {}",
            ".v4 .u8 # = {1, 2, 3, 4}",
            ".v2 .u8 #[] = {{1, 2}, {3, 4}}",
            ".v2 .u8 #[3] = {{1, 2}, {3, 4}}",
            ".v2 .u8 #[][2] = {{{1, 2}}, {{3, 4}}}",
        ]
    )


def test_a_float_of_another_width_is_the_initial_value_that_ptxas_makes_of_it():
    types = ["f32", "f64", "b8", "b16", "b32", "b64"]
    values = ["0f3DCCCCCD", "0f7FA00001", "0d3FB999999999999A", "0d7FF4000020000001", "0.1", "1e39"]
    values += ["-0d3FB999999999999A", "+(0f3DCCCCCD)", "-(0f3DCCCCCD)", "(0f3DCCCCCD) + 1.0"]
    assert_laid_out_as_by_ptxas([f".{each} # = {value}" for each in types for value in values])


TAKES = ".func (.reg .b32 d) take(.reg .{} a) {{ mov.b32 d, a; ret; }}"


# From the machine code that ptxas makes of each.
@pytest.mark.parametrize(
    ("declarations", "body", "word"),
    [
        ("", "mov.f64 w, 0f3DCCCCCD; mov.b64 {r, _}, w;", 0x3DCCCCCD),
        ("", "add.f64 w, 0.0, 0fBDCCCCCD; mov.b64 {_, r}, w;", 0),
        ("", "cvt.rn.f32.f64 r, 0f3DCCCCCD;", 0),
        ("", "mov.f32 r, 0d3FB999999999999A;", 0x3DCCCCCD),
        ("", "mov.f32 r, -(0f3DCCCCCD);", 0x80000000),
        ("", "mov.b64 w, {0.1, r}; mov.b64 {r, _}, w;", 0x9999999A),
        ("", "mov.b64 w, {0f3DCCCCCD, r}; mov.b64 {r, _}, w;", 0x3DCCCCCD),
        ("", ".reg .v2 .f32 v; mov.v2.f32 v, {0.1, 0.3}; mov.b32 r, v.x;", 0x3DCCCCCD),
        (TAKES.format("b32"), "call (r), take, (0.1);", 0x9999999A),
        (TAKES.format("f32"), "call (r), take, (0.1);", 0x3DCCCCCD),
    ],
)
def test_a_float_of_another_width_is_the_operand_that_ptxas_makes_of_it(
    declarations, body, word, cpu_or_gpu
):
    text = module_text(NEW, declarations, f".reg .b64 w; {body}")
    assert stored_by(text, cpu_or_gpu) == word


@pytest.mark.parametrize("value", ["0f3F800000 * 2.0", "2.0 * 0f3F800000"])
def test_a_bare_single_in_an_expression_is_refused_as_by_ptxas(value):
    with pytest.raises(InputError, match="a `0f` literal cannot be an operand of"):
        ParsedModule(f"{NEW} .global .f32 g = {value};", "k.ptx")


# From the machine code that ptxas 13.0 makes of each.
@pytest.mark.parametrize(
    ("opcode", "meaning"),
    [
        ("div.f32", "div.approx.ftz.f32"),
        ("div.f64", "div.rn.f64"),
        ("rsqrt.f64", "rsqrt.approx.f64"),
        ("cvt.rpi.s32.f32", "cvt.ftz.rpi.s32.f32"),
        ("cvt.rpi.s64.f32", "cvt.rpi.s64.f32"),
        ("cvt.rn.f32.f64", "cvt.rn.f32.f64"),
    ],
)
def test_the_first_versions_leave_modifiers_unsaid(opcode, meaning):
    assert spelled_out(opcode, "1.2", "sm_13") == meaning
