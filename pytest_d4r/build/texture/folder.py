"""A folder of native objects, with the list and the `build-info.json` that d4r's tools read."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pytest_d4r.build.texture.recipe import TextureRecipe
from pytest_d4r.errors import BuildError, InputError
from pytest_d4r.ptx.binaries.amdgpu import read_code_object
from pytest_d4r.support import progress
from pytest_d4r.support.digests import file_sha256
from pytest_d4r.support.files import read_text, refuse_inside, set_aside, write_output
from pytest_d4r.support.owned import OwnedFolder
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
            validations = root.table("validations")
            for key in validations:
                validations.table(key)
            self.info = dict(root.data)

    @property
    def objects(self) -> list[Path]:
        return sorted(self.path.glob("*.hsaco"))

    def check_fits(
        self, recipe: TextureRecipe, source_sha256: str, rebuilt: Collection[str]
    ) -> None:
        """A folder never mixes architectures, shader modes or source binaries."""
        if self.info and "objects" not in self.info:
            raise BuildError(
                f"checking the output folder: {self.path / _INFO_NAME} is not a texture build's. "
                "Build into another folder."
            )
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
        self,
        files: Mapping[str, bytes],
        hashes: Mapping[str, str],
        facts: Mapping[str, Any],
        inputs: Collection[Path],
    ) -> None:
        for name in (*files, KERNEL_LIST, _INFO_NAME):
            refuse_inside(self.path / name, inputs, "--output-directory")
        owned = self._make_way(files)
        # The list goes first: with none, d4r takes an object for any version of its kernel.
        write_output(self.path / KERNEL_LIST, self._kernel_list(hashes))
        owned.write(files)
        # Any other object keeps its old digest, so that an edit to it never passes for ours.
        built = {path.name: file_sha256(path) for path in self.objects if path.name in files}
        known = self.info.get("objects", {}) | built
        objects = {path.name: known[path.name] for path in self.objects if path.name in known}
        self.info |= {**facts, "objects": objects}
        self.record({})  # this writes the file, without the validations of replaced objects

    def _make_way(self, files: Mapping[str, bytes]) -> OwnedFolder:
        """Raises unless `files` can be written with nothing of the user's lost."""
        owned = OwnedFolder(self.path)
        listed = self.info.get("objects", {})
        conflicts = owned.conflicts(files)
        # A folder of d4r's or of our first release has digests only in its build-info.json.
        as_built = [
            name
            for name in conflicts
            if name in listed and str(listed[name]).lower() == file_sha256(self.path / name)
        ]
        logs = [name for name in conflicts if name.startswith("logs/")]
        if foreign := set(conflicts) - {*as_built, *logs}:
            raise owned.refusal(foreign)
        for name in logs:
            kept = set_aside(self.path / name)
            progress.show(
                f"{self.path / name} may hold edits of yours, so it is kept as {kept.name}"
            )
        if as_built:
            owned.adopt(as_built)
        return owned

    def _kernel_list(self, hashes: Mapping[str, str]) -> str:
        """With these kernels' hashes, and with every comment and every other line as it was."""
        rows = read_kernel_list(self.path)  # this raises if the list is damaged
        lines = []
        pending = dict(hashes)
        old_text = "" if rows is None else read_text(self.path / KERNEL_LIST)
        for line in old_text.splitlines():
            row, sign, comment = line.partition("#")
            kernel = next(iter(row.split()), "")
            if kernel not in hashes:
                lines.append(line)
            elif kernel in pending:
                lines.append(f"{kernel} {pending.pop(kernel)} {sign}{comment}".rstrip())
            elif sign:  # a second row for the kernel goes, and its comment stays
                lines.append(sign + comment)
        lines += [f"{kernel} {value}" for kernel, value in sorted(pending.items())]
        return "".join(f"{line}\n" for line in lines)

    def record(self, validations: Mapping[str, dict[str, Any]]) -> None:
        """A validation holds only while its object keeps the digest that it names."""
        digests = {path.name: file_sha256(path) for path in self.objects}
        merged = dict(self.info.get("validations", {}))
        for name, facts in validations.items():
            if name in digests:
                merged[name] = {"sha256": digests[name], **facts}
        kept = {
            name: each
            for name, each in sorted(merged.items())
            if each.get("sha256") == digests.get(name)
        }
        passed = sum(each.get("verdict") == PASSED for each in kept.values())
        if passed == len(digests):
            summary = "validated"
        elif passed:
            summary = f"{passed} of {len(digests)} validated"
        else:
            summary = "unvalidated"
        self.info |= {"version": _VERSION, "validation": summary, "validations": kept}
        write_output(self.path / _INFO_NAME, json.dumps(self.info, indent=2) + "\n")
