"""What a run does once before its launches: install, native build and precompile."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_d4r.binaries.modules import compiled_modules, module_files, read_binary
from pytest_d4r.errors import D4rError, UsageError
from pytest_d4r.launch import Module
from pytest_d4r.replay.cases import Case
from pytest_d4r.replay.devices import OpenDevice
from pytest_d4r.replay.rig import Rig
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import cache_root, write_atomic
from pytest_d4r.zluda import discovery
from pytest_d4r.zluda.switches import NATIVE_DIR, Switches

if TYPE_CHECKING:
    from pytest_d4r.zluda.precompile import ModuleOutcome


class Preparation:
    """Workers that share a `run_id` and a machine share the work."""

    def __init__(self, rig: Rig, run_id: str) -> None:
        self._rig, self._run_id = rig, run_id
        self._notes: dict[str, dict[str, Any]] = {}
        self._outcomes: dict[OpenDevice, list[ModuleOutcome]] = {}

    def zluda(self) -> discovery.Zluda:
        self._install_if_asked()
        return discovery.require(self._rig.settings.zluda)[0]

    def _install_if_asked(self) -> None:
        settings = self._rig.settings
        if not settings.install:
            return

        def installed() -> str:
            from pytest_d4r.zluda import releases
            from pytest_d4r.zluda.install import install

            with suppress(D4rError):
                if settings.zluda:
                    return str(discovery.locate(settings.zluda).library)
            place, _, sha256 = settings.install.partition("#sha256=")
            is_name = settings.zluda == Path(settings.zluda).name
            folder = (discovery.installs_root() if is_name else Path.cwd()) / settings.zluda
            return str(
                install(releases.archive(place), folder if settings.zluda else None, sha256).folder
            )

        self._rig.settings = replace(settings, zluda=self._once("install", installed), install="")

    def native_folder(self) -> Path:
        settings = self._rig.settings
        if settings.native and settings.texture:
            raise UsageError("give --d4r-texture or --d4r-native, not both")
        if settings.native:
            if not any(settings.native.glob("*.hsaco")):
                raise UsageError(f"--d4r-native: {settings.native} holds no .hsaco file")
            return settings.native
        if not (recipe := settings.texture):
            raise UsageError("name native objects with --d4r-texture=RECIPE or --d4r-native=DIR")

        def built() -> str:
            from pytest_d4r.build.texture.builder import build_textures
            from pytest_d4r.build.texture.recipe import read_texture_recipe

            self._install_if_asked()
            wanted = read_texture_recipe(recipe)
            wanted = replace(wanted, binary=wanted.binary or next(iter(settings.dll), None))
            return str(build_textures(wanted, self._rig.settings).folder)

        return Path(self._once("textures", built))

    def device(self, switches: Switches | None) -> OpenDevice:
        self._install_if_asked()
        switches = switches or self._rig.switch_sets[0]
        if self._rig.settings.native or self._rig.settings.texture:
            switches = switches.with_value(NATIVE_DIR, str(self.native_folder()))
        device = self._rig.device(switches)
        self._rig.baseline(device)
        return device

    def precompiled(self, device: OpenDevice, cases: Iterable[Case]) -> "list[ModuleOutcome]":
        if device.info.kind != "zluda" or not device.info.library:
            return []
        if device not in self._outcomes:
            from pytest_d4r.zluda.database import module_key
            from pytest_d4r.zluda.precompile import ModuleOutcome, precompile

            zluda, switches = discovery.Zluda(device.info.library), device.switches
            settings = replace(self._rig.settings, cache_home=device.cache_home)

            def compiled() -> dict[str, dict[str, Any]]:
                modules = self._modules(device, cases)
                digests = {module_key(module): module.digest for module in modules}
                return {
                    digests[o.hash]: asdict(o)
                    for o in precompile(modules, zluda, switches, settings, recheck=False)
                }

            rows = self._once(
                f"precompile {zluda.library} {switches} {device.cache_home}", compiled
            )
            self._outcomes[device] = [ModuleOutcome(**row) for row in rows.values()]
            device.failures |= {
                key: row["problem"] for key, row in rows.items() if not row["loads"]
            }
        return self._outcomes[device]

    def _modules(self, device: OpenDevice, cases: Iterable[Case]) -> list[Module]:
        modules = compiled_modules(map(read_binary, module_files(self._rig.settings.dll)))
        for case in cases:
            with suppress(D4rError):  # its item will report that
                modules.append(case.module(device))
        return list({module.digest: module for module in modules}.values())

    def _once(self, name: str, work: Callable[[], Any]) -> Any:
        """A failure is shared too, so that no worker waits for it a second time."""

        def attempt() -> dict[str, Any]:
            try:
                return {"value": work()}
            except D4rError as error:
                return {"error": str(error)}

        if name not in self._notes and self._run_id:
            from pytest_d4r.support.locks import exclusive

            path = (
                cache_root(self._rig.settings.cache_dir)
                / "runs"
                / f"{digest(self._run_id, name)}.json"
            )
            with exclusive(path.with_suffix(".lock")):
                if not path.exists():
                    write_atomic(path, json.dumps(attempt()))
                self._notes[name] = json.loads(path.read_bytes())
        elif name not in self._notes:
            self._notes[name] = attempt()
        if "error" in self._notes[name]:
            raise UsageError(self._notes[name]["error"])
        return self._notes[name]["value"]
