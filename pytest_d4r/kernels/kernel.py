"""`d4r_kernel(source, name)[grid, block](*arguments)`."""

import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import SupportsIndex, TypeAlias

from pytest_d4r.errors import D4rError, InputError, UsageError
from pytest_d4r.kernels.calls import Call, CallFailed, CallRunner, CallTarget
from pytest_d4r.model import Module, Tolerance
from pytest_d4r.ptx.names import instances_among, matching, only_one
from pytest_d4r.ptx.parser import parse
from pytest_d4r.ptx.syntax import Variable
from pytest_d4r.sources.call.binding import Binding, Dimensions
from pytest_d4r.sources.call.signature import parameter_slots
from pytest_d4r.sources.call.sources import locate
from pytest_d4r.sources.call.values import Value
from pytest_d4r.sources.call.watching import Watch
from pytest_d4r.sources.capture.d4r_layout import check_shape
from pytest_d4r.sources.recipe.variables import module_variables
from pytest_d4r.support.cxx import cxx_name
from pytest_d4r.support.files import user_path
from pytest_d4r.support.text import counted, printable

Extent: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Configuration: TypeAlias = (
    tuple[Extent, Extent]
    | tuple[Extent, Extent, int | None]
    | tuple[Extent, Extent, int | None, int]
)


@dataclass(frozen=True)
class _Shape:
    grid: Dimensions
    block: Dimensions
    shared_bytes: int


class Kernel:
    """Each call starts from the module as it was loaded, with `symbols` set as they are then."""

    def __init__(
        self,
        runner: CallRunner,
        target: CallTarget,
        symbols: Mapping[str, Value],
        tolerance: Tolerance | None,
        scratch: Iterable[str],
    ) -> None:
        self._runner = runner
        self._target = target
        self._tolerance = tolerance
        self._slots = parameter_slots(parse(target.module).entry(target.symbol))
        variables = target.types.slots([_variable(target.module, name) for name in symbols])
        self._variables = list(zip(variables, symbols.values(), strict=True))
        self._watch = Watch(target.types, tolerance, frozenset(scratch))

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    @property
    def name(self) -> str:
        return cxx_name(self._target.symbol).name

    @property
    def ptx(self) -> str:
        return self._target.module.ptx

    def __getitem__(self, configuration: Configuration) -> Callable[..., Call]:
        """`[grid, block]`, or `[grid, block, 0, shared_bytes]` with Numba's stream between."""
        __tracebackhide__ = True
        try:
            return partial(self._call, _shape(configuration, self.name))
        except D4rError as error:
            raise _bare(error) from None

    def __call__(self, *arguments: Value) -> Call:
        __tracebackhide__ = True
        raise UsageError(f"give {self.name} a grid and a block first: kernel[grid, block](...)")

    def _call(self, shape: _Shape, *arguments: Value) -> Call:
        __tracebackhide__ = True
        try:
            return self._run(shape, arguments)
        except D4rError as error:
            raise _bare(error) from None
        except CallFailed as error:
            raise error.with_traceback(None) from None

    def _run(self, shape: _Shape, arguments: Sequence[Value]) -> Call:
        if len(arguments) != len(self._slots):
            raise UsageError(
                f"{self.name}({', '.join(map(str, self._slots))}) takes "
                f"{counted(len(self._slots), 'argument')}, and was given {len(arguments)}"
            )
        binding = Binding(self._tolerance)
        binding.pass_arguments(self._slots, arguments)
        for slot, value in self._variables:
            binding.set_variable(slot, value)
        target = self._target
        launch = binding.build(
            target.module,
            target.symbol,
            grid=shape.grid,
            block=shape.block,
            shared_bytes=shape.shared_bytes,
        )
        call = self._runner.run(target, launch, self._watch)
        binding.update_arrays(launch, call.outputs)
        return call


class KernelFactory:
    """What the `d4r_kernel` fixture gives."""

    def __init__(self, runner: CallRunner) -> None:
        self._runner = runner

    def __repr__(self) -> str:
        return "d4r_kernel"

    def __call__(
        self,
        source: str | PathLike[str],
        name: str,
        *,
        symbols: Mapping[str, Value] | None = None,
        tolerance: Tolerance | None = None,
        scratch: Iterable[str] = (),
        defines: Mapping[str, str | int | float] | None = None,
        includes: Iterable[str | PathLike[str]] = (),
        flags: Iterable[str] = (),
    ) -> Kernel:
        """Paths are relative to the calling file.

        Against a baseline, floats may differ by `tolerance`, and variables in `scratch` at will.
        """
        __tracebackhide__ = True
        caller = sys._getframe(1).f_globals.get("__file__")
        folder = Path(caller).absolute().parent if caller else Path.cwd()
        try:
            _check_options(tolerance, lists=(scratch, includes, flags))
            located = replace(
                locate(source, folder),
                defines=tuple((key, _macro_text(value)) for key, value in (defines or {}).items()),
                includes=tuple(user_path(str(each), folder) for each in includes),
                flags=tuple(flags),
                instances=instances_among([name]),
            )
            target = self._runner.target(located, name)
            return Kernel(self._runner, target, symbols or {}, tolerance, scratch)
        except D4rError as error:
            raise _bare(error) from None


def _macro_text(value: str | int | float) -> str:
    """C++ does not know Python's `True`."""
    return str(int(value)) if isinstance(value, bool) else str(value)


def _bare(error: D4rError) -> D4rError:
    """pytest then shows the test's line and the message, and none of our frames."""
    error.args = (printable(str(error)),)
    return error.with_traceback(None)


def _check_options(tolerance: object, lists: Iterable[object]) -> None:
    if any(isinstance(each, str | PathLike) for each in lists):
        raise UsageError("`scratch`, `includes` and `flags` each take a list")
    if tolerance is None:
        return
    if not isinstance(tolerance, Tolerance):
        raise UsageError("`tolerance` takes a Tolerance of pytest_d4r.kernels: Tolerance(ulp=1)")
    if not all(0 <= each < float("inf") for each in (tolerance.abs, tolerance.rel, tolerance.ulp)):
        raise UsageError(f"{tolerance} must be finite and not negative")


def _variable(module: Module, name: str) -> Variable:
    declared = module_variables(module)
    return declared[only_one(name, matching(name, declared), declared, module.origin, "variable")]


def _shape(configuration: object, name: str) -> _Shape:
    if not (isinstance(configuration, tuple) and 2 <= len(configuration) <= 4):
        raise _malformed(configuration, name)
    grid, block, stream, shared = (*configuration, 0, 0)[:4]  # the last two are 0 if left out
    if stream:
        raise UsageError(
            f"the third value is a stream, as in Numba, and must be 0. For shared memory, write "
            f"{name}[grid, block, 0, {stream!r}]"
        )
    try:
        shape = _Shape(_dimensions(grid), _dimensions(block), operator.index(shared))
    except (TypeError, ValueError):
        raise _malformed(configuration, name) from None
    if min(*shape.grid, *shape.block, shape.shared_bytes) < 0:
        raise _malformed(configuration, name)
    try:
        check_shape(shape.grid, shape.block, shape.shared_bytes, name)
    except InputError as error:
        raise UsageError(str(error)) from None
    return shape


def _malformed(configuration: object, name: str) -> UsageError:
    return UsageError(
        f"write {name}[grid, block], where each is a whole number or up to three of them, "
        f"and not [{configuration!r}]"
    )


def _dimensions(extent: Extent) -> Dimensions:
    given = extent if isinstance(extent, Sequence) else [extent]
    if not 1 <= len(given) <= 3:
        raise ValueError
    x, y, z = (*map(operator.index, given), 1, 1)[:3]
    return x, y, z
