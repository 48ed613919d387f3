from pathlib import Path

import pytest

from tests.helpers import ROOT, d4r
from tests.samples import HEAD

pytestmark = pytest.mark.zluda

# One arm flushes denormals and the other must not. The tail only gives the reducer work.
TWO_MODES = """.visible .entry two_modes(.param .u64 values)
{
  .reg .b32 lane; .reg .f32 value, spare; .reg .b64 at; .reg .pred is_low;
  mov.u32 lane, %tid.x; ld.param.u64 at, [values]; mad.wide.u32 at, lane, 8, at;
  ld.global.f32 value, [at];
  mul.rn.f32 value, value, 0f00400000;
  setp.lt.u32 is_low, lane, 3;
  @is_low bra keeps;
  mul.rn.ftz.f32 value, value, 0f3F400000;
  bra joined;
keeps:
  mul.rn.f32 value, value, 0f3F000000;
joined:
  st.global.f32 [at], value;
  not.b32 lane, lane; mov.b32 spare, lane; st.global.f32 [at+4], spare;
  ret;
}
"""
RECIPE = """version = 1
source = "modes.ptx"
buffers.values = { type = "f32", shape = 16, fill.uniform = [1, 1.9] }
launch = [{ kernel = "two_modes", grid = 1, block = 8, args = ["values"] }]
"""


def test_the_planted_fault_is_named_and_its_unsigned_twin_is_right(wrong_zluda):
    launches = f"--capture={ROOT / 'captures' / 'conformance'}", "--kernel=sad.?32"
    done = d4r("diagnose", *launches, f"--zluda={wrong_zluda}", "--emulate=gfx1100")
    done.expect(1, "1 fault found", "sad.s32 d, a, b, c;", "1 right, 0 legal, 0 undefined, 1 wrong")


def test_a_mode_that_leaks_between_the_arms_of_a_branch_is_reduced(real_zluda):
    Path("modes.ptx").write_text(HEAD + TWO_MODES)
    Path("modes.toml").write_text(RECIPE)
    words = "--recipe=modes.toml", f"--zluda={real_zluda}", "--emulate=gfx1100", "--json"
    (fault,) = d4r("diagnose", *words).expect(1).report["faults"]
    assert fault["instructions"] < 15
    assert "not.b32" not in Path(fault["folder"], "fault.ptx").read_text()
