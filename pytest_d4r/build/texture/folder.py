"""A folder of native objects, with the list and the `build-info.json` that d4r's tools read."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pytest_d4r.binaries.amdgpu import read_code_object
from pytest_d4r.build.texture.recipe import TextureRecipe
from pytest_d4r.errors import BuildError, InputError
from pytest_d4r.support.digests import file_sha256
from pytest_d4r.support.files import write_atomic
from pytest_d4r.support.tables import Table
from pytest_d4r.zluda.overrides import KERNEL_LIST, read_kernel_list

_INFO_NAME = "build-info.json"
_VERSION = 1
PASSED = "passed"


class ObjectFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.info: dict[str, Any] = {}
        if (file := path / _INFO_NAME).exists():
            root = Table.read_json(file, "is damaged ({}). Build into a new folder.")
            root.check_version(_VERSION, default=1)
            root.table("objects")  # these raise unless they are tables
            for key in (validations := root.table("validations")):
                validations.table(key)
            self.info = dict(root.data)

    @property
    def objects(self) -> list[Path]:
        return sorted(self.path.glob("*.hsaco"))

    def check_fits(
        self, recipe: TextureRecipe, source_sha256: str, rebuilt: Collection[str]
    ) -> None:
        """A folder never mixes architectures, shader modes or source binaries."""
        for path in self.objects:
            try:
                found = read_code_object(path)
            except InputError as error:
                raise BuildError(f"checking the output folder: {error}") from None
            modes = {each.shader_mode for each in found.kernels} - {recipe.shader_mode}
            is_listed = path.name in self.info.get("objects", {})
            if found.target != recipe.gpu_arch:
                clash = f"is for {found.target}, not {recipe.gpu_arch}"
            elif modes:
                clash = f"has the shader mode {modes.pop() or 'unknown'}, not {recipe.shader_mode}"
            elif is_listed and str(self.info.get("dlssSha256")).lower() != source_sha256:
                clash = f"was built from another binary than {recipe.binary}"
            elif not is_listed and path.stem not in rebuilt:
                clash = f"is not in {_INFO_NAME}, so its source is unknown"
            else:
                continue
            raise BuildError(
                f"checking the output folder: {path} {clash}. Build into another folder."
            )

    def publish(
        self, files: Mapping[str, bytes], hashes: Mapping[str, str], facts: Mapping[str, Any]
    ) -> None:
        """The list goes first: with none, d4r takes an object for any version of its kernel."""
        rows = [row for row in read_kernel_list(self.path) or () if row[0] not in hashes]
        lines = (f"{kernel} {value}\n" for kernel, value in sorted([*rows, *hashes.items()]))
        write_atomic(self.path / KERNEL_LIST, "".join(lines))
        for name, data in files.items():
            write_atomic(self.path / name, data)
        self.info |= {**facts, "objects": {path.name: file_sha256(path) for path in self.objects}}
        self.record({})

    def record(self, validations: Mapping[str, dict[str, Any]]) -> None:
        """A validation holds only while its object keeps the digest that it names."""
        digests = {path.name: file_sha256(path) for path in self.objects}
        merged = self.info.get("validations", {}) | {
            name: {"sha256": digests[name], **facts}
            for name, facts in validations.items()
            if name in digests
        }
        kept = {
            name: each
            for name, each in sorted(merged.items())
            if each.get("sha256") == digests.get(name)
        }
        passed = sum(each.get("verdict") == PASSED for each in kept.values())
        summary = (
            "validated"
            if passed == len(digests)
            else f"{passed} of {len(digests)} validated"
            if passed
            else "unvalidated"
        )
        self.info |= {"version": _VERSION, "validation": summary, "validations": kept}
        write_atomic(self.path / _INFO_NAME, json.dumps(self.info, indent=2) + "\n")
