"""Where a direction meets a cube map."""

import numpy as np

from pytest_d4r.devices.cpu.numerics import sfu
from pytest_d4r.devices.cpu.numerics.formats import F32
from pytest_d4r.model import Array

_STEPS = 2.0**20  # from the centre of a face to its edge


def on_face(x: Array, y: Array, z: Array) -> tuple[Array, Array, Array]:
    """From the bits of a direction: the face, and float64 coordinates on it from 0 to 1."""
    s, t, r = (F32.real(F32.flush(each)) for each in (x, y, z))
    # ptxas scales the direction with an approximate reciprocal, before the texture unit sees it.
    largest = np.fmax(np.fmax(np.abs(s), np.abs(t)), np.abs(r))
    scale = F32.real(sfu.reciprocal(largest.view(np.uint32)))
    s, t, r = (each * scale for each in (s, t, r))
    size_s, size_t, size_r = (np.fmax(np.abs(each), -1) for each in (s, t, r))  # a NaN is least
    axis = np.where(size_r >= np.maximum(size_s, size_t), 2, size_t >= size_s)
    # The faces are +x, -x, +y, -y, +z and -z.
    face = 2 * axis + (np.choose(axis, [s, t, r]) < 0)
    u = np.choose(face, [-r, r, s, s, s, -s])
    v = np.choose(face, [-t, -t, r, -r, -t, -t])
    return face, _from_edge(u), _from_edge(v)


def _from_edge(from_centre: Array) -> Array:
    steps = np.floor(np.nan_to_num(from_centre).astype(np.float64) * _STEPS)
    place: Array = (steps / _STEPS + 1) / 2
    return place
