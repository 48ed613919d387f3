"""The cases that the settings ask for."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_d4r.capture.folder import find_captures
from pytest_d4r.errors import UsageError
from pytest_d4r.replay.cases import Case, Inputs
from pytest_d4r.support.files import safe_name
from pytest_d4r.support.tables import listing


@dataclass(frozen=True)
class Selection:
    cases: list[Case]
    remarks: list[str]


def select(inputs: Inputs) -> Selection:
    settings = inputs.settings
    cases: list[Case] = []
    remarks: list[str] = []
    for path in settings.capture:
        for capture, entries in find_captures(path):
            cases += inputs.capture_cases(capture, entries)
            if provenance := dict(capture.facts.provenance):
                remarks.append(f"{capture.root.name} was recorded on {provenance.get('gpu', '?')}")
            if lost := len(capture.launches_without_inputs):
                remarks.append(
                    f"{capture.root.name}: {lost} more launches have outputs but no inputs, and "
                    "are not replayed (D4R_CUDA_REPLAY_DUMP_LIMIT records more)"
                )
    if settings.recipe:
        from pytest_d4r.replay.recipe_cases import recipe_cases

        cases += recipe_cases(inputs)
    if not cases:
        raise UsageError("no launches were named. Pass --d4r-capture=DIR or --d4r-recipe=PATH.")
    cases = _by_frame(_by_kernel(_distinct(cases), settings.kernel), settings.frame)
    if inputs.forced:
        if not (edited := sum(case.kernel in inputs.forced_kernels for case in cases)):
            raise UsageError(
                f"{settings.ptx} defines none of the selected kernels ({_kernels(cases)}). "
                f"It defines: {listing(inputs.forced_kernels)}"
            )
        remarks.append(f"{settings.ptx} is the module of {edited} of {len(cases)} launches")
    return Selection(_shard(cases, settings.shard), remarks)


def _distinct(cases: list[Case]) -> list[Case]:
    """Each launch once, and sources that share a name told apart by their folders."""
    cases = list({(case.source, case.folder, case.sequence): case for case in cases}.values())
    sources: dict[str, set[Path]] = defaultdict(set)
    for case in cases:
        sources[case.group].add(case.source)
    names: dict[Path, str] = {}
    for paths in (paths for paths in sources.values() if len(paths) > 1):
        depth = next(n for n in range(1, 999) if len({p.parts[-n:] for p in paths}) == len(paths))
        names |= {path: "+".join(map(safe_name, path.parts[-depth:])) for path in paths}
    return [replace(c, group=names[c.source]) if c.source in names else c for c in cases]


def _kernels(cases: list[Case]) -> str:
    return listing(dict.fromkeys(case.kernel for case in cases))


def _by_kernel(cases: list[Case], name: str) -> list[Case]:
    if not name:
        return cases
    chosen = [case for case in cases if name in (case.kernel, case.label)] or [
        case
        for case in cases
        if name in f"{case.kernel} {case.label}"
        and ("diamond" in name or "diamond" not in case.kernel)
    ]
    if not chosen:
        raise UsageError(f"no kernel matches {name!r}. There are: {_kernels(cases)}")
    return chosen


def _by_frame(cases: list[Case], text: str) -> list[Case]:
    if not text:
        return cases
    if not (match := re.fullmatch(r"([1-9][0-9]{0,8})(?:(-|:|\.\.)([1-9][0-9]{0,8})?)?", text)):
        raise UsageError(f"--d4r-frame takes N, N-M or N-, counted from 1, not {text!r}")
    frames = sorted({case.frame for case in cases})
    first, last = int(match[1]), int(match[3] or (frames[-1] if match[2] else match[1]))
    if chosen := [case for case in cases if first <= case.frame <= last]:
        return chosen
    raise UsageError(
        f"there is no frame {text}. {_kernels(cases)}: frames {frames[0]} to {frames[-1]}"
    )


def _shard(cases: list[Case], text: str) -> list[Case]:
    if not text:
        return cases
    match = re.fullmatch(r"([1-9][0-9]{0,8})/([1-9][0-9]{0,8})", text)
    if not match or int(match[1]) > int(match[2]):
        raise UsageError(f"--d4r-shard takes I/N with I from 1 to N, not {text!r}")
    share, count = int(match[1]), int(match[2])
    if count > len(cases):
        raise UsageError(f"--d4r-shard={text}: there are only {len(cases)} launches to share")
    # By kernel, so that each machine compiles few modules.
    ordered = sorted(cases, key=lambda case: (case.kernel, case.id))
    mine = set(ordered[(share - 1) * len(cases) // count : share * len(cases) // count])
    return [case for case in cases if case in mine]
