"""Commands refuse an option that no launch needs, before they do any work."""

import shutil
from pathlib import Path

import pytest

from tests import samples
from tests.helpers import d4r

RECORD = ("record", "capture", "out", "--device=cpu")
BISECT = ("bisect", "launches", "--capture=capture", "--device=cpu")
RECIPE = """version = 1
source = "other.ptx"
buffers.x = { type = "u32", shape = 1 }
images.source = { format = "f32", channels = 1, width = 1, height = 1 }
[[launch]]
kernel = "other"
grid = 1
block = 1
args = ["x", { texture = "source" }]
reference = "reference.py:other"
"""
OTHER = """.visible .entry other(.param .u64 p, .param .u64 texture) {
    .reg .b64 at;
    ld.param.u64 at, [p];
    st.global.u32 [at], 1;
    ret;
}
"""


@pytest.fixture(autouse=True)
def files(capture):
    Path("other.ptx").write_text(samples.HEAD + OTHER)
    Path("recipe.toml").write_text(RECIPE)
    Path("reference.py").write_text("def other(x):\n    return {'x': [1]}\n")
    Path("other.toml").write_text('version = 1\n[kernels.other]\ntype = "f32"\n')
    Path("last.toml").write_text('version = 1\n[kernels."*wallaby"]\ntype = "u32"\n')
    Path("texels.bin").write_bytes(bytes(16))


@pytest.mark.parametrize("command", [RECORD, BISECT], ids=["record", "bisect"])
@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--facts=other.toml", "other.toml has no effect: none of its tables matches a launch"),
        ("--modules=other.ptx", "--modules has no effect: it defines no kernel"),
        ("--tex=16=texels.bin:1:1", "--tex=16 has no effect: no launch has such an argument"),
        ("--ignore=8", "--ignore=8 has no effect"),
        ("--zero-stand-ins", "--zero-stand-ins has no effect: no launch lacks an image"),
        ("--ptx=other.ptx", "defines none of the selected kernels"),
        ("--ptx-version=8.0", "--ptx-version has no effect without a recipe"),
    ],
)
def test_an_option_that_no_launch_needs_is_refused(command, option, message):
    d4r(*command, option).expect(2, message)
    assert not Path("out").exists()


def test_one_launch_that_needs_it_is_enough():
    needed = "--facts=last.toml", "--modules=capture/modules", "--tex=8=texels.bin:1:1"
    d4r(*BISECT, *needed, "--kernel=blend").expect(0, "the error starts in")
    d4r(*RECORD, *needed).expect(0, "recorded 4 launches")


def test_a_capture_with_no_outputs_is_checked_too():
    for outputs in samples.write_windows("windows").glob("*/gpu-output"):
        shutil.rmtree(outputs)
    words = "record", "windows", "out", "--device=cpu", "--modules=windows.ptx"
    d4r(*words, "--facts=other.toml").expect(2, "other.toml has no effect")
    d4r(*words).expect(0, "recorded 2 launches")


def test_a_recipe_has_its_own_inputs():
    done = d4r("record", "recipe.toml", "out", "--device=cpu", "--ptx=other.ptx")
    done.expect(2, "--ptx has no effect on the recording of a recipe")
    words = "bisect", "launches", "--recipe=recipe.toml", "--device=cpu"
    d4r(*words, "--tex=8=texels.bin:1:1").expect(2, "--tex=8 has no effect")


def test_a_search_through_compiles_takes_no_input_of_a_replay():
    words = "bisect", "commits", "--repo=.", "--build=true", "--good=a", "--bad=b"
    done = d4r(*words, "--compile-only=gfx1201", "--capture=capture", "--pad=8")
    done.expect(2, "--pad has no effect with --compile-only")


def test_a_texture_build_with_no_capture_takes_no_input_of_a_replay():
    done = d4r("texture", "other.ptx", "--output-directory=out", "--ptx=other.ptx")
    done.expect(2, "--ptx has no effect without --capture")
