"""The options of a run, parsed once and frozen."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from pytest_d4r.errors import UsageError
from pytest_d4r.judge.rules import Bless, Rules
from pytest_d4r.run.choice import DeviceChoice
from pytest_d4r.run.narrowing import Frames, Narrowing, Shard
from pytest_d4r.run.options import OPTIONS, Options
from pytest_d4r.support.sources import is_source
from pytest_d4r.zluda.switches import Switches, switch_sets

if TYPE_CHECKING:
    from pytest_d4r.run.cases import Case, Inputs
    from pytest_d4r.run.selection import Selection


@dataclass(frozen=True, eq=False)
class Plan:
    """Its launches are found on first use, which is when NumPy is first imported."""

    settings: Options
    candidate: DeviceChoice
    baseline: DeviceChoice | None
    switch_sets: tuple[Switches, ...]
    narrowing: Narrowing
    rules: Rules
    targets: tuple[str, ...]  # of a compile-only run

    @classmethod
    def of(cls, settings: Options, bless: Bless = Bless.NEVER) -> "Plan":
        _check_combinations(settings, bless)
        candidate = DeviceChoice.parse(settings.device, settings.zluda)
        baseline = None
        if is_source(settings.against):
            baseline = candidate
        elif settings.against:
            baseline = candidate.other_side(settings.against, "--d4r-against")
        narrowing = Narrowing(
            kernels=tuple(filter(None, settings.kernel)),
            frames=Frames.parse(settings.frame) if settings.frame else None,
            shard=Shard.parse(settings.shard) if settings.shard else None,
        )
        rules = Rules(
            strict=settings.strict,
            bless=bless,
            psnr_floor=settings.psnr_floor,
            is_forced=settings.force_update,
            max_slowdown=settings.max_slowdown,
            max_growth=settings.max_growth,
        )
        sets = tuple(switch_sets(settings.switches, settings.root))
        return cls(
            settings=settings,
            candidate=candidate,
            baseline=baseline,
            switch_sets=sets,
            narrowing=narrowing,
            rules=rules,
            targets=_targets(settings, candidate, baseline),
        )

    @cached_property
    def inputs(self) -> "Inputs":
        from pytest_d4r.run.cases import Inputs

        return Inputs(self.settings)

    @cached_property
    def selection(self) -> "Selection":
        from pytest_d4r.run.selection import select

        return select(self.inputs, self.narrowing)

    @property
    def cases(self) -> "list[Case]":
        return self.selection.cases

    @property
    def only_switches(self) -> Switches:
        if len(self.switch_sets) > 1:
            raise UsageError("this command takes one switch set")
        return self.switch_sets[0]


def _targets(
    settings: Options, candidate: DeviceChoice, baseline: DeviceChoice | None
) -> tuple[str, ...]:
    if not settings.compile_only:
        return ()
    targets = tuple(dict.fromkeys(each.strip() for each in settings.compile_only.split(",")))
    if not all(re.fullmatch(r"gfx[0-9a-f]{3,4}", target) for target in targets):
        raise UsageError(
            "--d4r-compile-only takes AMD targets, as in gfx1100,gfx1201, not "
            f"{settings.compile_only!r}"
        )
    for option, side in (("--d4r-device", candidate), ("--d4r-against", baseline)):
        if side and side.name not in ("auto", "zluda"):
            raise UsageError(
                f"{option}={side.name} names a device, and --d4r-compile-only opens none. It "
                "takes only ZLUDA builds."
            )
    if is_source(settings.against):
        raise UsageError(
            f"--d4r-compile-only takes a ZLUDA build as its baseline, not {settings.against}"
        )
    for name in ("native", "texture", "max_slowdown", "frame", "wrap", "install"):
        if getattr(settings, name):
            flag = f"--d4r-{OPTIONS[name].dashed}"
            raise UsageError(f"{flag} has no effect with --d4r-compile-only, which runs no kernel")
    return targets


def _check_combinations(settings: Options, bless: Bless) -> None:
    if settings.max_growth and not (settings.against and settings.compile_only):
        raise UsageError("--d4r-max-growth needs --d4r-compile-only and --d4r-against")
    if 0 < settings.max_growth < 1:
        raise UsageError("--d4r-max-growth takes a ratio of 1 or more, as 1.05 is for 5%")
    if settings.max_slowdown and not settings.against:
        raise UsageError("--d4r-max-slowdown needs a baseline. Name one with --d4r-against.")
    if settings.force_update and bless is Bless.NEVER:
        raise UsageError("--d4r-force-update has no effect without --snapshot-update")
    if settings.prune and (settings.kernel or settings.frame or settings.shard):
        raise UsageError("--d4r-prune needs a run of every launch: drop the options that select")
    if settings.native and settings.texture:
        raise UsageError("give --d4r-texture or --d4r-native, not both")
    if not settings.repeat:
        raise UsageError("--d4r-repeat takes 1 or more")
