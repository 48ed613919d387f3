"""Asks the compiler for the C++ types of variables, since PTX has an array as plain bytes.

It compiles the source once more, apart from the module that runs, with an empty kernel template
whose instance for `decltype(weights)` has that type in its name.
"""

from collections.abc import Sequence
from dataclasses import replace

from pytest_d4r.build.compilers import Source
from pytest_d4r.build.jit import Jit
from pytest_d4r.devices.protocol import DeviceInfo
from pytest_d4r.errors import BuildError, InputError
from pytest_d4r.ptx.names import find_kernel
from pytest_d4r.ptx.syntax import Variable
from pytest_d4r.sources.call.signature import Slot
from pytest_d4r.support.cxx import cxx_name
from pytest_d4r.support.sources import is_cxx

_PROBE = "d4r_type_of"
# A managed variable may stand in `decltype` only in brackets, which makes its type a reference.
_DECLARATIONS = f"""
template <class T> struct d4r_referent;
template <class T> struct d4r_referent<T&> {{ typedef T type; }};
template <class T> __global__ void {_PROBE}() {{}}
"""


class VariableTypes:
    """For one source. It asks about each set of variables once."""

    def __init__(self, source: Source, jit: Jit, device: DeviceInfo) -> None:
        self._source = source
        self._jit = jit
        self._device = device
        self._answers: dict[tuple[str, ...], dict[str, str]] = {}

    def slots(self, variables: Sequence[Variable]) -> list[Slot]:
        untyped = (cxx_name(each.name).name for each in variables if each.type == "b8")
        # A function's static variable, as in `k(int*)::calls`, has no name outside of it.
        names = tuple(name for name in untyped if "(" not in name)
        if names not in self._answers:
            self._answers[names] = self._ask(names)
        spellings = self._answers[names]
        return [Slot(each, spellings.get(cxx_name(each.name).name, "")) for each in variables]

    def _ask(self, names: tuple[str, ...]) -> dict[str, str]:
        source = self._source
        if not names or not is_cxx(source.path):
            return {}
        instances = tuple(f"{_PROBE}<d4r_referent<decltype(({name}))>::type>" for name in names)
        try:
            text = f"{source.read()}\n{_DECLARATIONS}"
            probe = replace(source, text=text, instances=instances, arch="")
            module = self._jit.build(probe, (), self._device).module
        except (BuildError, InputError):  # as for a variable that only --d4r-ptx declares
            return self._ask_singly(names) if len(names) > 1 else {}
        spellings = {}
        for name, instance in zip(names, instances, strict=True):
            spelt = cxx_name(find_kernel(module, instance)).name
            spellings[name] = spelt.removeprefix(f"{_PROBE}<").removesuffix(">").strip()
        return spellings

    def _ask_singly(self, names: tuple[str, ...]) -> dict[str, str]:
        """So that a name that the compiler refuses costs no other its type."""
        spellings: dict[str, str] = {}
        for name in names:
            spellings |= self._ask((name,))
        return spellings
