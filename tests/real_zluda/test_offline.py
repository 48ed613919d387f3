"""The real zoc, and our test double of it beside it."""

from pathlib import Path

import pytest

from pytest_d4r.model import Module
from pytest_d4r.zluda.compilers import find_compiler, open_compiler
from pytest_d4r.zluda.switches import Switches
from tests.helpers import ROOT, run_pytest
from tests.offline.corpus import HEAD, MODULES, build_compiler, kernel, module

pytestmark = pytest.mark.zluda


def compiled(build, text):
    path = find_compiler(str(build), "")
    compiler = open_compiler(path, "gfx1201", Switches(), timeout=60, cache_dir=None)
    return compiler.compile(Module(text, "a module"))


@pytest.mark.parametrize("name", MODULES)
def test_the_double_says_and_keeps_what_the_real_one_does(real_zluda, name):
    double = build_compiler("double", UNKNOWN="prmt.b32.f4e")
    real, doubled = (compiled(build, module(name)) for build in (real_zluda, double))
    assert (doubled.problem, doubled.log) == (real.problem, real.log)
    assert list(doubled.kernels) == list(real.kernels)
    for code in real.kernels.values():
        assert code.assembly.count("s_endpgm") == 1
        assert min(code.figures["instructions"], code.figures["vgprs"], code.figures["sgprs"]) > 0


def test_the_double_words_a_translators_refusal_as_the_real_one_does(real_zluda):
    text = HEAD + kernel("lost", "add.u32 a, a, undeclared;")
    real = compiled(real_zluda, text)
    doubled = compiled(build_compiler("double", TODO="add"), text)
    assert (doubled.problem, doubled.kernels) == (real.problem, real.kernels)
    assert (
        doubled.log.partition("::")[0] == real.log.partition("::")[0] == "Error: PTX TranslateError"
    )


def test_a_changed_translation_lists_just_the_kernels_that_use_it(real_zluda, wrong_zluda):
    words = f"--d4r-capture={ROOT / 'captures' / 'conformance'}", "--d4r-kernel=form_sad"
    sides = f"--d4r-zluda={wrong_zluda}", f"--d4r-against={real_zluda}"
    done = run_pytest("--d4r-compile-only=gfx1100", *words, *sides, "--d4r-markdown=out.md")
    changed = [code["kernel"] for each in done.expect(0).report["results"] for code in each["code"]]
    assert sorted(changed) == ["form_sad_s16", "form_sad_s32", "form_sad_s64"]
    assert "3 of the 6 kernels" in Path("out.md").read_text()
