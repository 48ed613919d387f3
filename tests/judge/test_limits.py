"""Figures, envelopes and known failures against the oracle, by way of the files' text."""

import math
import warnings
from collections import Counter
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest

from pytest_d4r.judge import metrics
from pytest_d4r.judge.outcome import outcome
from pytest_d4r.judge.rules import Bless
from pytest_d4r.model import ELEMENTS, Tolerance
from tests.judge import oracle
from tests.judge.chance import EFFORT, SUBJECTS, Chance, edges, scenes
from tests.judge.oracle import INFINITE, UNWRITTEN, Allowance
from tests.judge.scenes import Span, stored_envelope, stored_failure

COUNTS = ("measured", "differing", "max_ulp", "nan", "inf", "nonfinite", "payloads", "far")
CEILINGS = ("max_abs", "max_ulp", "share", "nan", "inf", "nonfinite", "far")


class Truth:
    """How one output of one side stands to the capture, with no baseline."""

    def __init__(self, output, values):
        name = output.type or "u8"
        every = {at: (output.expected[at], values[at]) for at in output.compared()}
        unwritten = {at for at, (_, got) in every.items() if got is UNWRITTEN}
        # A surface starts as zeros, so a store is missed only where the capture holds more.
        self.mask = unwritten if any(every[at][0] for at in unwritten) else set()
        pairs = {at: (want, got or 0) for at, (want, got) in every.items() if at not in self.mask}
        if isinstance(output, Span):
            pairs = {at: pair for at, pair in pairs.items() if set(pair) != {output.before[at]}}
        self.bits = [got or 0 for _, got in every.values()]
        self.figures = oracle.figures(name, pairs.values(), output.allowance)
        self.is_wrong = bool(self.mask or self.figures["beyond_tolerance"])
        self.breaks_tolerance = bool(output.allowance and self.figures["beyond_tolerance"])
        self.infinite = {
            at: oracle.value(name, got)
            for at, (want, got) in pairs.items()
            if oracle.error(name, want, got) == INFINITE
        }


def truths(scene, side):
    rows = zip(scene.keys, scene.outputs, side, strict=True)
    return {key: Truth(output, values) for key, output, values in rows}


def as_double(number):
    return math.inf if number >= 2**1024 - 2**970 else float(number)


def has_psnr(figures):
    """An error that no double can hold counts as infinite."""
    return as_double(figures["max_abs"]) < math.inf


def assert_figures(errors, figures, context=None):
    for name in (*COUNTS, "beyond_tolerance"):
        assert getattr(errors, name) == figures[name], (name, context)
    assert errors.max_abs == pytest.approx(as_double(figures["max_abs"]), rel=1e-12, abs=0), context
    assert errors.ulp_histogram.tolist() == [figures["digits", n] for n in range(65)], context
    assert errors.relative == pytest.approx(float(figures["relative"]), rel=1e-12, abs=0), context
    largest = {float(band): as_double(error) for band, error in sorted(figures["errors"])}
    bands = {math.ldexp(1, band): error for band, error in errors.bands.items()}
    assert bands == pytest.approx(largest, rel=1e-12, abs=0), context
    if has_psnr(figures):
        assert errors.psnr == pytest.approx(figures["psnr"], abs=1e-6), context


def is_outside(limits, then, now, slack):
    """`slack` moves every limit outward by that share of itself, or inward if it is negative."""
    if not now.is_wrong:
        return False
    if limits is None or now.mask != then.mask:
        return True
    if "psnr" not in limits:
        return now.bits != then.bits
    if now.infinite and now.infinite != then.infinite:
        return True
    if not now.figures["differing"]:
        return False
    for name in CEILINGS:
        limit = limits[name]
        if isinstance(limit, float) and limit != math.inf:
            limit = Fraction(limit) * (1 + slack)
        if now.figures[name] > limit:
            return True
    room = Fraction(1001, 1000) if slack > 0 else 1  # a file rounds its limits up to four digits
    for new in now.figures["errors"]:
        if not any(oracle.is_like(new, blessed, room) for blessed in then.figures["errors"]):
            return True
    return now.figures["psnr"] < limits["psnr"] - float(slack) * 1000


def stands(tables, then, now):
    """Whether a side is "outside" the stored limits, "inside" them, or too near to say."""
    answers = {
        any(is_outside(tables["outputs"].get(key), then[key], now[key], slack) for key in now)
        for slack in (Fraction(1, 10**12), -Fraction(1, 10**12))
    }
    if len(answers) > 1:
        return "on the line"
    return "outside" if answers.pop() else "inside"


def assert_tight(tables, then):
    """Limits that were far wider than what was seen would make every other check hollow."""
    assert set(tables["outputs"]) == {key for key, truth in then.items() if truth.is_wrong}
    for key, limits in tables["outputs"].items():
        figures = then[key].figures
        if "psnr" in limits and figures["differing"]:
            for name in CEILINGS:
                assert limits[name] <= as_double(figures[name] * Fraction(1001, 1000)), name
            if has_psnr(figures):
                assert limits["psnr"] == pytest.approx(figures["psnr"], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("u64", [(2**63, 2**63 + 1)]),
        ("unorm8", [(9, 10)]),
        ("f16", [(0x7E00, 0x7E00), (0x3000, 0x3001)]),
        ("f16", [(0x7C00, 0x7C00), (0, 1)]),
        ("f64", [(1 << 52, 3 << 52)]),
        ("f64", [(0x7F0 << 52, 0x7F1 << 52)]),
        ("f64", [(0x7FE << 52, 0xFFE << 52), (0x7FD << 52, 0)]),
    ],
)
def test_figures_are_right_where_a_double_is_too_short(name, pairs):
    element = ELEMENTS[name]
    expected, actual = np.array(pairs, element.bits).T
    with warnings.catch_warnings(action="error"):
        errors = metrics.measure(element, expected.copy(), actual.copy()).errors
    figures = oracle.figures(name, pairs)
    assert_figures(errors, figures)
    assert has_psnr(figures) or errors.psnr == -math.inf


@pytest.mark.parametrize(
    ("name", "triples", "allowance"),
    [
        ("f64", [(0, 1 << 52, 3 << 52), (0, 1, 1), (0, 1 << 52, 4 << 52)], None),
        ("f64", [(0, 0x7F0 << 52, 0x7F1 << 52), (0, 1 << 61, 1 << 62), (0, 0x7F2 << 52, 0)], None),
        ("f16", [(0, 0x7000, 0x7000), (0, 0, 0x8000)], None),
        ("f16", [(0, 0x7000, 0x7000), (0, 0, 0x8000)], Allowance(ulp=1)),
        ("f16", [(0, 0x7000, 0x7001), (0, 0x3C00, 0x3C02)], Allowance(ulp=1)),
    ],
)
def test_pieces_of_very_different_sizes_are_merged(name, triples, allowance):
    with mock.patch.multiple(metrics, GRANULE=4, _PIECE=8):
        assert_measured(name, [(each, 8) for each in triples], allowance, has_before=False)


@pytest.mark.parametrize("name", oracle.TYPES)
def test_figures_are_right_for_edge_values(name):
    element = ELEMENTS[name]
    for want in edges(name):
        # A lone pair shows what the largest of many would hide.
        for pairs in ([(want, want ^ 1), (1, 2)], [(want, got) for got in edges(name)]):
            expected, actual = np.array(pairs, element.bits).T
            with warnings.catch_warnings(action="error"):
                errors = metrics.measure(element, expected.copy(), actual.copy()).errors
            assert_figures(errors, oracle.figures(name, pairs), pairs)


@pytest.mark.parametrize("subject", SUBJECTS)
def test_with_nothing_blessed_any_error_fails_and_its_figures_are_right(subject):
    for chance, scene in scenes(subject, 10):
        side = chance.changed(scene, scene.right, chance.choice([1, 3, 12]))
        evidence = scene.evidence(side)
        truth = truths(scene, side)
        is_wrong = any(each.is_wrong for each in truth.values())
        assert (outcome(evidence).outcome == "failed") == is_wrong, (scene, side)
        found = {
            each.part.key: each.errors for each in evidence.candidate.replay.comparison.differences
        }
        for key, each in truth.items():
            if each.figures["differing"]:
                assert_figures(found[key], each.figures, (scene, side))
            else:
                assert not found.get(key), (scene, side)


@pytest.mark.parametrize("subject", SUBJECTS)
def test_an_envelope_and_a_known_failure_pass_what_is_inside_them_and_nothing_else(subject):
    for chance, scene in scenes(subject, 4):
        first = chance.changed(scene, scene.right, 8)
        then = truths(scene, first)
        if not any(each.is_wrong for each in then.values()):
            continue
        known, tables = stored_failure(scene.evidence(first))
        assert_tight(tables, then)
        blessed = outcome(scene.evidence(first, bless=Bless.ALWAYS, is_forced=True)).blessed
        assert bool(blessed) != any(each.breaks_tolerance for each in then.values())
        if blessed:
            envelope, envelope_tables = stored_envelope(blessed)
            assert envelope_tables["outputs"] == tables["outputs"]
        for count in (0, 1, 1, 2):
            side = chance.changed(scene, first, count)
            now = truths(scene, side)
            if not all(has_psnr(each.figures) for each in (*then.values(), *now.values())):
                continue
            place = stands(tables, then, now) if count else "inside"
            if place == "on the line" or not any(each.is_wrong for each in now.values()):
                continue
            verdict = outcome(scene.evidence(side, known=known))
            wanted = "xfailed" if place == "inside" else "failed"
            assert verdict.outcome == wanted, (scene, first, side)
            if blessed:
                passes = place == "inside" and not any(t.breaks_tolerance for t in now.values())
                verdict = outcome(scene.evidence(side, envelope=envelope))
                assert verdict.outcome == ("passed" if passes else "failed"), (scene, first, side)


def assert_measured(name, runs, allowance, has_before):
    """`runs` has each (before, expected, actual) with how many times it stands in a row."""
    element = ELEMENTS[name]
    columns = np.array([triple for triple, _ in runs], element.bits).T
    before, expected, actual = np.repeat(columns, [length for _, length in runs], axis=1)
    pairs = Counter()
    for (was, want, got), length in runs:
        if not (has_before and was == want == got):
            pairs[want, got] += length
    tolerance = Tolerance(**allowance._asdict()) if allowance else None
    found = metrics.measure(element, expected, actual, before if has_before else None, tolerance)
    wrong = np.flatnonzero(expected != actual)
    if not wrong.size:
        assert found is None
        return
    assert_figures(found.errors, oracle.figures(name, pairs, allowance), runs)
    assert (found.first, found.last) == (wrong[0], wrong[-1])
    granules = np.zeros(-(-expected.size // metrics.GRANULE), bool)
    granules[wrong // metrics.GRANULE] = True
    assert np.array_equal(found.granules, granules)
    assert found.granules.dtype == bool
    want = int(expected[found.worst])
    got = int(actual[found.worst])
    assert want != got
    assert found.worst == np.flatnonzero((expected == want) & (actual == got))[0]
    worst = max(oracle.error(name, *pair, allowance) for pair in pairs)
    grade, distance = oracle.error(name, want, got, allowance)
    assert (grade, float(distance)) == (worst[0], pytest.approx(float(worst[1]), rel=1e-12))
    infinite = [oracle.error(name, *triple[1:]) == INFINITE for triple, _ in runs]
    indexes = np.flatnonzero(np.repeat(infinite, [length for _, length in runs]))
    assert np.array_equal(metrics.nonfinite_mismatches(element, expected, actual), indexes)


@pytest.mark.parametrize("name", ["e5m2", "s8", "f16", "f64"])
@pytest.mark.parametrize("seed", range(10 * EFFORT))
def test_figures_are_right_however_the_work_is_cut_up(name, seed):
    chance = Chance(f"{name} {seed}")
    values = [bits for bits in edges(name) if name != "f64" or bits % 2**63 < 2**62]
    runs = []
    for _ in range(chance.choice([1, 3, 8])):
        was, want, got = chance.choices(values, k=3)
        triple = chance.choice([(was, want, got), (was, want, want ^ 1), (was, want, want)])
        runs.append((triple, chance.choice([1, 1, 2, 17])))
        runs.append(((was, was, was), chance.choice([1, 9, 33])))
    if seed % 5 == 0:
        runs = [((0, 1, 1), 1 + 50 * seed)]
    tiny = {"GRANULE": 4, "_PIECE": 8, "_SHARE": 16, "_WORTH_A_HISTOGRAM": 8}
    with mock.patch.multiple(metrics, _sorts_fast=lambda: seed % 4 < 2, **tiny):
        allowance = chance.choice([None, Allowance(ulp=1, any_nan=True)])
        assert_measured(name, runs, allowance, has_before=seed % 2)


@pytest.mark.parametrize(
    ("name", "size", "allowance", "has_before"),
    [
        ("e5m2", 2**17, Allowance(ulp=1, any_nan=True), False),
        ("s8", 2**19 + 5, None, True),
        ("unorm8", 12 * 2**19 + 1, Allowance(ulp=1), True),
        ("f16", 2**19 + 1, Allowance(ulp=1), False),
    ],
)
def test_figures_are_right_across_pieces_threads_and_histograms(name, size, allowance, has_before):
    chance = Chance(f"{name} {size}")
    # Untouched, all wrong and all right, with lone elements between them.
    runs = [((7, 7, 7), size // 5), ((0, 9, 11), size // 2), ((0, 12, 12), size // 5)]
    for _ in range(40):
        lone = tuple(chance.choices(edges(name), k=3))
        runs.insert(chance.choice([1, len(runs)]), (lone, chance.randint(1, 3)))
    runs.append(((3, 3, 3), size - 1 - sum(length for _, length in runs)))
    runs.append(((5, 5, 6), 1))
    assert_measured(name, runs, allowance, has_before)
