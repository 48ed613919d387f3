"""The closing replay: a launch counts only if it gives the same bits again, somewhere else.

It runs from the pack, in another process and so at other addresses, on the driver and the GPU that
the program used. Whatever the capture missed, such as a disguised pointer, then shows.
"""

import os
from contextlib import closing
from pathlib import Path

import numpy as np

from pytest_d4r.devices.driver.device import DriverDevice, DriverSetup
from pytest_d4r.errors import D4rError
from pytest_d4r.intercept.driver import LaunchSite
from pytest_d4r.intercept.program import without_hook
from pytest_d4r.intercept.recorder import NOT_REPLAYED, Kept, Recorder
from pytest_d4r.model import Launch, Outputs
from pytest_d4r.sources.capture.folder import Capture
from pytest_d4r.sources.capture.launches import read_launch
from pytest_d4r.sources.capture.recording import bare_launch
from pytest_d4r.support.counts import counted
from pytest_d4r.support.digests import file_digest

_COMPILE_SECONDS = 900
# A launch that lost an input may never end. It gets this much, and a multiple of its own time.
_LEAST_SECONDS = 20
_PATIENCE = 20


def check_launches(folder: Path, recorder: Recorder) -> None:
    by_origin: dict[LaunchSite, list[Kept]] = {}
    for kept in recorder.kept:
        if kept.mark == NOT_REPLAYED:
            by_origin.setdefault(kept.origin, []).append(kept)
    store = Capture(folder).store
    for origin, group in by_origin.items():
        with closing(DriverDevice(_setup(origin))) as device:
            refusal = ""
            try:
                info = device.info
            except D4rError as error:
                refusal = f"it could not be replayed, as {origin.library} did not open: {error}"
            if not refusal and origin == recorder.kept[0].origin:
                driver = info.driver or info.digest
                recorder.add_provenance({"architecture": info.architecture, "driver": driver})
            for kept in group:
                try:
                    launch = read_launch(store, kept.folder)
                except D4rError as error:
                    bare = bare_launch(kept.sequence, kept.kernel)
                    recorder.settle(kept, bare, f"a capture cannot hold it: {error}")
                    continue
                recorder.settle(kept, launch, refusal or _replay(device, launch, kept.seconds))


def _setup(origin: LaunchSite) -> DriverSetup:
    """The program's environment chooses the libraries, the GPUs and ZLUDA's switches."""
    theirs = without_hook(dict(origin.environment))
    environment = {name: text for name, text in theirs.items() if not name.startswith("PYTHON")}
    environment |= {name: text for name, text in os.environ.items() if name.startswith("PYTHON")}
    return DriverSetup(
        kind="zluda" if origin.is_zluda else "cuda",
        libraries=(str(origin.library),),
        environment=environment,
        ordinal=origin.ordinal,
        digest=file_digest(origin.library) if origin.is_zluda and origin.library.exists() else "",
        compile_timeout=_COMPILE_SECONDS,
    )


def _replay(device: DriverDevice, launch: Launch, seconds: float) -> str:
    """The launch's mark."""
    try:
        outputs = device.run(launch, timeout=_LEAST_SECONDS + _PATIENCE * seconds)
    except D4rError as error:
        cause = str(error).partition(" --d4r-pad")[0]  # no option lifts a mark
        return f"it failed when it was replayed after the program: {cause}"
    if difference := _difference(launch, outputs):
        return (
            f"it does not reproduce: replayed on the same GPU, it differs in {difference}. Look "
            "for a race, atomics on floats, a clock, or a pointer or handle that was not found"
        )
    return ""


def _difference(launch: Launch, outputs: Outputs) -> str:
    pairs = [
        (f"allocation {each.index}", each.expected, outputs.allocations[each.index])
        for each in launch.allocations
    ]
    pairs += [
        (f"surface {each.offset}", each.expected, outputs.surfaces[each.offset])
        for each in launch.surfaces
    ]
    for name, expected, actual in pairs:
        assert expected is not None
        if count := np.count_nonzero(expected.array != actual[: expected.size]):
            return f"{counted(int(count), 'byte')} of {name}"
    return ""
