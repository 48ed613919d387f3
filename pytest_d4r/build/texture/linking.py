"""Links a rewritten module with helpers in PTX, so that it runs on any device."""

from pathlib import Path

from pytest_d4r.errors import UnprovenError
from pytest_d4r.model import Module
from pytest_d4r.ptx.binaries.modules import read_ptx
from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.rewrite import Editor

_FROM_THE_DRIVER = ("vprintf", "__assertfail", "malloc", "free")


def _definitions_in(path: Path) -> dict[str, str]:
    helpers = ParsedModule(read_ptx(path).ptx, str(path))
    return {
        name: helpers.text[function.start : function.body_span[1] + 1]
        for name, function in helpers.functions.items()
        if function.body_span
    }


def link(edited: Module, own_helpers: Path | None) -> Module:
    """Puts each helper's definition in the place of its declaration."""
    definitions = _definitions_in(Path(__file__).with_name("helpers.ptx"))
    if own_helpers:
        definitions |= _definitions_in(own_helpers)
    editor = Editor(ParsedModule(edited.ptx, edited.origin))
    for name, function in editor.parsed.functions.items():
        if function.body_span or name in _FROM_THE_DRIVER:
            continue
        if name not in definitions:
            raise UnprovenError(
                f"{edited.origin} calls {name}, which has no PTX to check it with. Write it in a "
                "file, and name that as `ptx_helpers` in the recipe."
            )
        declaration_end = edited.ptx.index(";", function.start) + 1
        editor.splice(function.start, declaration_end, definitions[name])
    return Module(editor.text(), edited.origin)
