"""The captures that ship with pytest-d4r, and the list of those that upstream ZLUDA fails."""

from pathlib import Path

from pytest_d4r.errors import UsageError

UPSTREAM = "upstream-zluda"
_PACKAGE = Path(__file__).parents[1]
# A wheel has a copy of the checkout's `captures/`.
_PLACES = (_PACKAGE / "shipped", _PACKAGE.parent / "captures")


def upstream_failures() -> Path:
    installed = _PLACES[0] / f"{UPSTREAM}.toml"
    return installed if installed.is_file() else _PACKAGE.parent / "suites" / installed.name


def is_installed(path: Path) -> bool:
    return path.is_relative_to(_PLACES[0])


def shipped_suites() -> dict[str, Path]:
    folder = next((place for place in _PLACES if place.is_dir()), _PLACES[0])
    return {path.parent.name: path.parent for path in sorted(folder.glob("*/*.d4rpack"))}


def suite_path(name: str) -> Path:
    suites = shipped_suites()
    if name not in suites:
        raise UsageError(f"no suite is called {name!r}. These ship: {', '.join(suites) or 'none'}")
    return suites[name]
