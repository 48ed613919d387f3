"""Follows one process from its first call of the driver to its end."""

import time
from contextlib import suppress
from dataclasses import replace

from pytest_d4r.errors import InputError
from pytest_d4r.intercept.channel import DriverCall, Gone, Process
from pytest_d4r.intercept.driver import NotFollowed, RemoteDriver, error_name
from pytest_d4r.intercept.kernel_facts import kernel_facts
from pytest_d4r.intercept.modules import KnownKernel
from pytest_d4r.intercept.recorder import Recorder
from pytest_d4r.intercept.requests import LAUNCH_CALLS, AskedLaunch, read_request
from pytest_d4r.intercept.snapshot import Scene, Snapshot, TooLarge
from pytest_d4r.intercept.state import ProgramState
from pytest_d4r.intercept.targets import lowered
from pytest_d4r.intercept.trimming import trimmed
from pytest_d4r.model import Launch
from pytest_d4r.sources.capture.recording import bare_launch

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
    module, cuts = trimmed(kernel.owner.image.module(kernel.name, origin), kernel.name)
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
