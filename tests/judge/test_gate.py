"""The gate against the oracle: a candidate fails if and only if one of its elements is worse."""

import warnings
from collections import Counter, defaultdict
from itertools import product
from unittest import mock

import numpy as np
import pytest

from pytest_d4r.judge.movement import movements
from pytest_d4r.judge.outcome import outcome
from pytest_d4r.judge.rules import Bless
from pytest_d4r.model import ELEMENTS, Allocation, Blob, Region
from tests.judge import oracle
from tests.judge.chance import ALLOWANCES, SUBJECTS, Chance, edges, scenes
from tests.judge.oracle import TYPES, UNWRITTEN
from tests.judge.scenes import (
    Image,
    Scene,
    Span,
    launch_of,
    produced_of,
    stored_envelope,
    stored_failure,
)

MOVES = ("rose", "fell", "level", "unranked")


def counts_of(movement):
    return Counter({name: getattr(movement, name) for name in MOVES})


def true_moves(scene, old, new):
    """By the key of each output in which a compared element changed."""
    found = {}
    for key, output, was, now in zip(scene.keys, scene.outputs, old, new, strict=True):
        triples = [(output.expected[at], was[at], now[at]) for at in output.compared()]
        if counts := oracle.moves(output.type, triples, output.allowance):
            found[key] = counts
    return found


def true_direction(scene, old, new):
    return oracle.direction(sum(true_moves(scene, old, new).values(), Counter()))


def pair_of_sides(chance, scene):
    """Most random candidates are plainly worse. These are no worse, but for an element or so."""
    old = chance.changed(scene, scene.right, chance.choice([0, 2, 12]))
    new = old
    for _ in range(4):
        tried = chance.changed(scene, new, 1)
        if true_direction(scene, old, tried) in ("same", "closer"):
            new = tried
    if chance.random() < 0.1:
        new = scene.right
    return old, chance.changed(scene, new, chance.choice([0, 1, 2]))


def test_the_oracle_knows_every_type():
    assert set(TYPES) == set(ELEMENTS)


@pytest.mark.parametrize(
    ("name", "bits", "value"),
    [
        ("f16", 0x7BFF, 65504),
        ("f16", 0x8001, -(2**-24)),
        ("bf16", 0x4049, 3.140625),
        ("f32", 0x00800000, 2**-126),
        ("f64", 0xC008000000000000, -3),
        ("e4m3", 0x7E, 448),
        ("e4m3", 0xFF, "nan"),
        ("e5m2", 0x7B, 57344),
        ("e5m2", 0xFC, "-inf"),
        ("snorm8", 0x81, -1),
    ],
)
def test_the_oracle_decodes_the_values_that_the_formats_define(name, bits, value):
    assert oracle.value(name, bits) == value


@pytest.mark.parametrize("name", TYPES)
def test_every_triple_of_edge_values_moves_the_right_way(name):
    for allowance in (None, *ALLOWANCES[1:5:3]):
        by_move = defaultdict(list)
        for expected in edges(name):
            clear = [
                bits
                for bits in edges(name)
                if not oracle.is_on_the_line(name, expected, bits, allowance)
            ]
            for old, new in product(clear, clear):
                if old != new:
                    move = oracle.move(name, expected, old, new, allowance)
                    by_move[move].append((expected, old, new))
        # With one output for each way to move, no two mistakes can make up for each other.
        for move, triples in by_move.items():
            expected, old, new = zip(*triples, strict=True)
            (movement,) = Scene([Span(name, expected, None, allowance)]).movements([old], [new])
            assert counts_of(movement) == Counter({move: len(triples)}), allowance


@pytest.mark.parametrize(
    ("name", "triple", "allowance"),
    [
        ("u64", (2**63, 2**63 + 2, 2**63 + 3), oracle.Allowance(abs=2)),
        ("unorm8", (9, 10, 11), oracle.Allowance(abs=0.005)),
        ("f16", (0x7E00, 0x7E01, 0x7E09), None),
        ("f16", (0, 0, 0x8000), oracle.Allowance(any_nan=True)),
        ("f16", (0, 0, 0x8000), oracle.Allowance(abs=1)),
        ("f16", (0, 0, 0x8000), oracle.Allowance(rel=1)),
        ("f16", (0, 0, 0x8000), oracle.Allowance(ulp=1)),
        # 1, with 0 and 2 as far from it, and the least number on either side of 0.
        ("f64", (0x3FF << 52, 0x400 << 52, 0), None),
        ("f64", (0x3FF << 52, 0x400 << 52, 1), None),
        ("f64", (0x3FF << 52, 0x400 << 52, 2**63 + 1), None),
        ("f64", (0xBFF << 52, 0xC00 << 52, 1), None),
        ("f64", (0xBFF << 52, 0xC00 << 52, 0), None),
        ("f64", (0xBFF << 52, 0xC00 << 52, 2**63 + 1), None),
        ("f64", (1, 0x3FF << 52, 0xBFF << 52), None),
        ("f64", (0x7FE << 52, 0xFFE << 52, (0xFFE << 52) + 1), None),
    ],
)
def test_what_a_double_would_round_away_still_counts(name, triple, allowance):
    expected, *others = triple
    scene = Scene([Span(name, [expected], None, allowance)])
    for old, new in (others, others[::-1]):
        with warnings.catch_warnings(action="error"):
            (movement,) = scene.movements([[old]], [[new]])
        assert counts_of(movement) == oracle.moves(name, [(expected, old, new)], allowance)


@pytest.mark.parametrize("allowance", [None, oracle.Allowance(ulp=1)])
def test_every_way_to_leave_a_texel_unwritten_moves_the_right_way(allowance):
    values = (UNWRITTEN, 0, 1, 0x8000, 0x3C00, 0x7E00, 0xA5A5)
    for expected, old, new in product((0, 1, 0x3C00), values, values):
        scene = Scene([Image(16, [expected], width=1, allowance=allowance)])
        found = {each.key: counts_of(each) for each in scene.movements([[old]], [[new]])}
        assert found == true_moves(scene, [[old]], [[new]]), (expected, old, new)


@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_candidate_fails_if_and_only_if_an_element_is_worse(subject):
    seen = set()
    for chance, scene in scenes(subject, 20):
        old, new = pair_of_sides(chance, scene)
        evidence = scene.evidence(new, old)
        found = {each.key: counts_of(each) for each in evidence.movements}
        assert found == true_moves(scene, old, new), (scene, old, new)
        verdict = outcome(evidence)
        direction = true_direction(scene, old, new)
        is_worse = direction in ("mixed", "further")
        assert verdict.direction == direction, (scene, old, new)
        assert (verdict.outcome == "failed") == is_worse, (scene, old, new)
        assert verdict.outcome != "xfailed"
        seen.add(is_worse)
    assert seen == {True, False}


def has_new_error(scene, blessed, old, new):
    """Whether an element rose from the baseline, to a value that was not blessed."""
    for output, kept, was, now in zip(scene.outputs, blessed, old, new, strict=True):
        for at in output.compared():
            triple = (output.expected[at], was[at], now[at])
            moved = oracle.moves(output.type, [triple], output.allowance)
            if now[at] != kept[at] and (moved["rose"] or moved["unranked"]):
                return True
    return False


@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_blessing_lets_through_what_was_blessed_and_nothing_else(subject):
    for chance, scene in scenes(subject, 6):
        old = chance.changed(scene, scene.right, 2)
        blessed = chance.changed(scene, old, 4)
        verdict = outcome(scene.evidence(blessed, old, bless=Bless.ALWAYS, is_forced=True))
        if not verdict.blessed:
            is_worse = true_direction(scene, old, blessed) in ("mixed", "further")
            assert (verdict.outcome == "failed") == is_worse, (scene, old, blessed)
            assert not is_worse or "declared tolerance" in verdict.reasons[-1]
            continue
        envelope, _ = stored_envelope(verdict.blessed)
        again = outcome(scene.evidence(blessed, old, envelope=envelope))
        assert again.outcome != "failed", (scene, old, blessed)
        for _ in range(3):
            new = chance.changed(scene, blessed, 1)
            if has_new_error(scene, blessed, old, new):
                verdict = outcome(scene.evidence(new, old, envelope=envelope))
                assert verdict.outcome == "failed", (scene, old, blessed, new)


@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_known_failure_excuses_nothing_that_is_worse_than_the_baseline(subject):
    for chance, scene in scenes(subject, 2):
        new = chance.changed(scene, scene.right, 4)
        known, _ = stored_failure(scene.evidence(new))
        is_worse = true_direction(scene, scene.right, new) == "further"
        verdict = outcome(scene.evidence(new, scene.right, known=known))
        assert (verdict.outcome == "failed") == is_worse, (scene, new)


@pytest.mark.parametrize("seed", range(8))
def test_a_movement_is_the_same_however_the_work_is_cut_up(seed):
    chance = Chance(seed)
    sides = [[chance.choice([0x38, 0x3A, 0x40, 0xB8, 0x48]) for _ in range(20)] for _ in range(3)]
    expected, old, new = sides
    expected[chance.randrange(20)] = 0x50
    scene = Scene([Span("e4m3", expected)])
    whole = scene.movements([old], [new])
    with mock.patch("pytest_d4r.judge.movement._PIECE", 3):
        assert scene.movements([old], [new]) == whole


@pytest.mark.parametrize(("name", "at"), [("e4m3", 2**18 - 1), ("f16", 2**18)])
def test_one_worse_element_is_found_among_very_many_better_ones(name, at):
    element = ELEMENTS[name]
    expected = np.full(2**18 + 3, 0x30, element.bits)
    old = expected + 2
    new = expected + 1
    new[at] += 2
    blob = Blob.of(expected)
    allocation = Allocation(0, 0, blob, blob, (Region(0, blob.size, element),))
    launch = launch_of(allocations=(allocation,))
    (movement,) = movements(launch, produced_of({0: old}), produced_of({0: new}))
    triples = {(0x30, 0x32, 0x31): expected.size - 1, (0x30, 0x32, 0x33): 1}
    assert counts_of(movement) == oracle.moves(name, triples)
    assert f"element {at})" in movement.place
