"""Launches of code that others wrote: CUB's primitives and libdevice's functions."""

import re
from pathlib import Path

_FUNCTIONS = """
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh exp exp2 exp10 expm1 log log2 log10
    log1p pow cbrt hypot erf erfc erfinv lgamma tgamma fmod remainder round sinpi normcdf nextafter
"""
_TYPES = {"float": "f32", "double": "f64", "int": "s32", "long": "s64", "short": "s16"}


def _buffers(kind, count, spread, *names):
    fill = {"uniform" if kind[0] == "f" else "integers": [-spread, spread]}
    return {name: {"type": kind, "shape": count, "fill": fill} for name in names}


def libdevice():
    for function in _FUNCTIONS.split():
        for real, suffix in (("float", "f"), ("double", "")):
            yield {
                "name": function + suffix,
                "defines": {"FUNCTION": function + suffix, "TESTED_TYPE": real},
                "buffers": _buffers(_TYPES[real], 1024, 8, "a", "b", "out"),
                "launch": {
                    "kernel": "evaluate",
                    "grid": 8,
                    "block": 128,
                    "args": ["a", "b", "out"],
                },
            }


def cub():
    kernels = re.findall(r"^KERNEL\((\w+)", Path(__file__).with_name("cub.cu").read_text(), re.M)
    for name, kind in _TYPES.items():
        for kernel in kernels:
            yield {
                "name": f"{kernel}-{kind}",
                "defines": {"TESTED_TYPE": name},
                "buffers": _buffers(kind, 2048, 1000, "values", "out"),
                "launch": {"kernel": kernel, "grid": 4, "block": 128, "args": ["values", "out"]},
            }
