"""Running a recipe's Python files, always from their text as it is now.

Python's own bytecode cache goes by a file's size and its date in whole seconds, so it misses a
quick edit. It would also write into the recipe's folder.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from pytest_d4r.support.text import read_text

_PREFIX = "d4r_recipe_"
_numbers = itertools.count(1)
_loaded: dict[str, dict[Path, ModuleType]] = defaultdict(dict)  # by recipe


def load_module(path: Path, recipe: str) -> ModuleType:
    """As a package over its folder, so that it can import its neighbours relatively."""
    if path not in _loaded[recipe]:
        if _NeighbourFinder not in sys.meta_path:
            sys.meta_path.insert(0, _NeighbourFinder)
        module = ModuleType(f"{_PREFIX}{next(_numbers)}")
        module.__file__ = str(path)
        module.__path__ = [str(path.parent)]
        module.__package__ = module.__name__
        sys.modules[module.__name__] = module
        exec(compile(read_text(path), path, "exec"), vars(module))
        _loaded[recipe][path] = module
    return _loaded[recipe][path]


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
