"""How far the PTX ISA lets an approximate instruction be from the true value."""

import math

import numpy as np

from pytest_d4r.model import Array, Tolerance

# By name, mode and scalar type. `ulp` beside `rel` covers results too small to have all digits.
_BOUNDS = {
    "rcp.approx.f32": Tolerance(ulp=1),
    "sqrt.approx.f32": Tolerance(rel=2**-23, ulp=1),
    "rsqrt.approx.f32": Tolerance(rel=2**-22.9, ulp=2),
    "ex2.approx.f32": Tolerance(ulp=2),
    "lg2.approx.f32": Tolerance(abs=2**-22, rel=2**-22),
    "sin.approx.f32": Tolerance(abs=2**-20.5),
    "cos.approx.f32": Tolerance(abs=2**-20.5),
    "tanh.approx.f32": Tolerance(rel=2**-11),
    "div.approx.f32": Tolerance(ulp=2),
    "div.full.f32": Tolerance(ulp=2),
    "ex2.approx.f16": Tolerance(rel=2**-9.9, ulp=1),
    "tanh.approx.f16": Tolerance(abs=2**-10.987, ulp=1),
    "ex2.approx.bf16": Tolerance(rel=2**-7),
    "tanh.approx.bf16": Tolerance(abs=2**-8),
    "rsqrt.approx.f64": Tolerance(rel=2**-22.9),
}
_ON_THE_UPPER_WORD = ("rcp.approx.ftz.f64", "rsqrt.approx.ftz.f64")
OF_AN_ANGLE = ("sin", "cos")
# For angles beyond each size. Past 100 pi the ISA promises nothing, so any two sines agree.
_WIDER_BOUNDS = {2 * math.pi: Tolerance(abs=2**-14.7), 100 * math.pi: Tolerance(abs=2)}


def bound_of(opcode: str) -> Tolerance | None:
    """For a sine or a cosine, it holds within one turn of zero."""
    if opcode in _ON_THE_UPPER_WORD:
        return Tolerance(ulp=2**32)
    return _BOUNDS.get(opcode.replace(".ftz", "").removesuffix("x2"))


def wider_bounds(angles: Array) -> list[tuple[Array, Tolerance]]:
    """For a sine or a cosine: each further bound, after a mask of the angles that it is for."""
    sizes = np.abs(angles.astype(np.float64))
    is_finite = np.isfinite(sizes)  # the others must give NaN
    return [(is_finite & (sizes > least), bound) for least, bound in _WIDER_BOUNDS.items()]
