"""`d4r capture` from start to end, and what it tells the user."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pytest_d4r.errors import UsageError
from pytest_d4r.intercept.checking import check_launches
from pytest_d4r.intercept.driver import LaunchSite
from pytest_d4r.intercept.follower import follow
from pytest_d4r.intercept.library import hook_library
from pytest_d4r.intercept.program import ProgramExit, run_program
from pytest_d4r.intercept.recorder import MEGABYTE, NOT_REPLAYED, Kept, Recorder, Wanted
from pytest_d4r.intercept.signature import short_name
from pytest_d4r.report.text import printable
from pytest_d4r.sources.capture.store import PACK_NAME
from pytest_d4r.sources.pack.writer import PackWriter
from pytest_d4r.support import progress
from pytest_d4r.support.commands import command_line
from pytest_d4r.support.counts import agreeing, counted
from pytest_d4r.support.files import cannot_write
from pytest_d4r.support.tables import listing

_MARKS_SHOWN = 10


def capture_program(folder: Path, command: Sequence[str], wanted: Wanted) -> int:
    """Returns the program's exit status. All that we say goes to standard error."""
    library = hook_library()
    name = printable(Path(command[0]).name)
    with _recording(folder, wanted, name) as recorder:
        ending = run_program(command, library, lambda process: follow(process, recorder))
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
    search = ["d4r", "bisect", "instruction", f"--capture={folder}"]
    search += ["--good=cpu", f"--bad={origin.library}"]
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
