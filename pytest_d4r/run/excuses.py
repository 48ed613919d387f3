"""A baseline that cannot run a launch excuses the candidate, so the candidate must not be why."""

from pytest_d4r.devices.self_test import doubles_in_memory
from pytest_d4r.errors import DeviceError, UnprovenError
from pytest_d4r.run.baselines import baseline_launch
from pytest_d4r.run.cases import Case
from pytest_d4r.run.device import Side


def check_excuse(case: Case, candidate: Side, baseline: Side, failure: str) -> None:
    """Raises an `UnprovenError` unless `failure`, the baseline's, is of its own making."""
    try:
        doubles_in_memory(baseline, timeout=0)
    except DeviceError as error:
        raise UnprovenError(
            "the baseline cannot run even a trivial kernel, so its failure excuses nothing. The "
            f"candidate may have hung the GPU. The baseline said: {error}"
        ) from None
    # A recipe takes some of a launch's inputs from earlier launches on the candidate.
    if case.option == "recipe" and _runs_on_own_inputs(case, candidate, baseline):
        raise UnprovenError(
            "the baseline fails only on the inputs that the candidate's earlier launches left, so "
            f"look for the fault in those. The baseline said: {failure}"
        )


def _runs_on_own_inputs(case: Case, candidate: Side, baseline: Side) -> bool:
    try:
        own = case.launch_for(baseline, baseline)
        baseline.run(baseline_launch(case, own, candidate, baseline) or own)
    except DeviceError:
        return False
    return True
