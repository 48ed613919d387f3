"""An envelope holds each element to its own size, and its file says how."""

import re
import tomllib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import tomli_w

from pytest_d4r.errors import InputError, UsageError
from pytest_d4r.judge.envelopes import (
    Envelope,
    EnvelopeFolder,
    changed_limits,
    envelope_stem,
    parse_envelope,
    read_envelope,
)
from pytest_d4r.judge.outcome import outcome
from pytest_d4r.judge.rules import Bless
from pytest_d4r.model import ELEMENTS
from pytest_d4r.support.schema import Place
from tests.judge.oracle import UNWRITTEN
from tests.judge.scenes import Image, Scene, Span, stored_envelope, stored_failure

FLOATS = [2**20, 1e-30, 0.02, 0.03, 0, *[0.5] * 59]
ROUNDED = {0: 2**20 + 0.125, 1: 0}  # one step of the huge value, and the tiny one is flushed
INTEGERS = [2 * 10**9, 1, 20, 30, 0, *[50] * 59]
MISCOUNTED = {0: 2 * 10**9 + 200, 1: 250}


class Output:
    """One span of numbers. A side is given by the values that it has in place of those."""

    def __init__(self, name, numbers):
        self.element = ELEMENTS[name]
        self.numbers = numbers
        before = self.bits([77] * len(numbers))
        self.scene = Scene([Span(name, self.bits(numbers), before)])

    def bits(self, numbers):
        return np.array(numbers, self.element.dtype).view(self.element.bits).tolist()

    def side(self, changes):
        return [self.bits([changes.get(at, each) for at, each in enumerate(self.numbers)])]

    def around(self, changes):
        return Envelope.around(self.scene.compare(self.side(changes)))

    def breaches(self, envelope, changes, limit_is="blessed"):
        found = envelope.breaches(self.scene.compare(self.side(changes)), limit_is)
        return [each.partition("): ")[2] for each in found]

    def verdict(self, changes, **circumstances):
        return outcome(self.scene.evidence(self.side(changes), **circumstances))


F32 = Output("f32", FLOATS)
S32 = Output("s32", INTEGERS)


def as_version_2(envelope):
    _, tables = stored_envelope(envelope)
    for table in tables["outputs"].values():
        del table["bands"], table["far"]
    return read_envelope(tomli_w.dumps(tables | {"version": 2}), "a test")


@pytest.mark.parametrize(
    ("output", "blessed", "now"),
    [
        (F32, ROUNDED, {2: 0.12}),
        (F32, ROUNDED, {2: 0}),
        (F32, ROUNDED, {2: 0.02001}),
        (F32, ROUNDED, {4: 1e-31}),
        (S32, MISCOUNTED, {2: 120}),
        (S32, MISCOUNTED, {2: 0}),
        (S32, MISCOUNTED, {4: 1}),
    ],
)
def test_a_huge_and_a_tiny_value_leave_an_ordinary_one_no_room(output, blessed, now):
    envelope, _ = stored_envelope(output.verdict(blessed, bless=Bless.ALWAYS).blessed)
    known, _ = stored_failure(output.scene.evidence(output.side(blessed)))
    assert output.breaches(envelope, now)[-1].startswith("an element of magnitude ")
    assert output.verdict(blessed, envelope=envelope).outcome == "passed"
    assert output.verdict(now, envelope=envelope).outcome == "failed"
    assert output.verdict(blessed, known=known).outcome == "xfailed"
    assert output.verdict(now, known=known).outcome == "failed"


def test_a_breach_names_the_largest_magnitude_with_its_error_and_its_limit():
    assert S32.breaches(S32.around({0: 10**9, 2: 22, 5: 51}), {2: 25, 5: 53}) == [
        "an element of magnitude 2^5 is off by 3, above the blessed 1 for that magnitude"
    ]
    assert S32.breaches(S32.around(MISCOUNTED), {4: 1}, "listed") == [
        "an element of magnitude 0 is off by 1, above the listed 0 for that magnitude"
    ]


@pytest.mark.parametrize(
    ("blessed", "now", "passes"),
    [
        ({0: 2**20 + 0.125}, {5: 0.5 + 2**-24}, True),
        ({0: 2**20 + 0.125, 1: 0}, {5: 0.5 + 2**-23}, False),
        ({5: 0.5 + 2**-10}, {2: 0.02 + 2**-16}, True),
        # However wrong the huge value was, another band gets no more than 1/128.
        ({0: 0}, {5: 0.5 + 2**-8}, True),
        ({0: 0}, {5: 0.5 + 2**-8 + 2**-24}, False),
        # An error is carried to larger values as it is, and does not grow with them.
        ({0: 2**20 + 0.125, 2: 0.02 + 2**-15}, {5: 0.5 + 2**-16}, True),
        ({0: 2**20 + 0.125, 2: 0.02 + 2**-15}, {5: 0.5 + 2**-14}, False),
    ],
)
def test_rounding_may_land_on_an_element_of_another_size(blessed, now, passes):
    assert (not F32.breaches(F32.around(blessed), now)) == passes


def test_one_blessed_fault_does_not_excuse_more_of_its_size():
    blessed = {0: 2**20 + 1000, 2: 0, 3: 0.03 + 2**-28}
    assert F32.breaches(F32.around(blessed), {2: 0.01, 3: 0.02}) == [
        "count of errors over 1/128 of their element's size 2 is above the blessed 1"
    ]


@pytest.mark.parametrize(
    ("changes", "bands"),
    [
        ({0: 2**20 + 0.125, 5: 0.5 + 2**-24}, [("2^20", 0.125)]),
        ({0: 2**20 + 0.125, 5: 0.5 + 2**-23}, [("2^20", 0.125), ("2^-1", 1.193e-7)]),
        ({0: 2**20 + 0.125, 4: 0.0625}, [("2^20", 0.125), ("0", 0.0625)]),
        ({0: 0, 5: 0.5 + 2**-8}, [("2^20", 1.049e6)]),
        ({4: -0.0}, []),
    ],
)
def test_the_file_lists_only_the_bands_that_need_a_limit_of_their_own(changes, bands):
    envelope = F32.around(changes)
    read, tables = stored_envelope(envelope)
    listed = tables["outputs"]["alloc-0"]["bands"]
    assert [(each["magnitude"], each["max_abs"]) for each in listed] == bands
    assert read == envelope


def test_an_old_envelope_passes_its_very_bits_and_is_not_blessed_anew():
    old = as_version_2(F32.around(ROUNDED))
    verdict = F32.verdict(ROUNDED, envelope=old, bless=Bless.ALWAYS)
    assert (verdict.state, verdict.blessed) == ("within", None)


@pytest.mark.parametrize(
    ("limit_is", "way_on"), [("blessed", "--snapshot-update"), ("listed", "`d4r known-failures`")]
)
def test_an_old_envelope_passes_no_other_bits_on_its_loose_limits(limit_is, way_on):
    old = as_version_2(F32.around(ROUNDED))
    assert F32.breaches(old, {2: 0.12}, limit_is) == [
        f"its bits changed, and the limits that an earlier release {limit_is} do not bound each "
        f"element by its own size. If the new output is right, renew them with {way_on}"
    ]


def test_blessing_other_bits_renews_an_old_envelope():
    now = {0: 2**20 + 0.125}
    verdict = F32.verdict(now, envelope=as_version_2(F32.around(ROUNDED)), bless=Bless.ALWAYS)
    assert verdict.blessed == F32.around(now)


@pytest.mark.parametrize(
    ("output", "blessed", "now", "passes"),
    [
        (F32, {5: 0.5 + 2**-24}, {6: 0.5 + 2**-24}, True),
        (F32, {5: 0.5 + 2**-23}, {6: 0.5 + 2**-24}, False),
        (S32, {0: 2 * 10**9 + 1}, {1: 0}, False),
    ],
)
def test_an_old_limit_of_one_step_still_covers_rounding(output, blessed, now, passes):
    assert (not output.breaches(as_version_2(output.around(blessed)), now)) == passes


def test_a_huge_value_does_not_lift_garbage_over_the_floor():
    garbage = dict.fromkeys(range(5, 37), 0.25)
    verdict = F32.verdict(garbage, bless=Bless.ALWAYS)
    assert (verdict.blessed, verdict.reasons[0].partition("): ")[2]) == (
        None,
        "the mean error is 25% of an element's own size, or 12.0 dB, which is below the floor "
        "of 25 dB",
    )
    assert not F32.verdict(garbage, bless=Bless.ALWAYS, psnr_floor=12.1).blessed
    assert F32.verdict(garbage, bless=Bless.ALWAYS, psnr_floor=12).blessed


def test_the_rounding_of_a_dark_picture_can_be_blessed():
    scene = Scene([Span("unorm8", [1, 2, 1, 2])])
    assert outcome(scene.evidence([[2, 1, 2, 1]], bless=Bless.ALWAYS)).blessed


def test_an_update_lists_each_limit_that_it_changes():
    old = S32.around({2: 22})
    new = replace(S32.around({5: 52}), masks={"surface-0": "abc"})
    rows = changed_limits(old, new)
    assert {row[1:] for row in rows if row[1] != "bits"} == {
        ("max_abs at 2^4", "2", "none"),
        ("max_abs at 2^5", "none", "2"),
        ("mask", "none", "abc"),
    }
    assert ("alloc-0", "bits", *(each.outputs["alloc-0"].bits for each in (old, new))) in rows
    first = {row[1]: row[2:] for row in changed_limits(None, old)}
    assert (first["far"], first["max_ulp"]) == (("none", "1"), ("none", "2"))
    assert "nan" not in first
    untyped = Envelope.around(Scene([Span(None, [1])]).compare([[2]]))
    assert [row[1] for row in changed_limits(None, untyped)] == ["bits"]
    assert "far" not in {row[1] for row in changed_limits(None, F32.around({0: 2**20 + 1}))}


def revised(envelope, old_text="", source=""):
    launch = F32.scene.launch
    name = EnvelopeFolder(Path(), {}).name(launch, "cpu")
    return EnvelopeFolder(Path(), {name: old_text}).revised(launch, "cpu", envelope, source)


def test_a_file_is_found_by_its_launch_and_profile_and_names_its_source():
    envelope = F32.around(ROUNDED)
    name, text = revised(envelope, source="captures/one")
    folder = EnvelopeFolder(Path(), {name: text, "cpu/damaged-1.envelope": "["})
    assert re.fullmatch(r"cpu/kernel-000001-[0-9a-f]{16}\.envelope", name)
    labels = {"version": 3, "kernel": "kernel", "sequence": 1, "profile": "cpu"}
    assert labels.items() <= tomllib.loads(text).items()
    assert folder.find(F32.scene.launch, "cpu") == envelope
    assert folder.find(S32.scene.launch, "cpu") is None
    assert folder.possible_name(F32.scene.launch, "cuda") == ""
    assert folder.source_of(name) == "captures/one"
    assert folder.source_of("cpu/damaged-1.envelope") == ""
    first = EnvelopeFolder(Path(), {}).revised(F32.scene.launch, "cpu", envelope)
    assert EnvelopeFolder(Path(), dict([first])).source_of(name) == ""


def test_a_file_goes_with_its_last_limit_unless_it_has_a_comment():
    nothing = F32.around({})
    _, text = revised(F32.around(ROUNDED))
    assert revised(nothing, text)[1] == ""
    assert "# why" in revised(nothing, f"# why\n{text}")[1]
    only_a_mask = replace(nothing, masks={"surface-0": "abc"})
    assert read_envelope(revised(only_a_mask)[1], "a test") == only_a_mask


def test_only_a_sound_file_with_no_comment_is_plain():
    _, text = revised(F32.around(ROUNDED))
    folder = EnvelopeFolder(Path(), {"plain": text, "noted": f"# why\n{text}", "damaged": "["})
    assert [folder.is_plain(name) for name in (*folder.texts, "gone")] == [True] + [False] * 3


def test_a_file_that_is_cut_off_anywhere_is_refused():
    _, text = revised(F32.around(ROUNDED))
    for length in range(0, len(text.rstrip()), 7):
        with pytest.raises(InputError):
            read_envelope(text[:length], "a test")


def test_a_cut_does_not_widen_the_bands_that_an_edited_file_has_at_its_end():
    envelope = F32.around(ROUNDED)
    _, text = revised(envelope, "# why\nversion = 2\n[outputs.alloc-0]\nbits = 'old'\n")
    assert read_envelope(text, "a test") == envelope
    for length in range(len(text) - 50, len(text)):
        with suppress(InputError):
            bands = read_envelope(text[:length], "a test").outputs["alloc-0"].bands
            assert bands.items() <= envelope.outputs["alloc-0"].bands.items()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("version = 3", "version = 4", "version: 4 is newer"),
        ("count = 1", "count = 2", "count: the file has 1 output. Is it cut off?"),
        ("count = 1", "count", "is not valid TOML"),
        ("far =", "farr =", "outputs.alloc-0.farr: unknown key"),
        ("nan = 0\n", "", "outputs.alloc-0.nan: missing. Add it."),
        ("nan = 0", "nan = nan", "outputs.alloc-0.nan: a limit of nan would let everything"),
        ("max_abs = 1e-30", "max_abs = nan", "outputs.alloc-0.bands: a limit of nan"),
        ('"2^20"', '"20"', "outputs.alloc-0.bands[0].magnitude: must be"),
    ],
)
def test_a_damaged_file_is_refused_with_the_place_and_the_way_on(old, new, words):
    name, text = revised(F32.around(ROUNDED))
    text = re.sub(r"1\.001e-30", "1e-30", text)
    with pytest.raises(InputError) as caught:
        EnvelopeFolder(Path("in"), {name: text.replace(old, new)}).read(name)
    assert re.match(f"in/{name}:? {re.escape(words)}", str(caught.value))
    assert "Restore it, or delete it and bless again." in str(caught.value)


def test_a_pin_from_a_json_report_spells_its_infinities():
    envelope = Envelope.around(Scene([Image(1, [5, 5], width=2)]).compare([[5, UNWRITTEN]]))
    _, tables = stored_envelope(envelope)
    tables["outputs"]["surface-0"]["psnr"] = "inf"
    pin = tables | {"verdict": "regressed", "masks": {"surface-0": "abc"}}
    assert parse_envelope(pin, Place("a test")) == replace(envelope, masks=pin["masks"])
    tables["outputs"]["surface-0"] |= {"psnr": "-inf", "max_ulp": 2**60 + 1}
    limits = parse_envelope(tables, Place("a test")).outputs["surface-0"].limits
    assert (limits["psnr"], limits["max_ulp"]) == (-np.inf, 2**60 + 1)


def test_a_pin_needs_only_its_count():
    assert parse_envelope({"count": 0}, Place("a test")) == Envelope((), {})
    with pytest.raises(InputError, match=r"^a test: count: missing"):
        parse_envelope({}, Place("a test"))


def test_a_long_kernel_name_is_cut_where_released_files_have_it():
    stem = envelope_stem("k" * 300, 7, "cpu")
    assert (len(stem), stem[-7:]) == (len("cpu/") + 127 + 7, "-000007")


def test_a_text_is_written_and_an_empty_one_removes_its_file():
    with TemporaryDirectory() as scratch:
        folder = EnvelopeFolder(Path(scratch), {})
        folder.write("cpu/a.envelope", "text")
        assert Path(scratch, "cpu/a.envelope").read_text() == "text"
        with pytest.raises(UsageError, match=r"^cannot remove .*cpu: (?!None)"):
            folder.write("cpu", "")
        for _ in range(2):
            folder.write("cpu/a.envelope", "")
        assert not Path(scratch, "cpu/a.envelope").exists()
