"""Links a rewritten module with helpers in PTX, so that it runs on any device."""

from pathlib import Path

from pytest_d4r.binaries.modules import read_ptx
from pytest_d4r.errors import UnprovenError
from pytest_d4r.launch import Module
from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.rewrite import Editor

_FROM_THE_DRIVER = ("vprintf", "__assertfail", "malloc", "free")


def link(edited: Module, own_helpers: Path | None) -> Module:
    definitions = {}
    for path in filter(None, (Path(__file__).with_name("helpers.ptx"), own_helpers)):
        helpers = ParsedModule(read_ptx(path).ptx, str(path))
        for name, function in helpers.functions.items():
            if function.body_span:
                definitions[name] = helpers.text[function.start : function.body_span[1] + 1]
    editor = Editor(ParsedModule(edited.ptx, edited.origin))
    for name, function in editor.parsed.functions.items():
        if function.body_span or name in _FROM_THE_DRIVER:
            continue
        if name not in definitions:
            raise UnprovenError(
                f"{edited.origin} calls {name}, which has no PTX to check it with. Write it in a "
                "file, and name that as `ptx_helpers` in the recipe."
            )
        editor.splice(function.start, edited.ptx.index(";", function.start) + 1, definitions[name])
    return Module(editor.text(), edited.origin)
