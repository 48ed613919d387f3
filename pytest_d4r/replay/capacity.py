"""How many parallel workers the GPUs have room for."""

from contextlib import suppress

from pytest_d4r.capture.folder import find_captures
from pytest_d4r.devices.driver.device import DriverDevice
from pytest_d4r.errors import InputError
from pytest_d4r.replay.devices import OpenDevice
from pytest_d4r.replay.rig import Rig
from pytest_d4r.support.threads import usable_cores

_CONTEXT_BYTES = 768 << 20  # a context, its modules and a launch's images
_USABLE_SHARE = 0.8
_MOST_FOR_EACH_GPU = 8  # copies fill the bus well before this


def worker_count(rig: Rig, device: OpenDevice) -> int | None:
    """None if the device sets no limit."""
    if not isinstance(device.backend, DriverDevice):
        return None
    contexts = len(rig.switch_sets) * (2 if rig.settings.against else 1)
    needed = contexts * (_CONTEXT_BYTES + _largest_launch(rig) + rig.settings.pad)
    fitting = int(_USABLE_SHARE * device.backend.memory_bytes() // needed)
    gpus = 1 if ":" in device.name else device.backend.gpu_count
    return min(usable_cores(), gpus * min(max(fitting, 1), _MOST_FOR_EACH_GPU))


def _largest_launch(rig: Rig) -> int:
    largest = 0
    for capture, entries in (
        found for path in rig.settings.capture for found in find_captures(path)
    ):
        for entry in entries:
            with suppress(InputError):  # its item will report that
                largest = max(
                    largest,
                    sum(size for _, size in capture.manifest(entry.folder).allocations.values()),
                )
    return largest
