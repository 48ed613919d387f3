"""Cuts the other kernels out of a very large module.

A library's module can hold thousands of kernels. The program ran one from machine code, but every
replay would compile them all from PTX, which takes many minutes.
"""

from dataclasses import replace
from functools import lru_cache

from pytest_d4r.model import Module
from pytest_d4r.ptx.parser import parse
from pytest_d4r.ptx.syntax import Name
from pytest_d4r.support.counts import agreeing, counted

# A smaller module stays as it is, since a fault can depend on the rest of it.
LARGE_BYTES = 2_000_000
# Debugging information, and launches from the device, name other kernels.
_SIGNS_OF_TIES = (".debug_info", "cudaLaunchDevice", "cudaCDP2LaunchDevice")


@lru_cache(maxsize=256)
def trimmed(module: Module, kernel: str) -> tuple[Module, tuple[str, ...]]:
    """The module to keep, and a note if it was changed. Variables and device functions stay."""
    text = module.ptx
    if len(text) < LARGE_BYTES or any(sign in text for sign in _SIGNS_OF_TIES):
        return module, ()
    parsed = parse(module)
    needed = {kernel}
    for variable in parsed.scope.variables.values():
        needed |= {value.text for value in variable.initializer if isinstance(value, Name)}
    others = [parsed.functions[name] for name in parsed.entries if name not in needed]
    if not others:
        return module, ()
    pieces = []
    position = 0
    for other in sorted(others, key=lambda function: function.start):
        assert other.body_span
        pieces.append(text[position : other.start])
        position = other.body_span[1] + len("}")
    pieces.append(text[position:])
    cut = f"{counted(len(others), 'other kernel')} {agreeing(len(others), 'was', 'were')} cut"
    note = f"{cut} from its module of {len(text) / 1e6:.0f} MB"
    return replace(module, ptx="".join(pieces)), (note,)
