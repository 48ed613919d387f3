"""How a launch on the emulated GPU can fail."""

from pytest_d4r.errors import DeviceError


class EmulatorError(DeviceError):
    """`lane` is the thread at fault, counted among the waves that ran the instruction."""

    def __init__(self, message: str, lane: int | None = None) -> None:
        super().__init__(message)
        self.lane = lane

    def add_place(self, place: str) -> None:
        self.args = (f"{self.args[0]}, {place}",)


class CodeObjectError(EmulatorError):
    """A code object is damaged, or is for another GPU."""


class IllegalInstruction(EmulatorError):
    """A wave reached bytes that no AMD GPU would run."""


class MemoryFault(EmulatorError):
    """An access lies outside every allocation, or writes to a constant."""


class Trap(EmulatorError):
    """The kernel stopped itself."""


class Hang(EmulatorError):
    """The kernel does not end."""


class TimeLimit(Hang):
    """The kernel ran past its time limit. It may only be too large to emulate."""


class Unjudged(EmulatorError):
    """The emulator does not know what the hardware would do. It says nothing about the code."""

    def __str__(self) -> str:
        return f"unjudged: {super().__str__()}"
