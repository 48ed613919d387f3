"""The calls that start kernels, read into one form."""

from dataclasses import dataclass

from pytest_d4r.intercept.channel import DriverCall, Process, low_half
from pytest_d4r.intercept.driver import NotFollowed
from pytest_d4r.model.relocation import WORD
from pytest_d4r.support import limits
from pytest_d4r.support.counts import counted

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
