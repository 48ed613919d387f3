"""From an examination and its verdict to the plain `Result` that reports are made of."""

from dataclasses import replace
from statistics import median

from pytest_d4r.judge.envelopes import changed_limits
from pytest_d4r.judge.evidence import Evidence
from pytest_d4r.judge.known_failures import pin_of, pin_to_plain
from pytest_d4r.judge.movement import movement_results
from pytest_d4r.judge.outcome import Verdict
from pytest_d4r.judge.outputs import TYPE_IN_TOML, output_results
from pytest_d4r.judge.result import Result
from pytest_d4r.judge.words import FAILING_STATES
from pytest_d4r.model import Launch
from pytest_d4r.run.cases import CALL
from pytest_d4r.run.examination import Examination
from pytest_d4r.run.options import Options
from pytest_d4r.run.rerun import rerun_command
from pytest_d4r.run.supplies import used_supplies
from pytest_d4r.sources.capture.facts import Ignore

# How to give a type to bytes that have none.
_TYPE_A_CALL = "pass it as an array of numbers, and a variable as such an array in `symbols`"


def result_of(examination: Examination, verdict: Verdict | None, test: str = "") -> Result:
    """With no verdict, it holds what the steps so far have shown. It takes no further step."""
    case = examination.case
    device = examination.device
    settings = examination.session.plan.settings
    taken = vars(examination)  # a cached property is in here only once its step was taken
    result = Result(
        id=case.id,
        source=str(case.source),
        kernel=case.kernel,
        sequence=case.sequence,
        profile=device.profile,
        rerun=rerun_command(case, device, settings, test),
        notes=examination.notes,
        envelope=examination.envelope_name,
        is_native=bool(device.override(case.kernel)),
    )
    if launch := taken.get("launch"):
        result = replace(
            result,
            offsets=offset_options(launch, settings, is_captured=case.is_captured),
            supplies=_supplies(examination, launch),
        )
    how_to_type = _TYPE_A_CALL if case.option == CALL else TYPE_IN_TOML
    if replayed := taken.get("replayed"):
        result = replace(
            result,
            notes=replayed.notes + result.notes,
            outputs=output_results(replayed.comparison, how_to_type),
            compile_seconds=replayed.compile_seconds,
            kernel_seconds=replayed.kernel_seconds,
        )
    if verdict:
        evidence = examination.evidence
        result = _with_baseline(with_verdict(result, evidence, verdict), evidence, how_to_type)
    if times := examination.kernel_times:
        result = replace(result, kernel_seconds=min(times), median_kernel_seconds=median(times))
    return result


def _supplies(examination: Examination, launch: Launch) -> tuple[str, ...]:
    session = examination.session
    case = examination.case
    keys = [*case.supplies(), *used_supplies(session.plan.inputs, launch)]
    if case.option == CALL:
        keys += ["compiler", "arch"]
    if session.plan.settings.dll and examination.has_a_zluda_side:
        keys.append("dll")
    return tuple(dict.fromkeys(keys))


def with_verdict(result: Result, evidence: Evidence, verdict: Verdict) -> Result:
    return replace(
        result,
        verdict=verdict.outcome.value,
        state=verdict.state.value,
        direction=verdict.direction.value if verdict.direction else "",
        tag=verdict.tag,
        reasons=tuple(map(str, verdict.reasons)),
        notes=result.notes + verdict.notes,
        pin=pin_to_plain(pin_of(evidence)) if verdict.state in FAILING_STATES else None,
        limits=changed_limits(evidence.envelope, verdict.blessed) if verdict.blessed else (),
    )


def _with_baseline(result: Result, evidence: Evidence, how_to_type: str) -> Result:
    baseline = evidence.baseline
    if not (baseline and baseline.comparison):
        return result
    return replace(
        result,
        baseline_outputs=output_results(baseline.comparison, how_to_type),
        movements=movement_results(baseline.movements),
        kernel_seconds=evidence.kernel_seconds,
        baseline_kernel_seconds=baseline.kernel_seconds,
    )


def offset_options(
    launch: Launch, settings: Options, *, is_captured: bool = True
) -> tuple[str, ...]:
    """The --d4r-ignore and --d4r-tex options that apply to this launch."""
    pointers = {pointer.offset for pointer in launch.pointers}
    channels = {offset: s.shape.channels for s in launch.surfaces for offset in s.offsets}
    textures = {offset for texture in launch.textures for offset in texture.offsets}
    used = []
    for text in settings.ignore:
        ignore = Ignore.parse(text)
        assert ignore, "the inputs were checked"
        names_pointer = ignore.channel is None and ignore.offset in pointers
        if names_pointer or (ignore.channel or 0) < channels.get(ignore.offset, 0):
            used.append(f"--d4r-ignore={text}")
    if is_captured:  # a recipe or a call keeps its own textures
        supplied = (text.partition("=")[0] for text in settings.tex)
        used += [f"--d4r-tex={offset}" for offset in supplied if int(offset) in textures]
    return tuple(used)
