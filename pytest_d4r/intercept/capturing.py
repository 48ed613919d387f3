"""`d4r capture` from start to end, and what it tells the user.

It closes with a replay, as a launch counts only if it gives the same bits again. That runs from the
pack, in another process and so at other addresses, on the driver and the GPU that the program used.
Whatever the capture missed, such as a disguised pointer, then shows.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from pytest_d4r.devices.driver.device import DriverDevice, DriverSetup
from pytest_d4r.devices.emulator.hip.environment import GPUS_VARIABLE
from pytest_d4r.errors import D4rError, UsageError
from pytest_d4r.intercept.driver import LaunchSite
from pytest_d4r.intercept.follower import follow
from pytest_d4r.intercept.kernel_facts import short_name
from pytest_d4r.intercept.program import ProgramExit, hook_library, run_program, without_hook
from pytest_d4r.intercept.recorder import MEGABYTE, NOT_REPLAYED, Kept, Recorder, Wanted
from pytest_d4r.model import Launch, Outputs
from pytest_d4r.sources.capture.folder import Capture
from pytest_d4r.sources.capture.own_layout import read_launch
from pytest_d4r.sources.capture.recording import bare_launch
from pytest_d4r.sources.capture.store import PACK_NAME
from pytest_d4r.sources.pack.writer import PackWriter
from pytest_d4r.support import progress
from pytest_d4r.support.digests import file_digest
from pytest_d4r.support.files import cannot_write
from pytest_d4r.support.processes import command_line
from pytest_d4r.support.text import agreeing, counted, listing, printable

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
            if GPUS_VARIABLE in dict(origin.environment) and not origin.is_zluda:
                refusal = f"it ran on {origin.library}, and not on the emulated GPU"
            if not refusal and origin == recorder.kept[0].origin:
                driver = info.driver or info.digest
                architecture = info.recorded_architecture
                recorder.add_provenance({"architecture": architecture, "driver": driver})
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


_MARKS_SHOWN = 10


def capture_program(
    folder: Path,
    command: Sequence[str],
    wanted: Wanted,
    environment: Mapping[str, str] = os.environ,
) -> int:
    """Returns the program's exit status. All that we say goes to standard error."""
    library = hook_library()
    name = printable(Path(command[0]).name)
    with _recording(folder, wanted, name) as recorder:
        ending = run_program(
            command, library, lambda process: follow(process, recorder), environment
        )
        if count := sum(kept.mark == NOT_REPLAYED for kept in recorder.kept):
            _say(f"replaying {counted(count, 'launch')} at other addresses")
            with suppress(KeyboardInterrupt):  # those that are left keep their mark
                check_launches(folder, recorder)
    for line in _summary(folder, recorder, ending):
        _say(line)
    return ending.status


@contextmanager
def _recording(folder: Path, wanted: Wanted, program: str) -> Iterator[Recorder]:
    """Into a new pack, which is removed again if it stays empty."""
    path = folder / PACK_NAME
    is_new = not os.path.lexists(folder)
    try:
        if not is_new and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} is not an empty folder. Name a new one.")
        folder.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
    except OSError as error:
        raise cannot_write(path, error) from None
    with closing(PackWriter(path)) as pack:
        recorder = Recorder(pack, wanted, program)
        try:
            yield recorder
        finally:
            if not recorder.kept:
                with suppress(OSError):
                    path.unlink()
                    if is_new:
                        folder.rmdir()  # unless the program has put something there


def _say(line: str) -> None:
    progress.show(printable(f"d4r: {line}"))


def _summary(folder: Path, recorder: Recorder, ending: ProgramExit) -> Iterator[str]:
    if ending.outliving:
        were = agreeing(ending.outliving, "was", "were")
        yield f"{ending.outliving} of the program's processes outlived it, and {were} let go"
    if recorder.stopped:
        yield f"the capture ended early: {recorder.stopped}"
    if not recorder.kept:
        yield f"nothing was captured: {_why_nothing(recorder, ending)}"
        return
    marked = [kept for kept in recorder.kept if kept.mark]
    yield from _marks(marked)
    size = (folder / PACK_NAME).stat().st_size / MEGABYTE
    yield (
        f"captured {len(recorder.kept):,} of {counted(recorder.seen, 'launch')} in {folder} "
        f"({size:,.1f} MB): {len(recorder.kept) - len(marked):,} reproduced, {len(marked):,} marked"
    )
    if len(marked) < len(recorder.kept):
        yield from _next_steps(folder, recorder.kept[0].origin)


def _next_steps(folder: Path, origin: LaunchSite) -> Iterator[str]:
    replay = ["pytest", f"--d4r-capture={folder}"]
    if not origin.is_zluda:
        yield f"to replay them: {command_line(replay)}"
        return
    # The capture holds ZLUDA's own results, so a replay on that ZLUDA would only agree with itself.
    search = ["d4r", "diagnose", f"--capture={folder}"]
    if gpu := dict(origin.environment).get(GPUS_VARIABLE):  # then the library is a link of ours
        search += [f"--zluda={origin.library.resolve()}", f"--emulate={gpu}"]
    else:
        search += [f"--zluda={origin.library}"]
    yield f"to check ZLUDA's results: {command_line([*replay, '--d4r-device=cpu'])}"
    yield f"to find a wrong instruction: {command_line(search)}"


def _why_nothing(recorder: Recorder, ending: ProgramExit) -> str:
    if not ending.processes:
        return (
            "the program was not seen to use the CUDA driver. If it does, it may be static or "
            "setuid, or clear its environment."
        )
    if not recorder.seen:
        return "the program launched no kernel"
    names = listing(dict.fromkeys(map(short_name, recorder.passed_over)))
    others = f" The kernels that did not match are: {names}" if recorder.passed_over else ""
    return f"the program made {counted(recorder.seen, 'launch')}, and none was kept.{others}"


def _marks(marked: list[Kept]) -> Iterator[str]:
    """One line for the launches of one kernel that have one reason."""
    alike: dict[tuple[str, str], list[int]] = {}
    for kept in marked:
        reason = kept.mark.splitlines()[0]
        alike.setdefault((short_name(kept.kernel), reason), []).append(kept.sequence)
    for (kernel, reason), numbers in list(alike.items())[:_MARKS_SHOWN]:
        more = f" and {len(numbers) - 1:,} more" if len(numbers) > 1 else ""
        yield f"launch {numbers[0]} ({kernel}){more}: {reason}"
    if len(alike) > _MARKS_SHOWN:
        yield "`d4r inspect` lists the other marks"
