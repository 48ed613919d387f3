from pathlib import Path

import lz4.block
import pytest
import zstandard

from pytest_d4r.binaries.index import ModuleIndex
from pytest_d4r.binaries.modules import parse_binary
from pytest_d4r.errors import InputError
from tests import samples
from tests.helpers import d4r, run, tool

TEXT = samples.MODULE.encode() + b"\0\0"


def test_extract_unpacks_every_compression_and_passes_over_a_chance_magic():
    fatbins = (
        samples.fatbin(
            (2, b"cubin", 0, 0), (1, lz4.block.compress(TEXT, store_size=False), 0x2000, len(TEXT))
        ),
        samples.fatbin((2, b"cubin", 0, 0)),
        samples.fatbin((1, zstandard.compress(TEXT), 0x8000, len(TEXT))),
    )
    Path("a.dll").write_bytes(b"MZ" + (b"\x50\xed\x55\xba" + bytes(30)).join(fatbins))
    d4r("extract", "a.dll", "out").expect(0)
    assert {p.name: p.read_text() for p in Path("out").iterdir()} == dict.fromkeys(
        ("dlss-0000-01.ptx", "dlss-0002-00.ptx"), samples.MODULE
    )
    d4r("inspect", "a.dll").expect(0, "3 fatbins (1 without PTX), 2 PTX modules, 6 kernels")


def test_nvccs_own_fatbin_is_read():
    Path("k.cu").write_text('extern "C" __global__ void made_by_nvcc(int* p) { *p = 1; }')
    run(
        tool("nvcc"), "-fatbin", "-arch=sm_80", "-Xfatbin=-compress-all", "k.cu", "-o", "k.fatbin"
    ).expect(0)
    (module,) = d4r("inspect", "k.fatbin", "--json").report["modules"]
    assert module["kernels"] == [
        {"name": "made_by_nvcc", "parameters": [[0, 8]], "unsupported": []}
    ]


def test_of_one_fatbins_builds_the_last_is_used():
    newer = TEXT.replace(b"sm_89", b"sm_90")
    Path("a.fatbin").write_bytes(samples.fatbin((1, TEXT, 0, 0), (1, newer, 0, 0)))
    assert "sm_90" in ModuleIndex.of_paths([Path("a.fatbin")]).find("mix_kernel").ptx


def test_a_declared_size_past_the_limit_is_refused():
    with pytest.raises(InputError, match="past the limit"):
        parse_binary(samples.fatbin((1, b"x", 0x2000, 1 << 40)), "bomb")
