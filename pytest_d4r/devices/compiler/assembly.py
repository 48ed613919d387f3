"""Reads the AMDGPU assembly that LLVM writes: each kernel's code and what it uses."""

import re

from pytest_d4r.model.code import KernelCode

_TARGET = re.compile(r'\.amdgcn_target "[\w-]*--(gfx\w+)')
# A function or a variable runs from its label to its `.size`.
_SYMBOL = re.compile(r'^"?([^\s:"]+)"?:.*?^\s*\.size\s+"?\1"?,', re.MULTILINE | re.DOTALL)
_TYPE = re.compile(r'^\s*\.type\s+"?([^\s,"]+)"?,\s*@\w+', re.MULTILINE)
_REFERENCE = re.compile(
    r'([^\s,@"(]+)"?@(?:rel|gotpcrel|abs)|\.(?:quad|long)\s+([A-Za-z_$][\w$.]*)'
)
_LOCAL_LABEL = re.compile(r"\.L[A-Za-z_]+\d+(?:_\d+)?")
_INSTRUCTION = re.compile(r"^\t[a-z]", re.MULTILINE)
_COMMENT = re.compile(r"[ \t]*;.*")
# Lines that place code in the file, or that only repeat its size.
_LAYOUT = re.compile(r"^\s*(?:\.(?:section|text|size|amdhsa_inst_pref_size)\b.*)?\n", re.MULTILINE)
_NOTE_START = "amdhsa.kernels:"
_NOTE_KEY = re.compile(r"^  [- ] \.(\w+): +'?([^'\n]+)", re.MULTILINE)
_FIGURE_KEYS = {
    "vgprs": ("vgpr_count",),
    "sgprs": ("sgpr_count",),
    "spills": ("vgpr_spill_count", "sgpr_spill_count"),
    "scratch": ("private_segment_fixed_size",),
    "shared": ("group_segment_fixed_size",),
}


def target_of(assembly: str) -> str:
    match = _TARGET.search(assembly)
    return match[1] if match else ""


def read_kernels(assembly: str) -> dict[str, KernelCode]:
    code, _, note = assembly.replace("\r\n", "\n").partition(_NOTE_START)
    symbols = _symbols(code)
    kernels = {}
    for entry in re.split(r"^(?=  - )", note, flags=re.MULTILINE):
        facts = dict(_NOTE_KEY.findall(entry))
        name = facts.get("name")
        if name in symbols:
            text = _renumbered("".join(symbols[each] for each in _reachable(name, symbols)))
            figures = {"instructions": len(_INSTRUCTION.findall(text))}
            for figure, keys in _FIGURE_KEYS.items():
                figures[figure] = sum(int(facts.get(key, 0)) for key in keys)
            kernels[name] = KernelCode(text, figures)
    return kernels


def _symbols(code: str) -> dict[str, str]:
    symbols = {}
    declared = list(_TYPE.finditer(code))
    for match, following in zip(declared, [*declared[1:], None], strict=False):
        block = code[match.end() : following.start() if following else None]
        if found := _SYMBOL.search(block):
            text = found[0].rpartition("\n")[0] + "\n"
            symbols[match[1]] = _LAYOUT.sub("", _COMMENT.sub("", text))
    return symbols


def _reachable(kernel: str, symbols: dict[str, str]) -> list[str]:
    names = [kernel]
    for name in names:  # the list grows as it is read
        text = symbols[name]
        if "@" not in text and ".quad" not in text:
            continue
        for by_code, by_data in _REFERENCE.findall(text):
            other = by_code or by_data
            if other in symbols and other not in names:
                names.append(other)
    return names


def _renumbered(text: str) -> str:
    """LLVM numbers labels through the module, so a change to one kernel would show in the next."""
    numbers: dict[str, int] = {}
    return _LOCAL_LABEL.sub(lambda label: f".L{numbers.setdefault(label[0], len(numbers))}", text)
