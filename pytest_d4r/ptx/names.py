"""Kernels and variables by the names that their authors gave them in C++."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from pytest_d4r.errors import InputError
from pytest_d4r.model import Module
from pytest_d4r.ptx.parser import entry_names
from pytest_d4r.support.cxx import cxx_name
from pytest_d4r.support.text import listing, suggest

# The demangler writes `256u` and `(unsigned char)3` where a person writes the bare number.
# A name is matched first, and kept whole.
_LITERAL_TYPE = re.compile(r"([A-Za-z_]\w*+)|(\d++)(?:u?l{0,2}\b)?|\([\w ]++\)(?=-?\d)")
_INSTANCE_NOTE = re.compile(r"^// d4r: (.+) is (\S+)$", re.MULTILINE)


def matching(wanted: str, symbols: Collection[str]) -> list[str]:
    """The symbols that `wanted` names. A template's bare name stands for all its instances."""
    if wanted in symbols:
        return [wanted]
    asked = cxx_name(wanted)
    found = [each for each in symbols if _key(cxx_name(each).name) == _key(asked.name)]
    if not found and not asked.is_instance:
        found = [each for each in symbols if cxx_name(each).template == asked.name]
    if asked.parameters is None:
        return found
    parameters = list(map(_key, asked.parameters))
    return [
        each for each in found if list(map(_key, cxx_name(each).parameters or ())) == parameters
    ]


def _key(text: str) -> str:
    """Equal for the usual spellings of one name or type."""
    # Only inside brackets: a kernel may well be called `copy4u`.
    head, bracket, rest = text.partition("<")
    text = head + bracket + _LITERAL_TYPE.sub(r"\1\2", rest)
    text = re.sub(r"^const ([\w: ]+)", r"\1 const", text)
    return "".join(text.split())


def instance_note(name: str, symbol: str) -> str:
    """A comment for a module. Only a compiler can see through typedefs and default arguments."""
    return f"// d4r: {name} is {symbol}\n"


@lru_cache(maxsize=256)
def kernels_named(module: Module, wanted: str) -> tuple[str, ...]:
    entries = _entries(module)
    if wanted not in entries:
        noted = dict(_INSTANCE_NOTE.findall(module.ptx)).get(wanted)
        if noted and noted in entries:
            return (noted,)
    return tuple(matching(wanted, entries))


@lru_cache(maxsize=16)
def _entries(module: Module) -> dict[str, None]:
    return dict.fromkeys(entry_names(module.ptx))


def find_kernel(module: Module, wanted: str) -> str:
    """Its name in the PTX."""
    found = kernels_named(module, wanted)
    return only_one(wanted, found, symbols=_entries(module), origin=module.origin)


def only_one(
    wanted: str, found: Collection[str], symbols: Iterable[str], origin: str, noun: str = "kernel"
) -> str:
    if len(found) == 1:
        return next(iter(found))
    if found:
        choices = listing([cxx_name(each).signature for each in found])
        raise InputError(f"{origin} has several {noun}s named {wanted!r}. Choose from: {choices}.")
    hint = suggest(wanted, {cxx_name(each).name for each in symbols})
    raise InputError(f"{origin} has no {noun} named {wanted!r}. {hint}")


def instances_among(kernels: Iterable[str]) -> tuple[str, ...]:
    """What a compiler must be told to instantiate, so that its module has these kernels."""
    names = (cxx_name(each) for each in kernels)
    return tuple(dict.fromkeys(each.name for each in names if each.is_instance))
