"""How many parallel workers the GPUs have room for."""

from contextlib import suppress

from pytest_d4r.errors import InputError
from pytest_d4r.run.device import Side
from pytest_d4r.run.plan import Plan
from pytest_d4r.sources.capture.folder import find_captures
from pytest_d4r.sources.capture.zluda_tests import tests_folder
from pytest_d4r.support.threads import usable_cores

_CONTEXT_BYTES = 768 << 20  # a context, its modules and a launch's images
_USABLE_SHARE = 0.8
_MOST_FOR_EACH_GPU = 8  # copies fill the bus well before this


def worker_count(plan: Plan, device: Side) -> int | None:
    """None if the device sets no limit."""
    if not device.driver:
        return None
    contexts = len(plan.switch_sets) * (2 if plan.baseline else 1)
    needed = contexts * (_CONTEXT_BYTES + _largest_launch(plan) + plan.settings.pad)
    fitting = int(_USABLE_SHARE * device.driver.memory_bytes() // needed)
    gpus = device.driver.gpu_count
    return min(usable_cores(), gpus * min(max(fitting, 1), _MOST_FOR_EACH_GPU))


def _largest_launch(plan: Plan) -> int:
    largest = 0
    for path in plan.settings.capture:
        if tests_folder(path):  # ZLUDA's own tests hold a few bytes each
            continue
        for capture, entries in find_captures(path):
            for entry in entries:
                with suppress(InputError):  # its item will report that
                    largest = max(largest, sum(capture.allocation_sizes(entry).values()))
    return largest
