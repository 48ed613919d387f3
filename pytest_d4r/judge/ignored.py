"""Notes on what a comparison left out, so that `identical` never hides it."""

from pytest_d4r.judge.parts import expected_raw
from pytest_d4r.judge.spans import spans
from pytest_d4r.model import Array, Launch, Outputs


def ignored_notes(launch: Launch, outputs: Outputs) -> tuple[str, ...]:
    notes = []
    for surface in launch.surfaces:
        if channels := sorted(surface.ignored_channels):
            what = f"channel {','.join(map(str, channels))} of surface {surface.offset}"
            if not surface.expected or outputs.is_as_expected(surface):
                notes.append(f"ignored: {what}")
                continue
            bits = surface.shape.format.element.bits
            expected = surface.shape.texels(surface.expected.array).view(bits)
            actual = surface.shape.texels(outputs.surfaces[surface.offset]).view(bits)
            notes.append(_note(what, expected[..., channels], actual[..., channels]))
    for allocation in launch.allocations:
        for span in spans(allocation):
            if span.ignored:
                what = f"bytes {span.start}..{span.stop - 1} of allocation {allocation.index}"
                if outputs.is_as_expected(allocation):
                    notes.append(f"ignored: {what}")
                    continue
                expected = expected_raw(allocation)[span.start : span.stop]
                actual = outputs.allocations[allocation.index][span.start : span.stop]
                notes.append(_note(what, expected, actual))
    return tuple(notes)


def _note(what: str, expected: Array, actual: Array) -> str:
    if (expected == actual).all():
        return f"ignored: {what}"
    return f"ignored, and differs from the capture: {what}"
