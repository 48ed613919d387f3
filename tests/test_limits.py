"""Past a limit the work is never started, and below the limits it grows as the input does."""

import itertools
import random
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import pytest

from pytest_d4r.errors import InputError
from pytest_d4r.judge.parts import spans
from pytest_d4r.model import ELEMENTS, Allocation, Blob, Region
from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.sources.recipe.recipe import read_recipe
from pytest_d4r.support.cxx import demangle
from tests import growth


def cost(work):
    """The number of calls that it makes, and its peak of memory."""
    calls = itertools.count()
    tracemalloc.start()
    sys.setprofile(lambda *_: next(calls))
    try:
        work()
    finally:
        sys.setprofile(None)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return next(calls), peak


def is_linear(work, size):
    """Four times the size may cost six times as much. Memory gets room for a table that doubles."""
    work(size - 1)  # for imports, and not for a cache of results
    small_calls, small_peak = cost(lambda: work(size))
    calls, peak = cost(lambda: work(4 * size))
    return calls < 6 * small_calls and peak < 6 * small_peak + 100_000


def test_the_measure_tells_a_square_from_a_line():
    assert is_linear(lambda size: [abs(n) for n in range(size)], 40)
    assert not is_linear(lambda size: all(abs(n) + 1 for n in range(size * size)), 10)
    assert not is_linear(lambda size: bytes(size * size), 400)


@pytest.mark.parametrize("name", growth.PARSERS)
def test_no_repeated_piece_makes_a_parser_cost_more_than_its_share(name):
    sample, _ = growth.PARSERS[name]
    for start, stop in growth.pieces(sample, 12):
        times = max(8, 256 // (stop - start))  # too long for a hint at its spelling
        assert is_linear(partial(growth.parse_grown, name, (start, stop)), times), sample[
            start:stop
        ]


def _allocation(size, regions):
    return Allocation(0, 0, Blob.of(bytes(size)), regions=tuple(regions))


def test_regions_are_laid_in_linear_time():
    def lay(count):
        starts = random.Random(0).sample(range(0, 4 * count, 4), count)
        spans(_allocation(4 * count, (Region(at, at + 4, ELEMENTS["f32"]) for at in starts)))

    assert is_linear(lay, 100)


def test_each_byte_takes_the_last_region_that_covers_it():
    chance = random.Random(0)
    for _ in range(200):
        ends = [sorted(chance.choices(range(25), k=2)) for _ in range(5)]
        regions = [Region(*each, ELEMENTS[chance.choice(["u8", "s8", "e4m3"])]) for each in ends]
        painted = [None] * 24
        for region in regions:
            painted[region.start : region.stop] = [region.element] * (region.stop - region.start)
        laid = spans(_allocation(24, regions))
        assert [each.element for each in laid for _ in range(each.start, each.stop)] == painted


@pytest.mark.parametrize(
    ("head", "counted"),
    [
        (f"frames = 1000\nmatrix.a = {list(range(1000))}", "launches"),
        (f"frames = 10000\nbuffers.x.fill = {[0] * 2000}", "values"),
    ],
    ids=["launches", "values"],
)
def test_a_recipe_is_counted_before_any_of_it_is_made(head, counted):
    # Making even one launch would find that it has no kernel.
    Path("r.toml").write_text(f"version = 1\n{head}\n[[launch]]\n")
    with pytest.raises(InputError, match=f"the number of {counted}.* past the limit"):
        read_recipe(Path("r.toml"))


@pytest.mark.parametrize(
    "body",
    [
        ".local .b8 a<40000>, b<40000>;",
        ".local .b8 a<9000>;" * 9,
        ".reg .b32 x; not.b32 x, x;" * 1002,
    ],
    ids=["names in one statement", "names in all", "redeclarations"],
)
def test_ptx_cannot_declare_more_than_its_size_pays_for(body):
    parsed = ParsedModule(f".entry k() {{ {body} }}", "k.ptx")
    with pytest.raises(InputError, match=r"k.ptx:1: .*past the limit"):
        parsed.body(parsed.entry("k"))


def _doubling(levels):
    """`k(P<int, int>, P<P<int, int>, P<int, int>>, …)`, with each type twice the one before."""
    digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"[:levels]
    return "_Z1k1PIiiE" + "".join(f"S_IS{digit}_S{digit}_E" for digit in digits)


def test_a_name_that_would_fill_the_memory_stays_mangled_and_others_do_not():
    types = ["P<int, int>"]
    for _ in range(6):
        types.append(f"P<{types[-1]}, {types[-1]}>")
    assert demangle(_doubling(36)) == _doubling(36)
    assert demangle(_doubling(16)) == _doubling(16)
    assert demangle(_doubling(6)).replace("> ", ">") == f"k({', '.join(types)})"
