"""C++ names, sources as the sides of a gate, and launches that only a baseline can judge."""

import shlex
from pathlib import Path

import pytest

from pytest_d4r.errors import D4rError
from pytest_d4r.judge.outcome import outcome
from pytest_d4r.run.options import Options
from pytest_d4r.run.run import Run
from tests import samples
from tests.bisect.history import git
from tests.helpers import d4r, edit, run_pytest

SOURCE = """
#include "step.h"
namespace ops {
template <int N> __global__ void add(float* x, float* y) { *x += N; *y += STEP * GAIN; }
}
__global__ void copy(float* x, float* y) { *x = *y; }
"""
RECIPE = """version = 1
source = "k.cu"
includes = ["include"]
defines.GAIN = 2
buffers.x = { type = "f32", shape = 1 }
buffers.y = { type = "f32", shape = 1 }
[[launch]]
kernel = "copy"
grid = 1
block = 1
args = ["y", "x"]
check = false
[[launch]]
kernel = "ops::add<1>"
grid = 1
block = 1
args = ["x", "y"]
"""
COPY_BACK = '[[launch]]\nkernel = "copy"\ngrid = 1\nblock = 1\nargs = ["x", "y"]\n'
NVRTC = "--compiler=nvrtc"


@pytest.fixture(autouse=True)
def project():
    Path("include").mkdir()
    Path("include/step.h").write_text("#define STEP 3\n")
    Path("k.cu").write_text(SOURCE)
    Path("new.cu").write_text(SOURCE.replace("STEP * GAIN", "STEP * GAIN + 1"))
    Path("r.toml").write_text(RECIPE)


def verdicts(**options):
    named = {"ptx": Path(options.pop("ptx")).absolute()} if "ptx" in options else {}
    recipes = (Path("r.toml").absolute(),)
    options = {"device": "cpu", "compiler": "nvrtc", "recipe": recipes} | options | named
    with Run(Options(**options)) as run:
        examined = (run.examine(case, *run.sides()) for case in run.cases)
        found = [outcome(each.evidence) for each in examined]
    return [f"{each.outcome} {each.direction or each.state}" for each in found]


def with_reference(returned, more=""):
    Path("check.py").write_text(f"def f(x, y):\n    return {returned}\n")
    Path("r.toml").write_text(f'{RECIPE}reference = "check.py:f"\n{more}')


def test_a_recipe_names_a_template_and_an_edit_is_built_with_its_options():
    with_reference("{'x': x + 1, 'y': y + 6}")
    assert verdicts(kernel=("ops::add< 1 >",)) == ["passed identical"]
    assert verdicts(ptx="new.cu") == ["failed regressed"]
    assert verdicts(against=str(Path("new.cu").absolute())) == ["passed closer"]
    words = ("new.cu", "--kernel=ops::add<1>", "-DGAIN=2", "-Iinclude", NVRTC)
    d4r("compile", *words, "-o", "new.ptx").expect(0)
    assert verdicts(ptx="new.ptx") == ["failed regressed"]


def test_a_variable_is_named_with_its_namespace():
    edit(Path("k.cu"), "template", "__constant__ float bias;\ntemplate")
    edit(Path("k.cu"), "*x += N", "*x += N + bias")
    variable = '[variables.b]\ntype = "f32"\nshape = 1\nfill = 4\nsymbol = "ops::bias"'
    with_reference("{'x': x + 5, 'y': y + 6}", variable)
    assert verdicts() == ["passed identical"]


def test_each_output_may_have_its_own_tolerance():
    returned = "{'x': x + 1.5, 'y': y + 8}"
    with_reference(returned, "tolerance.abs = 0.5\ntolerances.y.abs = 2")
    assert verdicts() == ["passed allowed"]
    with_reference(returned, "tolerances.y.abs = 2")
    assert verdicts() == ["failed regressed"]
    with_reference(returned, "tolerance.abs = 2\ntolerances.y.abs = 1")
    assert verdicts() == ["failed regressed"]
    with_reference(returned, "tolerances.z.abs = 2")
    with pytest.raises(D4rError, match="tolerances"):
        verdicts()


def test_a_launch_with_no_reference_is_judged_by_the_baseline():
    Path("r.toml").write_text(RECIPE + COPY_BACK)
    assert verdicts() == ["failed unproven"] * 2
    assert verdicts(against="cpu") == ["failed unproven"] * 2
    assert verdicts(against="cpu:nearest") == ["passed same"] * 2
    # The second starts from the baseline's outputs, so the first fails alone.
    assert verdicts(ptx="new.cu", against="cpu") == ["failed further", "passed same"]
    edit(Path("new.cu"), "*x += N;", "__trap();")
    assert verdicts(ptx="new.cu", against="cpu")[0] == "failed new error"
    assert verdicts(against=str(Path("new.cu").absolute()))[0] == "failed unproven"


def test_a_side_must_define_some_kernel():
    Path("other.cu").write_text("__global__ void other() {}")
    with pytest.raises(D4rError, match=r"(?s)the baseline, defines none .*It defines: other"):
        verdicts(against=str(Path("other.cu").absolute()))
    edit(Path("new.cu"), "*x += N;", "typename decltype(N)::nothing z;")
    with pytest.raises(D4rError, match=r"compiling .*new\.cu"):
        verdicts(ptx="new.cu")


def test_a_capture_takes_cxx_names_and_shows_them():
    d4r("record", "r.toml", "kept", "--device=cpu", NVRTC).expect(0)
    Path("new.cu").write_text(SOURCE.replace('#include "step.h"', "enum { STEP, GAIN };"))
    words = ("--d4r-kernel=ops::add<1>", "--d4r-ptx=new.cu", "--d4r-compiler=nvrtc")
    done = run_pytest("--d4r-capture=kept", "--d4r-device=cpu", *words)
    done.expect(1, "1 regressed", "ops::add<1>(float*, float*)", "kept-000002-ops::add<1> ")


def test_an_instruction_is_found_between_two_sources():
    sides = ("--good=k.cu", "--bad=new.cu", "--device=cpu", NVRTC)
    d4r("bisect", "instruction", "--recipe=r.toml", *sides).expect(0, "0f40C00000", "0f40E00000")


def test_a_repository_of_kernels_is_bisected_with_each_commits_headers():
    git(".", "init")
    heads = ["3", "3 // the same", "(", "3 // mended", "4", "4 // again"]
    for number, step in enumerate(heads):
        Path("include/step.h").write_text(f"#define STEP {step}\n")
        git(".", "add", "--all")
        git(".", "commit", "--message", f"Revision {number}")
    words = ("--repo=.", "--good=HEAD~5", "--bad=HEAD", "--recipe=r.toml", "--device=cpu", NVRTC)
    done = d4r("bisect", "commits", *words, "--source=k.cu", "--json").expect(0)
    assert done.report["suspects"][0].endswith("Revision 4")
    assert len(git(".", "worktree", "list").splitlines()) == 1
    run_pytest(*shlex.split(done.report["reproduce"])[1:]).expect(1, "further")
    d4r("bisect", "commits", *words).expect(2, "or else --source")
    d4r("bisect", "commits", *words, "--source=absent.cu").expect(2, "both ends must build")


def test_compile_prints_ptx_or_writes_a_cubin():
    words = ("compile", "k.cu", "-DGAIN", "-Iinclude", NVRTC)
    d4r(*words, "--arch=sm_80").expect(0, ".target sm_80", ".entry _Z4copyPfS_")
    d4r(*words, "-o", "k.cubin").expect(0)
    assert Path("k.cubin").read_bytes().startswith(b"\x7fELF")
    d4r(*words, "--kernel=cpy").expect(2, "Did you mean 'copy'")
    d4r(*words, "-o", "k.cu").expect(2, "ends in .ptx or .cubin")
    d4r("compile", "k.cu", NVRTC).expect(1, "step.h")
    Path("k.ptx").write_text("mine")
    d4r("compile", "k.ptx", "-o", "k.ptx").expect(2)
    assert Path("k.ptx").read_text() == "mine"


def test_a_gate_compares_a_variable_whether_the_recipe_declares_it_or_not():
    for name, value in (("old.ptx", 1), ("new.ptx", 2)):
        Path(name).write_text(
            f"{samples.HEAD}.global .u32 total;\n.visible .entry put(.param .u64 p) {{ .reg .b64 a;"
            f"ld.param.u64 a, [p]; st.global.u32 [a], 7; st.global.u32 [total], {value}; ret; }}"
        )
    recipe = 'version = 1\nsource = "new.ptx"\nbuffers.x = { type = "u32", shape = 1 }\n'
    launch = '[[launch]]\nkernel = "put"\ngrid = 1\nblock = 1\nargs = ["x"]\n'
    old = str(Path("old.ptx").absolute())
    Path("r.toml").write_text(recipe + launch)
    assert verdicts(against=old) == ["failed further"]
    Path("r.toml").write_text(f'{recipe}variables.total.type = "u32"\n{launch}')
    assert verdicts(against=old) == ["failed further"]
