"""Follows one process from its first call of the driver to its end.

Each call that starts a kernel is read into one form, and a chosen launch is copied before and after
it runs. All other calls only keep the `ProgramState` up to date.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, replace

from pytest_d4r.errors import InputError
from pytest_d4r.intercept.driver import (
    DriverCall,
    Gone,
    NotFollowed,
    Process,
    RemoteDriver,
    error_name,
    low_half,
)
from pytest_d4r.intercept.kernel_facts import kernel_facts
from pytest_d4r.intercept.modules import KnownKernel, lowered, trimmed
from pytest_d4r.intercept.recorder import Recorder
from pytest_d4r.intercept.snapshot import Scene, Snapshot, TooLarge
from pytest_d4r.intercept.state import ProgramState
from pytest_d4r.model import Launch
from pytest_d4r.model.relocation import WORD
from pytest_d4r.sources.capture.recording import bare_launch
from pytest_d4r.support import limits
from pytest_d4r.support.text import counted

_CONFIGURATION = "<7I4x8xQI"  # CUlaunchConfig, but for its stream
_ATTRIBUTE_BYTES = 72
_COOPERATIVE = 2
_CLUSTER = 4
_BUFFER_POINTER = 1
_BUFFER_SIZE = 2

_IS_COOPERATIVE = "it is a cooperative launch, which a capture cannot hold"
_IS_OLD = "it was started by {}, which is not followed"
UNFOLLOWED = {
    "cuGraphLaunch": "it is the launch of a graph, whose kernels are not followed",
    "cuLaunchCooperativeKernelMultiDevice": _IS_COOPERATIVE,
}
_OLD_CALLS = ("cuLaunch", "cuLaunchGrid", "cuLaunchGridAsync")
LAUNCH_CALLS = {
    "cuLaunchKernel",
    "cuLaunchKernelEx",
    "cuLaunchCooperativeKernel",
    *_OLD_CALLS,
    *UNFOLLOWED,
}


@dataclass(frozen=True)
class AskedLaunch:
    function: int | None  # None where the call names no single kernel
    grid: tuple[int, int, int] = (1, 1, 1)
    block: tuple[int, int, int] = (1, 1, 1)
    shared_bytes: int = 0
    parameters: int = 0  # the addresses of `kernelParams` and of `extra`
    extra: int = 0
    obstacle: str = ""  # why it cannot be followed

    def arguments(self, process: Process, layout: list[tuple[int, int]]) -> bytes:
        """Packed as the kernel's parameters are laid out."""
        if not layout:
            return b""
        if not self.parameters:
            return self._packed(process, sum(layout[-1]))
        places = process.unpack(f"<{len(layout)}Q", self.parameters)
        packed = b""
        for place, (offset, size) in zip(places, layout, strict=True):
            if not place:
                raise NotFollowed("one of its arguments is missing")
            packed = packed.ljust(offset, b"\0") + process.read(place, size)
        return packed

    def _packed(self, process: Process, needed: int) -> bytes:
        options = {}
        place = self.extra
        while place and (key := process.word(place)):
            options[key] = process.word(place + WORD)
            place += 2 * WORD
        if not (options.get(_BUFFER_POINTER) and options.get(_BUFFER_SIZE)):
            raise NotFollowed("it was given no arguments")
        given = min(process.word(options[_BUFFER_SIZE]), limits.ARGUMENT_BYTES)
        if given < needed:
            raise NotFollowed(
                f"it was given {counted(given, 'byte')} of arguments, and takes {needed}"
            )
        return process.read(options[_BUFFER_POINTER], needed)


def read_request(process: Process, call: DriverCall) -> AskedLaunch:
    if call.name in UNFOLLOWED:
        return AskedLaunch(None, obstacle=UNFOLLOWED[call.name])
    if call.name in _OLD_CALLS:
        return AskedLaunch(call.arguments[0], obstacle=_IS_OLD.format(call.name))
    if call.name == "cuLaunchKernelEx":
        configuration, function, parameters, extra = call.arguments[:4]
        *sizes, attributes, count = process.unpack(_CONFIGURATION, configuration)
        obstacle = _obstacle(process, attributes, count)
    else:
        function = call.arguments[0]
        sizes = [low_half(word) for word in call.arguments[1:8]]
        parameters, extra = call.arguments[9:11]
        obstacle = _IS_COOPERATIVE if call.name == "cuLaunchCooperativeKernel" else ""
    return AskedLaunch(
        function=function,
        grid=(sizes[0], sizes[1], sizes[2]),
        block=(sizes[3], sizes[4], sizes[5]),
        shared_bytes=sizes[6],
        parameters=parameters,
        extra=extra,
        obstacle=obstacle,
    )


def _obstacle(process: Process, attributes: int, count: int) -> str:
    """Other attributes change when and how fast a kernel runs, but not what it computes."""
    for index in range(count):
        kind, *values = process.unpack("<I4x3I", attributes + index * _ATTRIBUTE_BYTES)
        if kind == _COOPERATIVE and values[0]:
            return _IS_COOPERATIVE
        if kind == _CLUSTER and max(values) > 1:
            return "it runs in clusters of blocks, which a capture cannot hold"
    return ""


_UNKNOWN = KnownKernel("unknown", None)


def follow(process: Process, recorder: Recorder) -> None:
    state = ProgramState(process)
    scene = None
    with suppress(Gone):
        for call in process.calls():
            if call.name not in LAUNCH_CALLS:
                if recorder.is_taking:
                    state.follow(call)
            elif recorder.is_taking:
                scene = scene or Scene(process, RemoteDriver(process, call.function), state)
                _on_launch(scene, call, recorder)
            else:
                recorder.choose(call.name)  # which only counts it


def _on_launch(scene: Scene, call: DriverCall, recorder: Recorder) -> None:
    request = read_request(scene.process, call)
    kernel = KnownKernel(call.name, None)
    if request.function is not None:
        kernel = scene.state.kernels.get(request.function) or _enumerated(scene, request.function)
    sequence = recorder.choose(kernel.name)
    if sequence is None:
        return
    launch = replace(bare_launch(sequence, kernel.name), grid=request.grid, block=request.block)
    origin = scene.driver.origin()
    try:
        snapshot, launch = _prepare(scene, request, kernel, launch, recorder.room)
        seconds = _run(scene)
        launch = snapshot.after(launch)
    except TooLarge as error:
        recorder.leave_out(launch, origin, error.needed)
    except (NotFollowed, InputError) as error:
        recorder.keep(replace(launch, unproven=str(error)), origin)
    except Gone:
        recorder.keep(replace(launch, unproven="the program ended during this launch"), origin)
        raise
    else:
        recorder.keep(launch, origin, seconds)


def _enumerated(scene: Scene, function: int) -> KnownKernel:
    """A kernel that the program did not ask for by name."""
    if scene.driver.origin().is_zluda:  # it cannot say, and a debug build aborts when asked
        return _UNKNOWN
    for get_name, get_owner in (
        ("cuFuncGetName", "cuFuncGetModule"),
        ("cuKernelGetName", "cuKernelGetLibrary"),
    ):
        if name := scene.driver.ask(get_name, "<Q", function):
            text = scene.process.string(name[0]).decode(errors="replace")
            owner = scene.driver.ask(get_owner, "<Q", function)
            return KnownKernel(text, scene.state.loaded.get(owner[0]) if owner else None)
    return _UNKNOWN


def _prepare(
    scene: Scene, request: AskedLaunch, kernel: KnownKernel, launch: Launch, room: int
) -> tuple[Snapshot, Launch]:
    if request.obstacle:
        raise NotFollowed(request.obstacle)
    if scene.state.graphs_being_recorded:  # waiting for the GPU now would spoil the graph
        raise NotFollowed("it went into a graph, or ran while one was being recorded")
    if not kernel.owner:
        raise NotFollowed("its module was loaded in a way that is not followed")
    origin = scene.driver.origin()
    assert request.function is not None
    taken = kernel.owner.image.module(kernel.name, scene.driver.target_of(request.function))
    module, cuts = trimmed(taken, kernel.name)
    module, lowerings = lowered(module, origin)
    notes = cuts + lowerings
    facts = kernel_facts(module, kernel.name)
    arguments = request.arguments(scene.process, facts.layout)
    # Every stream must be idle, or what is read would not be what the kernel sees.
    if status := scene.driver.synchronize():
        raise NotFollowed(f"earlier work had failed with {error_name(status)}")
    snapshot = Snapshot(scene, kernel.owner, facts, room - len(module.image))
    launch = replace(
        launch, module=module, args=arguments, shared_bytes=request.shared_bytes, notes=notes
    )
    return snapshot, snapshot.before(launch)


def _run(scene: Scene) -> float:
    started = time.monotonic()
    if status := scene.process.proceed():
        raise NotFollowed(f"the driver refused it with {error_name(status)}")
    if status := scene.driver.synchronize():
        raise NotFollowed(f"it failed in the program with {error_name(status)}")
    return time.monotonic() - started
