"""Arrays and number types as JSON. `packing.js` and `numbers.js` read them."""

import base64
import zlib
from typing import Any

import numpy as np

from pytest_d4r.model import Array, Element

# A float's other bits are its sign and its fraction.
_EXPONENT_BITS = {"e4m3": 4, "e5m2": 5, "f16": 5, "bf16": 8, "f32": 8, "f64": 11}


def pack(array: Array) -> str:
    """Unsigned integers, as their size in bytes, a colon, and their deflated bytes in base64.

    All the lowest bytes come first, then all the next, as like bytes deflate best together.
    """
    size = array.itemsize
    planes = np.ascontiguousarray(array).reshape(-1).view(np.uint8).reshape(-1, size).T
    return f"{size}:{base64.b64encode(zlib.compress(planes.tobytes(), 3)).decode()}"


def describe_type(element: Element) -> dict[str, Any]:
    return {
        "name": element.name,
        "kind": element.kind,
        "size": element.size,
        "scale": element.scale,
        "exponentBits": _EXPONENT_BITS[element.name] if element.is_float else 0,
    }
