"""The compiled loops give the bits of their NumPy versions, which recordings hold to the GPU."""

import os
import platform
import shutil
import subprocess
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.devices.cpu import compiled
from pytest_d4r.devices.cpu.batch import Lanes
from pytest_d4r.devices.cpu.compiled import building
from pytest_d4r.devices.cpu.compiled.calls import OPERATIONS, Loops
from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.devices.cpu.instructions.floats import narrow_operation
from pytest_d4r.devices.cpu.numerics import sfu
from pytest_d4r.devices.cpu.numerics.formats import F16, F32, FLOAT_FORMATS
from pytest_d4r.devices.cpu.program import rule_for
from pytest_d4r.errors import DeviceError
from pytest_d4r.run.cases import Inputs
from pytest_d4r.run.options import Options
from pytest_d4r.sources.capture.folder import Capture
from tests.devices.kernels import launch_of, run_words
from tests.helpers import ROOT, tool

LANES = 19 * 32  # one whole group of warps, and a part of another
TOTALS = list(product(("f16", "f32"), repeat=2))
WMMA_SHAPES = ("m16n16k16", "m32n8k16", "m8n32k16")
# The instruction with its shape, and the types of d, a, b and c.
FORMS = [
    *((f"mma.{shape}", d, "f16", "f16", c) for shape in ("m16n8k8", "m16n8k16") for d, c in TOTALS),
    *((f"mma.{shape}", "f32", "bf16", "bf16", "f32") for shape in ("m16n8k8", "m16n8k16")),
    *((f"mma.{shape}", "f32", "tf32", "tf32", "f32") for shape in ("m16n8k4", "m16n8k8")),
    *(
        (f"mma.{shape}", d, a, b, c)
        for shape in ("m8n8k16", "m16n8k16", "m16n8k32")
        for (a, b), (d, c) in zip(product(("e4m3", "e5m2"), repeat=2), TOTALS[::-1], strict=True)
    ),
    *((f"wmma.mma.{shape}", d, "f16", "f16", c) for shape in WMMA_SHAPES for d, c in TOTALS),
    *((f"wmma.mma.{shape}", "f32", "bf16", "bf16", "f32") for shape in WMMA_SHAPES),
    ("wmma.mma.m16n16k8", "f32", "tf32", "tf32", "f32"),
]


@pytest.fixture(scope="module")
def libraries():
    found = compiled.libraries(building.FOLDER)
    if not found:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("the compiled loops are missing or out of date: run `pip install -e .`")
    return found


@pytest.fixture
def assert_as_in_numpy(libraries, monkeypatch):
    def check(work):
        with np.errstate(all="ignore"):
            monkeypatch.setattr(compiled, "loops", lambda: None)
            expected = np.array(work())
            for name, loops in libraries.items():
                monkeypatch.setattr(compiled, "loops", lambda loops=loops: loops)
                assert np.array_equal(np.array(work()), expected), name

    return check


def edges(form):
    """Zeros, denormals, the ends of the normal range, infinities and NaNs, of both signs."""
    top = form.magnitude if form.name == "e4m3" else form.infinity
    step = form.smallest_normal >> form.mantissa
    sizes = [0, step, form.smallest_normal - step, form.smallest_normal, form.one, top - step, top]
    sizes = np.array([*sizes, min(top + step, form.magnitude), form.magnitude], form.bits)
    return np.concatenate([sizes, sizes | form.sign])


def values(random, kind, form, count):
    """Bits. One NaN changes the way that many sums take, so most kinds have none."""
    bits = random.integers(0, 2 * form.sign, count, form.bits)
    special = edges(form)
    finite = special[np.isfinite(form.real(special))]
    signs = bits & form.sign
    near_one = signs | (form.one - 2 * form.smallest_normal + bits % (4 * form.smallest_normal))
    match kind:
        case "any bits":
            return bits
        case "finite":
            return np.where(np.isfinite(form.real(bits)), bits, signs)
        case "near one":
            return near_one
        case "few digits":  # whose sums cancel, and meet ties
            return near_one & ~form.bits.type(form.smallest_normal // 2 - 1)
        case "tiny":
            return signs | (bits % (3 * form.smallest_normal))
        case "underflowing":  # whose products are about the least f32
            return signs | (form.one // 2 - form.one // 16 + bits % (form.one // 16))
        case "largest":
            return np.full(count, finite[form.real(finite).argmax()])
        case "zeros":
            return signs
        case "sparse edges":
            return np.where(random.random(count) < 0.8, signs, random.choice(finite, count))
        case "rare edges":
            return np.where(random.random(count) < 0.98, near_one, random.choice(special, count))


# Of the factors, and of c.
KINDS = [
    *((each, each) for each in ("any bits", "finite", "near one", "few digits", "tiny", "zeros")),
    ("underflowing", "tiny"),
    ("largest", "finite"),
    ("zeros", "finite"),
    ("sparse edges", "sparse edges"),
    ("rare edges", "rare edges"),
]


@cache
def pool(kind, type_name):
    bits = values(np.random.default_rng(0), kind, FLOAT_FORMATS[type_name], 1 << 15)
    return bits.view(np.uint32)


def fragment(random, kind, type_name, operand):
    count = int(operand.partition("*")[2])
    words = pool(kind, type_name)
    start = random.integers(len(words) - count * LANES)
    return list(words[start:][: count * LANES].reshape(count, LANES))


def rule_of(name, *types):
    return rule_for(".".join([name, "sync.aligned.row.col", *types]), (0, 0, 0, 0))


@pytest.mark.parametrize("name", sorted({form[0] for form in FORMS}))
def test_every_float_mma(assert_as_in_numpy, name):
    random = np.random.default_rng(0)
    for form in (each for each in FORMS if each[0] == name):
        rule, operands = rule_of(*form)
        for of_factors, of_c in KINDS:
            a, b, c = (
                fragment(random, kind=kind, type_name=type_name, operand=operand)
                for kind, type_name, operand in zip(
                    (of_factors, of_factors, of_c), form[2:], operands, strict=True
                )
            )
            print(form, of_factors, of_c)  # shown if it fails
            assert_as_in_numpy(partial(run_on_all_lanes, rule, a, b, c))


@pytest.mark.parametrize(
    "name",
    ["mma.m8n8k16", "mma.m16n8k16", "mma.m16n8k32", *(f"wmma.mma.{each}" for each in WMMA_SHAPES)],
)
def test_every_mma_of_bytes(assert_as_in_numpy, name):
    random = np.random.default_rng(0)
    for a_type, b_type, limit in product(("s8", "u8"), ("s8", "u8"), ([], ["satfinite"])):
        rule, operands = rule_of(name, "s32", a_type, b_type, "s32", *limit)
        a, b, c = (fragment(random, "any bits", "f32", each) for each in operands)
        c[0] = (c[0] >> 16) + 0x7FFF8000  # on both sides of an overflow
        assert_as_in_numpy(partial(run_on_all_lanes, rule, a, b, c))


@pytest.mark.parametrize(
    ("types", "larger", "smaller"),
    [("f16 f16 f16 f16", -13, -24), ("f16 f16 f16 f32", -13, -24), ("f32 bf16 bf16 f32", -72, -81)],
)
def test_the_last_bit_that_a_tiny_sum_keeps(assert_as_in_numpy, types, larger, smaller):
    """Each sum has two powers of two. The smaller one decides the rounding, unless it is cut."""
    random = np.random.default_rng(0)
    form = FLOAT_FORMATS[types.split()[1]]

    def powers(least):
        numbers = random.choice([-1, 0, 1], LANES) * 2.0 ** (least + random.integers(0, 4, LANES))
        numbers[np.arange(LANES) % 4 > 0] = 0  # which leaves one term in each register
        return form.round(numbers).astype(np.uint32)

    rule, _ = rule_of("mma.m16n8k16", *types.split())
    a = [powers(least) for least in (larger, larger, smaller, smaller)]
    b = [powers(larger), powers(smaller)]
    c = [random.integers(0, 2, LANES, np.uint32)] * 4  # zero, or the least denormal
    assert_as_in_numpy(partial(run_on_all_lanes, rule, a, b, c))


def run_on_all_lanes(rule, *operands):
    class NoBatch:
        """A test double: `mma` needs nothing of its batch."""

        memory = None

    return rule.function(Lanes(NoBatch(), np.arange(LANES)), *operands)


def test_mma_takes_registers_that_all_lanes_share_or_that_lie_apart(assert_as_in_numpy):
    rule, operands = rule_of("mma.m16n8k16", "f32", "f16", "f16", "f32")
    a = fragment(np.random.default_rng(0), "near one", "f16", operands[0])
    apart = list(np.array(a).T.copy().T)
    shared = [each[:1] for each in a]
    assert_as_in_numpy(lambda: run_on_all_lanes(rule, apart, a[:2], shared))


def test_an_unaligned_register_is_copied_before_c_sees_it():
    seen = []

    class Library:
        """A test double, since only a sanitizer would show what C makes of such an address."""

        def __getattr__(self, name):
            return lambda _, address, *rest: seen.append(address)

    unaligned = np.zeros(65, np.uint8)[1:].view(np.uint32)
    loops = Loops(Library())
    loops.nearest_halves(unaligned)
    loops.nearest_pairs(unaligned, unaligned)
    loops.exp2(unaligned, np.zeros((3, 1)))
    assert [address % 4 for address in seen] == [0, 0, 0]


def test_wmma_refuses_a_type_that_its_shape_does_not_take():
    fragment = "{" + ", ".join(["r1"] * 16) + "}"
    with pytest.raises(DeviceError, match=r"this shape does not take \.f16"):
        run_words(f"wmma.mma.sync.aligned.row.col.m8n8k128.f32.f32 {', '.join([fragment] * 4)};")


@pytest.mark.parametrize(("how", "combine"), [("xor", np.bitwise_xor), ("and", np.bitwise_and)])
def test_mma_of_bits_counts_them(how, combine):
    """As the ISA has it: lanes 4r to 4r + 3 hold row r of a, and column r of b."""
    rule, _ = rule_of("mma.m8n8k128", "s32", "b1", "b1", "s32", how, "popc")
    a, b, *c = np.random.default_rng(0).integers(0, 1 << 32, (4, LANES), np.uint32)
    counts = np.bitwise_count(combine(a.reshape(-1, 8, 1, 4), b.reshape(-1, 1, 8, 4)))
    expected = counts.sum(axis=3, dtype=np.uint32).reshape(LANES, 2).T + c
    assert np.array_equal(run_on_all_lanes(rule, [a], [b], c), expected)


def floats(random, count):
    kinds = ("any bits", "near one", "few digits", "tiny", "underflowing", "sparse edges")
    mixed = np.concatenate([values(random, kind, F32, count) for kind in kinds])
    return random.permutation(mixed)


def test_rounding_to_f16(assert_as_in_numpy):
    halves = F16.real(np.arange(F16.infinity, dtype=np.uint16))
    ties = np.append((halves[:-1] + halves[1:]) / 2, np.float32(65520)).view(np.uint32)
    ties = np.append(ties, ties | F32.sign)
    bits = np.concatenate([ties - 1, ties, ties + 1, floats(np.random.default_rng(0), 999)])
    bits = np.append(bits, edges(F32))
    assert_as_in_numpy(lambda: F16.round(F32.real(bits)))
    pair, _ = rule_for("cvt.rn.f16x2.f32", (0, 0, 0))
    assert_as_in_numpy(lambda: [pair.function(bits, bits[::-1]), pair.function(bits[:1], bits)])


@pytest.mark.parametrize("ftz", [False, True])
@pytest.mark.parametrize("name", OPERATIONS)
def test_f32_arithmetic(assert_as_in_numpy, name, ftz):
    random = np.random.default_rng(0)
    a, b, c = (floats(random, 999) for _ in range(3))
    usual = [values(random, "near one", F32, len(a)) for _ in range(3)]
    denormals = values(random, "tiny", F32, len(a))
    every_edge = [each.reshape(-1) for each in np.meshgrid(*[edges(F32)] * 3)]
    # Products of odd numbers that have 25 bits are ties, which a tiny addend breaks.
    odd = F32.round(random.integers(2048, 2896, (2, len(a))) * 2.0 + 1)
    # One result that is tiny sends all lanes to NumPy, so pairs of edges also come one by one.
    one_by_one = [[each[n : n + 1] for each in every_edge] for n in range(0, 18**3, 17)]
    cases = [(a, b, c), (a, b[:1], c[::-1]), usual, every_edge, (*odd, c), *one_by_one]
    cases.append((denormals, F32.round(np.array([2.0**100])), usual[0]))
    # This product rounds up to the least normal value, but `ftz` flushes it.
    cases.append([np.array([bits], np.uint32) for bits in (0x00FFFFFF, 0x3F000000, 0)])
    operation = narrow_operation(name, F32, "rn", ftz=ftz)
    count = 3 if name == "fma" else 2
    assert_as_in_numpy(lambda: np.concatenate([operation(*each[:count]) for each in cases]))


@pytest.mark.parametrize(
    "unit", [sfu.reciprocal, sfu.root, sfu.reciprocal_root, sfu.log2, sfu.sin, sfu.tanh]
)
def test_interpolation(assert_as_in_numpy, unit):
    bits = np.append(floats(np.random.default_rng(0), 999), edges(F32))
    assert_as_in_numpy(lambda: unit(bits))


def test_exp2(assert_as_in_numpy):
    random = np.random.default_rng(0)
    every_square = np.arange(1 << sfu.X_BITS) / 2**23
    usual = np.concatenate([every_square, random.uniform(-125, 125, 9999), np.arange(-125, 125)])
    ends = np.concatenate([np.arange(-130, 130, 0.25), random.uniform(-128, -125, 999)])
    for numbers in (usual, ends, F32.real(floats(random, 999)), F32.real(edges(F32))):
        assert_as_in_numpy(lambda each=numbers: sfu.exp2(each.astype(np.float32).view(np.uint32)))


SHARED = ".shared .align 32 .b8 tile[1024];"
FILL = """mov.u32 r1, %tid.x; mov.u32 r2, tile; mad.lo.u32 r2, r1, 16, r2;
    mul.lo.u32 r3, r0, 0x9E3779B1; not.b32 r4, r3;
    st.shared.v4.u32 [r2], {r3, r4, r0, r3}; bar.sync 0; xor.b32 r2, r2, 0x150;"""


@pytest.mark.parametrize(
    "load",
    [
        "ld.shared.s8 r5, [r2+3];",
        "ld.shared.u16 r5, [r2+6];",
        "add.u32 r2, r2, 8; ld.shared.u32 r5, [r2+-4];",
        "ld.shared.u32 r5, [tile+1020];",
        "setp.gt.u32 p0, r3, 0x70000000; @p0 ld.shared.v2.u32 {r5, r6}, [r2+8];",
        "cvt.u64.u32 w0, r2; ld.shared.v4.u32 {r5, r6, r7, r8}, [w0];",
        "and.b32 r2, r2, -32; ld.shared.v4.u64 {w0, w1, w2, w3}, [r2]; mov.b64 {r5, r6}, w3;",
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {r5, r6, r7, r8}, [r2];",
        "ldmatrix.sync.aligned.m8n8.x2.shared.b16 {r5, r6}, [r2];",
        # The lanes that give no row may have any address.
        "and.b32 r7, r1, 24; mad.lo.u32 r2, r7, 4097, r2; "
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r5}, [r2];",
    ],
)
def test_loads_from_shared_memory(assert_as_in_numpy, load):
    mix = "mad.lo.u32 r8, r8, 3, r5; mad.lo.u32 r8, r8, 5, r6; mad.lo.u32 r8, r8, 7, r7;"
    assert_as_in_numpy(lambda: run_words(FILL + load + mix, block=64, blocks=9, preamble=SHARED))


@pytest.mark.parametrize(
    ("offset", "problem"),
    [(128, "out of bounds"), (-16, "out of bounds"), (-2, "out of bounds"), (2, "misaligned")],
)
@pytest.mark.parametrize("load", ["ld.shared.u32", "ldmatrix.sync.aligned.m8n8.x1.shared.b16"])
def test_a_bad_load_from_shared_memory_still_faults(libraries, load, offset, problem):
    body = f"{FILL} not.b32 r2, r1; and.b32 r2, r2, 7; mul.lo.u32 r2, r2, 128;"  # up to 896
    launch = launch_of(f"{body} {load} {{r5}}, [r2+{offset}];", b"", block=64, preamble=SHARED)
    with pytest.raises(DeviceError, match=f"a load of .* is {problem}"):
        CpuDevice().run(launch)


def test_the_denoiser_calls_every_loop(libraries, monkeypatch):
    """Or a test above might compare NumPy with itself."""
    called = set()

    class Spy:
        def __getattr__(self, name):
            called.add(name)
            return getattr(libraries["plain"], name)

    monkeypatch.setattr(compiled, "loops", Spy)
    capture = Capture(ROOT / "captures" / "denoiser")
    for entry in capture.entries[3:6]:
        CpuDevice(cores=1).run(Inputs(Options()).load(capture, entry))
    assert called == {name for name in vars(Loops) if name[0] != "_"} - {"has_avx2", "mark"}


def test_numpy_alone_gives_nvidias_bits(monkeypatch):
    """tests/test_shipped.py replays these with the compiled loops."""
    monkeypatch.setattr(compiled, "loops", lambda: None)
    device = CpuDevice(cores=1)
    wanted = ("mma", "movmatrix", "ex2_approx_f32", "fma_rn_f32", "cvt_rn_f16_f32", "denoise")
    compared = 0
    for name in ("conformance", "denoiser"):
        capture = Capture(ROOT / "captures" / name)
        for entry in capture.entries:
            if entry.frame == 1 and any(word in entry.kernel for word in wanted):
                launch = Inputs(Options()).load(capture, entry)
                outputs = device.run(launch)
                for each in launch.allocations:
                    if each.expected:
                        got = outputs.allocations[each.index]
                        assert np.array_equal(got, each.expected.array), entry.kernel
                        compared += 1
    assert compared > 50


def test_the_widest_library_that_the_cpu_can_run_is_used(libraries):
    has_avx2 = platform.machine() == "x86_64" and "avx2" in Path("/proc/cpuinfo").read_text()
    assert list(libraries) == (["plain", "avx2"] if has_avx2 else ["plain"])
    assert compiled.loops()._library._name.endswith(f"_{list(libraries)[-1]}.abi3.so")


@pytest.mark.parametrize("name", ["floats.h", "building.py"])
def test_a_library_from_other_sources_is_not_used(libraries, monkeypatch, progress_lines, name):
    edited = Path(shutil.copytree(building.FOLDER, "edited"))
    monkeypatch.setattr(building, "FOLDER", edited)
    with (edited / name).open("a") as source:
        source.write("\n")
    assert compiled.libraries(edited) == {}
    (line,) = progress_lines
    assert "built from other sources. Install pytest-d4r again" in line


def test_a_missing_library_is_no_news_and_a_broken_one_is(tmp_path, progress_lines):
    assert compiled.libraries(tmp_path) == {}
    assert not progress_lines
    Path("_plain.abi3.so").write_text(building.sources_tag())
    assert compiled.libraries(tmp_path) == {}
    assert "is not used, so `mma` is slower" in progress_lines[0]


def test_fast_math_is_undone_or_refused():
    def preprocess(*flags):
        command = [tool("cc"), "-E", *flags, building.FOLDER / "plain.c"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    assert "need IEEE 754" in preprocess("-ffast-math").stderr
    assert preprocess("-Ofast", "-ffast-math", *building.compile_flags("plain")).returncode == 0
