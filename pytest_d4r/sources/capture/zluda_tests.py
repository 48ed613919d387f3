"""The PTX tests of a ZLUDA checkout, read in place. Their inputs and answers are in `mod.rs`."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pytest_d4r.errors import InputError, UnprovenError
from pytest_d4r.model import ELEMENTS, Array, Blob, Launch, Module, Region, Tolerance
from pytest_d4r.model.builder import LaunchBuilder
from pytest_d4r.model.relocation import WORD
from pytest_d4r.ptx.parser import parse
from pytest_d4r.sources.capture.rust_arrays import read_array
from pytest_d4r.support.text import read_text

_PLACE = Path("ptx", "src", "test", "spirv_run")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
# A test with no data checks only the text of the LLVM that ZLUDA makes.
_TEST = re.compile(r"^(test_ptx\w*)!\(\s*(\w+)\s*,(.*?)\);", re.MULTILINE | re.DOTALL)
_ARRAY = re.compile(r"\[([^\[\]]*)\]")
_SHARED_BYTES = 1024


@dataclass(frozen=True)
class _Macro:
    arrays: int  # any input, and then the expected output
    threads: int


_MACROS = {
    "test_ptx": _Macro(arrays=2, threads=1),
    "test_ptx_with_32": _Macro(arrays=2, threads=1),
    "test_ptx_warp": _Macro(arrays=1, threads=64),
}


def tests_folder(path: Path) -> Path | None:
    """If `path` is a checkout of ZLUDA, or its folder of tests."""
    folder = path if path.name == _PLACE.name else path / _PLACE
    return folder if (folder / "mod.rs").is_file() else None


@dataclass(frozen=True)
class ZludaTest:
    folder: Path
    name: str
    macro: str
    data: str

    @property
    def ptx(self) -> Path:
        return self.folder / f"{self.name}.ptx"

    def launch(self, module: Module) -> Launch:
        *inputs, expected = self._arrays()
        builder = LaunchBuilder()
        buffers = []
        for data in inputs:  # ZLUDA does not look at it again, and some kernels work in it
            ignored = (Region(0, data.nbytes, ignored=True),)
            buffers.append(builder.add_buffer(data, name="input", regions=ignored))
        zeros = np.zeros_like(expected)
        output = builder.add_buffer(zeros, name="output", regions=(_region(expected),))
        # With no input, ZLUDA offers the output twice, and a kernel may take either number.
        taken = len(parse(module).entry(self.name).parameters)
        offered = [*buffers, output] if buffers else [output, output]
        for number, buffer in enumerate(offered[:taken]):
            builder.pass_pointer(number * WORD, buffer)
        block = (_MACROS[self.macro].threads, 1, 1)
        launch = builder.build(module, self.name, block=block, shared_bytes=_SHARED_BYTES)
        allocations = (
            replace(each, expected=Blob.of(expected) if each.index == output else each.before)
            for each in launch.allocations
        )
        return replace(launch, allocations=tuple(allocations))

    def _arrays(self) -> list[Array]:
        texts = _ARRAY.findall(self.data)
        try:
            if self.macro not in _MACROS:
                raise ValueError(f"the macro {self.macro}")
            other_text = _ARRAY.sub("", self.data).strip(", \r\n")
            if len(texts) != _MACROS[self.macro].arrays or other_text:
                raise ValueError("data that is not plain arrays")
            return list(map(read_array, texts))
        except ValueError as error:
            raise UnprovenError(
                f"{self.folder / 'mod.rs'}: the test {self.name} has {error}, which is not read "
                "here. Run it with cargo, or list it as a known failure."
            ) from None


def _region(expected: Array) -> Region:
    kind = expected.dtype.kind.replace("i", "s")
    element = ELEMENTS[f"{kind}{8 * expected.itemsize}"]
    # Rust's `==` takes either zero for the other, and so does a tolerance of no steps.
    return Region(0, expected.nbytes, element, tolerance=Tolerance() if element.is_float else None)


def read_tests(folder: Path) -> list[ZludaTest]:
    listing = folder / "mod.rs"
    found = _TEST.findall(_COMMENT.sub("", read_text(listing)))
    if not found:
        raise InputError(f"{listing} has no test_ptx! with data. Is it ZLUDA's?")
    return [
        ZludaTest(folder=folder, name=name, macro=macro, data=data) for macro, name, data in found
    ]
