"""An envelope as TOML. Envelope files and known failures share this form."""

import math
from typing import Any

from pytest_d4r.judge.bounds import CEILINGS, Bounds, Envelope
from pytest_d4r.support.counts import counted
from pytest_d4r.support.tables import Table

ENVELOPE_KEYS = ("layout", "count", "masks", "outputs")
_LIMITS = (*CEILINGS, "psnr")


def envelope_to_plain(envelope: Envelope) -> dict[str, Any]:
    # `count` shows a file that was cut off between two outputs.
    plain: dict[str, Any] = {"layout": list(envelope.layout), "count": len(envelope.outputs)}
    if envelope.masks:
        plain["masks"] = dict(envelope.masks)
    plain["outputs"] = {key: _to_plain(bounds) for key, bounds in envelope.outputs.items()}
    return plain


def _to_plain(bounds: Bounds) -> dict[str, Any]:
    plain: dict[str, Any] = dict(bounds.limits)
    if bounds.counts:
        plain["differing_bytes"], plain["changed_bytes"] = bounds.counts
    if bounds.mask:
        plain["mask"] = bounds.mask
    if bounds.nonfinite_bits:
        plain["nonfinite_bits"] = bounds.nonfinite_bits
    # Last, so that a file that was cut off lacks it.
    return plain | {"bits": bounds.bits}


def parse_envelope(root: Table) -> Envelope:
    tables = root.table("outputs")
    outputs = {key: _parse_bounds(tables.table(key)) for key in tables}
    if root.integer("count") != len(outputs):
        raise root.error("count", f"the file has {counted(len(outputs), 'output')}. Is it cut off?")
    masks = root.table("masks")
    return Envelope(root.texts("layout"), outputs, {key: masks.text(key) for key in masks})


def _parse_bounds(table: Table) -> Bounds:
    table.only(*_LIMITS, "bits", "mask", "nonfinite_bits", "differing_bytes", "changed_bytes")
    limits = {}
    if any(name in table for name in _LIMITS):
        limits = {name: _limit(table, name) for name in _LIMITS}
    return Bounds(
        bits=table.text("bits"),
        limits=limits,
        mask=table.text("mask", ""),
        nonfinite_bits=table.text("nonfinite_bits", ""),
    )


def _limit(table: Table, name: str) -> float:
    value = table.value(name)
    if value in ("inf", "-inf"):  # as a JSON report spells them
        return float(value)
    number = table.number(name)
    if math.isnan(number):
        raise table.error(name, "a limit of nan would let everything through")
    return number
