"""The Python functions that a recipe names, as "file.py:function".

Their files always run from the text as it is now. Python's own bytecode cache goes by a file's size
and its date in whole seconds, so it misses a quick edit. It would also write into the folder.
"""

import inspect
import itertools
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from pytest_d4r.errors import InputError
from pytest_d4r.support.files import user_path
from pytest_d4r.support.schema import Place
from pytest_d4r.support.text import read_text, suggest

_PREFIX = "d4r_recipe_"
_numbers = itertools.count(1)
_loaded: dict[str, dict[Path, ModuleType]] = defaultdict(dict)  # by recipe


@dataclass(frozen=True)
class UserFunction:
    """Its file is run on the first call, so collecting runs no fill or reference."""

    where: Place
    path: Path
    name: str

    @classmethod
    def named(cls, text: str, where: Place) -> "UserFunction":
        file, _, name = text.rpartition(":")
        if not file.lower().endswith(".py"):
            raise where.error('must name a function, as in "checks.py:reference"')
        return cls(where, existing_file(file, where), name)

    def error(self, problem: str) -> InputError:
        return self.where.error(f"{self.path.name}:{self.name} {problem}")

    def __call__(self, *arguments: Any) -> Any:
        function = self._resolve()
        with self._blamed():
            return function(*arguments)

    def call_with(self, offered: Mapping[str, Any]) -> Any:
        """Passes those of `offered` that the function's parameters name."""
        function = self._resolve()
        chosen: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind == parameter.VAR_KEYWORD:
                chosen |= dict(offered)
            elif name in offered:
                chosen[name] = offered[name]
            elif parameter.default is parameter.empty:
                raise self.error(f"takes {name!r}, which is not on offer. {suggest(name, offered)}")
        with self._blamed():
            result = function(**chosen)
            return list(result) if inspect.isgenerator(result) else result

    def _resolve(self) -> Callable[..., Any]:
        with self._blamed():
            found = vars(load_module(self.path, self.where.source))
        functions = {name: value for name, value in found.items() if inspect.isfunction(value)}
        if not callable(function := found.get(self.name)):
            raise self.error(f"does not exist. {suggest(self.name, functions)}")
        return function  # type: ignore[no-any-return]

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """Turns what the user's code raises into an error that names its place in the recipe."""
        try:
            yield
        except (Exception, SystemExit) as error:
            problem = f"raised {error!r}{self._place_of(error)}{self._import_advice(error)}"
            raise self.error(problem) from None

    def _place_of(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        for frame in reversed(frames):
            file = Path(frame.filename)
            if file == self.path:
                return f" at line {frame.lineno}"
            if file.parent == self.path.parent:
                return f" at line {frame.lineno} of {file.name}"
        return ""

    def _import_advice(self, error: BaseException) -> str:
        """On `sys.path`, the files of two recipes would take each other's place."""
        if not (isinstance(error, ModuleNotFoundError) and error.name):
            return ""
        name = error.name.partition(".")[0]
        neighbour = self.path.parent / name
        if not (neighbour.with_suffix(".py").is_file() or neighbour.is_dir()):
            return ""
        return (
            f". A recipe's folder is not on sys.path. Write `from . import {name}` or "
            f"`from .{name} import NAME`."
        )


def existing_file(name: str, where: Place) -> Path:
    folder = Path(where.source).parent
    is_possible = "\0" not in name and len(name) < 255  # asking about any other name can raise
    if is_possible and (path := user_path(name, folder)).is_file():
        return path
    neighbours = [each.name for each in folder.iterdir() if each.is_file()]
    raise where.error(f"there is no file {name!r}. {suggest(name, neighbours)}")


def load_module(path: Path, recipe: str) -> ModuleType:
    """As a package over its folder, so that it can import its neighbours relatively."""
    if path not in _loaded[recipe]:
        if _NeighbourFinder not in sys.meta_path:
            sys.meta_path.insert(0, _NeighbourFinder)
        name = f"{_PREFIX}{next(_numbers)}"
        loader = _TextLoader(name, str(path))
        spec = ModuleSpec(name, loader, origin=str(path))
        spec.has_location = True  # which gives the module its `__file__`
        spec.submodule_search_locations = [str(path.parent)]
        module = module_from_spec(spec)
        sys.modules[name] = module
        loader.exec_module(module)
        _loaded[recipe][path] = module
    return _loaded[recipe][path]


def loaded_files() -> dict[str, Path]:
    """Every Python file that recipes have run, under a name that is the same on any machine."""
    files = {}
    for recipe, modules in _loaded.items():
        packages = {module.__name__ for module in modules.values()}
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in packages and (file := getattr(module, "__file__", None)):
                relative = Path(os.path.relpath(file, Path(recipe).parent)).as_posix()
                files[f"{Path(recipe).name} {relative}"] = Path(file)
    return files


def forget_modules(recipe: str) -> None:
    """One process can read a recipe twice, with an edit to anything that it imports between."""
    _loaded.pop(recipe, None)


class _TextLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(read_text(Path(self.path)), self.path, "exec", dont_inherit=True)


class _NeighbourFinder:
    """It answers only for the packages that `load_module` makes."""

    @staticmethod
    def find_spec(
        fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (path and fullname.startswith(_PREFIX)):
            return None
        for folder in path:
            sys.path_importer_cache.pop(folder, None)  # it remembers the folder's listing
        spec = PathFinder.find_spec(fullname, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _TextLoader(fullname, spec.loader.path)
        return spec
