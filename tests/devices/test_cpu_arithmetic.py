"""Arithmetic against exact fractions and Python's integers."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_d4r.devices.cpu.numerics import elementary
from pytest_d4r.devices.cpu.numerics.formats import F16
from pytest_d4r.devices.cpu.program import rule_for
from pytest_d4r.devices.cpu.rules import DTYPES

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
EXACT = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
}


def execute(opcode, *operands):
    rule, kinds = rule_for(opcode, (0,) * (1 + len(operands)))
    with np.errstate(all="ignore"):
        return rule.function(
            *(each.view(DTYPES[kind]) for each, kind in zip(operands, kinds, strict=True))
        )


def rounded(exact, dtype, mode):
    info = np.finfo(dtype)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    value = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](
        exact / step
    ) * step
    if abs(value) <= Fraction(float(info.max)):
        return float(value)
    outward = mode in ("rn", "rp" if exact > 0 else "rm")
    return (math.inf if outward else float(info.max)) * (1 if exact > 0 else -1)


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("bits", [32, 64])
@seeded
@given(data=st.data())
def test_floats_round_once_in_every_mode(name, bits, data):
    dtype, count = np.dtype(f"f{bits // 8}"), 3 if name == "fma" else 2
    near_ties = st.builds(
        lambda n, e: math.ldexp(n, e),
        st.sampled_from([1, -1, 3, 4097, -8388609, 16777215]),
        st.integers(-60, 30),
    )
    values = st.floats(width=bits, allow_nan=False, allow_infinity=False).filter(bool) | near_ties
    rows = data.draw(st.lists(st.tuples(*[values] * count), min_size=1, max_size=8))
    for mode in ("rn", "rz", "rm", "rp"):
        actual = execute(f"{name}.{mode}.f{bits}", *np.array(rows, dtype).T.copy()).view(dtype)
        assert actual.tolist() == [
            rounded(EXACT[name](*map(Fraction, row)), dtype, mode) for row in rows
        ]


def test_fma_is_not_a_double_rounded_twice():
    a, b, c = (np.array([value], np.float32) for value in (4097, 4097, 2.0**-40))
    assert execute("fma.rn.f32", a, b, c).view(np.float32) == 4097**2 + 1
    assert np.float32(4097.0 * 4097 + 2.0**-40) == 4097**2 - 1


@pytest.mark.parametrize("kind", ["i2", "u4", "i4", "u8", "i8"])
@seeded
@given(data=st.data())
def test_integers_agree_with_python(kind, data):
    info = np.iinfo(kind)
    a, b = (data.draw(st.integers(int(info.min), int(info.max))) for _ in range(2))
    quotient = math.trunc(Fraction(a, b)) if b else -1
    for name, expected in {
        "mul.hi": a * b >> info.bits,
        "div": quotient,
        "rem": a - quotient * b if b else -1,
    }.items():
        result = execute(
            f"{name}.{kind[0].replace('i', 's')}{info.bits}",
            np.array([a], kind),
            np.array([b], kind),
        )
        assert (int(result[0]) - expected) % 2**info.bits == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_to_f16_agrees_with_numpy_around_every_tie(dtype):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(dtype)
    ties = (halves + np.append(halves[1:], dtype(65536))) / 2
    values = np.concatenate(
        [halves, ties, np.nextafter(ties, dtype(0)), np.nextafter(ties, dtype(np.inf)), -ties]
    )
    with np.errstate(over="ignore"):
        assert (F16.round(values) == values.astype(np.float16).view(np.uint16)).all()


@pytest.mark.parametrize("name", ["exp2", "log2", "sin", "cos", "tanh"])
def test_the_series_agree_with_libm(name):
    x = np.linspace(0.001 if name == "log2" else -20, 20, 4001)
    assert getattr(elementary, name)(x) == pytest.approx(
        getattr(np, name)(x), rel=2**-30, abs=2**-36
    )
