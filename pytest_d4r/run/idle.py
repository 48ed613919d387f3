"""Options that the chosen devices would pass over, so that something else would be tested."""

from collections.abc import Sequence

from pytest_d4r.errors import UsageError
from pytest_d4r.run.device import Side
from pytest_d4r.run.options import OPTIONS, Options
from pytest_d4r.zluda.switches import NATIVE_DIR, PREFIX

_ONLY_FOR_ZLUDA = ("zluda", "install", "rocm", "cache_home")


def refuse_idle_options(
    settings: Options, sides: Sequence[Side], *, needs_build: bool = False
) -> None:
    """`sides` starts with the candidate. With `needs_build`, a test may ask for `d4r_zluda`."""
    candidate = sides[0]
    idle = []
    if not (needs_build or settings.texture):
        if not any(side.zluda for side in sides):
            idle += [name for name in _ONLY_FOR_ZLUDA if getattr(settings, name)]
        elif not any(side.zluda and side.choice.build_option == "--d4r-zluda" for side in sides):
            idle += [name for name in ("zluda", "install") if getattr(settings, name)]
    if settings.wrap and not any(side.driver for side in sides):
        idle.append("wrap")
    if not any(_reads_switches(side, candidate) for side in sides):
        idle.append("switches")
    if idle:
        option = OPTIONS[idle[0]]
        raise UsageError(
            f"--d4r-{option.dashed} would have no effect, as the device is {candidate.name} "
            f"({candidate.reason}). Drop one of the two. If they are not both on the command "
            f"line, look for d4r_{option.name} and d4r_device in the ini file and in addopts."
        )


def _reads_switches(side: Side, candidate: Side) -> bool:
    """True too if there are none to read."""
    names = [name for name, _ in candidate.switches.values if name != NATIVE_DIR]
    if side.zluda or not names:
        return True
    # Any other variable may mean something to NVIDIA's driver.
    return bool(side.driver) and side is candidate and not all(n.startswith(PREFIX) for n in names)
