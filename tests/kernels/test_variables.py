"""A module's variables: the types that they take, and what a gate makes of unlisted ones."""

from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import D4rError
from pytest_d4r.kernels import Tolerance
from pytest_d4r.kernels.calls import CallFailed

WRITERS = """
__device__ int total, passed_on, hidden[2], seeded = 7, *pointer = hidden, *found, *moved = hidden;
__device__ float sums[2];
__device__ const int table[2] = {SIDE, 5};
namespace { __device__ int unnamed; }
__device__ __noinline__ void put(int* at) { *at = SIDE; }

__global__ void by_name(int* y) { *y = 5; total = SIDE; }
__global__ void by_atomic(int* y) { *y = 5; atomicAdd(&total, SIDE); }
__global__ void in_a_callee(int* y) { *y = 5; put(&passed_on); }
__global__ void by_a_stored_pointer(int* y) { *y = 5; pointer[1] = SIDE; }
__global__ void on_one_side(int* y) { *y = 5; if (SIDE == 2) total = 9; }
__global__ void in_a_static(int* y) { static int calls; *y = 5; calls += SIDE; }
__global__ void in_no_namespace(int* y) { *y = 5; unnamed += SIDE; }
__global__ void with_an_address(int* y) { *y = 5; found = y + SIDE; }
__global__ void floats(int* y) { sums[*y] = 8388608 + SIDE; }
__global__ void alike(int* y) {
    unnamed += 1; found = y; *y = seeded++ + table[*y + 1]; printf("!");
}
__global__ void from_an_address(int* y) { *y = 5; moved += 1; }
"""
TYPED = """
typedef float real;
struct Pair { int a, b; };
__constant__ real weights[2];
__device__ float gain, single[1];
__device__ Pair pair;
__device__ char raw[8];
namespace ns { __device__ int counts[1][2]; }
__device__ int* pointers[1];
__device__ float2 both;
__managed__ float managed[2];
__global__ void k(float* y) { *y = weights[1] + single[0]; }
"""


def call(kernel):
    y = np.zeros(2, "i4")
    kernel[1, 1](y)
    return y


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    """The baseline has SIDE 2, and the candidate 1."""
    folder = tmp_path_factory.mktemp("writers")
    for name, side in (("old", 2), ("new", 1)):
        (folder / f"{name}.cu").write_text(f"#define SIDE {side}\n{WRITERS}")
    return folder


@pytest.fixture
def gated(factory, writers):
    make = factory(against=str(writers / "old.cu"))
    return lambda name, **options: make(writers / "new.cu", name, **options)


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("by_name", "total"),
        ("by_atomic", "total"),
        ("in_a_callee", "passed_on"),
        ("by_a_stored_pointer", "hidden"),
        ("on_one_side", "total"),
        ("in_a_static", r"in_a_static\(int\*\)::calls"),
        ("in_no_namespace", "unnamed"),
        ("with_an_address", "found"),
    ],
)
def test_an_unlisted_variable_that_differs_fails_the_call(gated, name, variable):
    with pytest.raises(CallFailed, match=rf"(?s)^further.*the variable {variable}"):
        call(gated(name))


def test_variables_that_agree_pass_and_tables_may_differ(gated, journal):
    assert call(gated("alike"))[0] == 7 + 5
    assert journal.result().was_compared
    launch = journal.worst.evidence.candidate.replay.launch
    assert [each.name for each in launch.variables] == ["found", "seeded", "unnamed"]


def test_a_fault_of_zluda_that_reaches_only_a_variable_is_found(factory, zluda, monkeypatch):
    monkeypatch.setenv("DOUBLE_FAULT", "atom.global.add=>atom.global.min")
    kernel = factory(device="zluda", zluda=str(zluda), against="cpu")(counter(".u32 n = 7"), "k")
    with pytest.raises(CallFailed, match=r"(?s)the variable n.*expected 8 .* got 1 "):
        call(kernel)


def test_a_listed_variable_is_compared_from_the_value_that_it_is_given(gated):
    with pytest.raises(CallFailed, match=r"expected 12 .* got 11 "):
        call(gated("in_no_namespace", symbols={"unnamed": 10}))


def test_an_address_left_in_a_variable_is_the_same_on_any_device(factory, zluda, writers):
    make = factory(device="zluda", zluda=str(zluda), against="cpu")
    for symbols in ({"found": None}, {}):
        assert call(make(writers / "new.cu", "with_an_address", symbols=symbols))[0] == 5


def test_scratch_is_not_compared(gated):
    assert call(gated("by_name", scratch=["total"]))[0] == 5


def test_a_tolerance_covers_an_unlisted_array_of_floats(gated):
    call(gated("floats", tolerance=Tolerance(ulp=1)))
    with pytest.raises(CallFailed, match="max ULP 1"):
        call(gated("floats"))


def test_a_variable_that_starts_with_an_address_proves_nothing(gated):
    with pytest.raises(CallFailed, match=r"^unproven: .*moved .*starts with addresses"):
        call(gated("from_an_address"))


def counter(declaration, name="n"):
    return f"""
    .version 8.0
    .target sm_89
    .address_size 64
    .global {declaration};
    .visible .entry k(.param .u64 p) {{
        .reg .b32 v;
        .reg .b64 at;
        ld.param.u64 at, [p];
        atom.global.add.u32 v, [{name}], 1;
        st.global.b32 [at], v;
        ret;
    }}"""


@pytest.mark.parametrize(
    ("old", "reason"),
    [
        (counter(".u32 m", "m"), "m cannot be compared, as only one side has it"),
        (counter(".u32 n[2]"), "its size differs"),
        (counter(".u32 n = 1"), "its initial value differs"),
    ],
    ids=["name", "size", "value"],
)
def test_sides_that_declare_a_variable_otherwise_prove_nothing(factory, old, reason):
    Path("old.ptx").write_text(old)
    kernel = factory(against=str(Path("old.ptx").absolute()))(counter(".u32 n"), "k")
    with pytest.raises(CallFailed, match=f"^unproven: .*{reason}.*`scratch`"):
        call(kernel)


def test_watching_a_variable_does_not_hide_that_a_device_starts_it_wrongly(factory, monkeypatch):
    """The double is a device that drops the candidate's initial values."""
    right = CpuDevice.run

    def forgetful(device, launch, **options):
        outputs = right(device, launch, **options)
        if "// old" not in launch.module.ptx and not launch.variables:
            outputs.allocations[0][:] = 0
        return outputs

    monkeypatch.setattr(CpuDevice, "run", forgetful)
    Path("old.ptx").write_text(counter(".u32 n = 7") + "// old")
    kernel = factory(against=str(Path("old.ptx").absolute()))(counter(".u32 n = 7"), "k")
    with pytest.raises(CallFailed, match=r"expected 7 .* got 0 "):
        call(kernel)


@pytest.mark.parametrize(
    ("name", "wrong", "right"),
    [
        ("weights", np.zeros(2, "i4"), np.zeros(2, "f4")),
        ("weights", np.zeros(1, "f8"), np.zeros(1, "c8")),
        ("managed", np.zeros(2, "i4"), np.zeros(2, "f4")),
        ("gain", np.zeros(1, "i4"), np.zeros(1, "f4")),
        ("ns::counts", np.zeros(2, "f4"), np.zeros(2, "u4")),
        ("pointers", np.zeros(1, "f8"), np.zeros(1, "u8")),
        ("pair", np.zeros(1, "i8"), np.zeros(2, "i4")),
        ("both", np.float64(0), np.complex64(0)),
    ],
)
def test_a_variable_refuses_values_of_another_type(factory, name, wrong, right):
    make = factory()
    y = np.zeros(1, "f4")
    make(TYPED, "k", symbols={name: right})[1, 1](y)
    with pytest.raises(D4rError, match=f"the variable {name} is .*{wrong.dtype}, where"):
        make(TYPED, "k", symbols={name: wrong})[1, 1](y)


def test_a_number_takes_the_variables_type_and_bytes_take_any_array(factory):
    y = np.zeros(1, "f4")
    factory()(TYPED, "k", symbols={"single": np.int32(3), "raw": np.zeros(1)})[1, 1](y)
    assert y[0] == 3


def test_a_variable_that_the_source_lacks_costs_no_other_its_type(factory):
    Path("edit.cu").write_text(f"__device__ int extra[2];{TYPED}")
    make = factory(ptx=Path("edit.cu").absolute())
    symbols = {"extra": np.zeros(2, "i4"), "weights": np.zeros(2, "i4")}
    with pytest.raises(D4rError, match="the variable weights is an array of int32"):
        make(TYPED, "k", symbols=symbols)[1, 1](None)


def test_ptx_that_types_an_array_is_believed(factory):
    kernel = factory()(counter(".u32 n[2]"), "k", symbols={"n": np.zeros(2, "f4")})
    with pytest.raises(D4rError, match="float32, where the kernel takes u32 "):
        call(kernel)
