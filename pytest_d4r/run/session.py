"""Everything that a run has open: devices, an install, native objects and precompiles."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_d4r.errors import D4rError, UsageError
from pytest_d4r.judge.envelopes import EnvelopeFolder
from pytest_d4r.judge.known_failures import KnownFailures
from pytest_d4r.ptx.binaries.modules import module_files, read_binary
from pytest_d4r.run.cases import Case
from pytest_d4r.run.choice import DeviceChoice
from pytest_d4r.run.device import Side
from pytest_d4r.run.idle import refuse_idle_options
from pytest_d4r.run.kinds import DeviceOptions, open_device, takes_switches
from pytest_d4r.run.once import Once
from pytest_d4r.run.options import Options
from pytest_d4r.run.plan import Plan
from pytest_d4r.support.snapshot_files import read_snapshot_files
from pytest_d4r.zluda import discovery
from pytest_d4r.zluda.switches import NATIVE_DIR, Switches

if TYPE_CHECKING:
    from pytest_d4r.zluda.precompile import ModuleOutcome


class Session:
    """`worker` and `run_id` are those of a parallel worker, which is also sent the envelopes."""

    def __init__(
        self,
        plan: Plan,
        *,
        worker: int | None = None,
        run_id: str = "",
        envelope_texts: Mapping[str, str] | None = None,
    ) -> None:
        settings = plan.settings
        self.plan = plan
        self._options = DeviceOptions(
            timeout=settings.timeout,
            compile_timeout=settings.compile_timeout,
            rocm=settings.rocm,
            cache_dir=settings.cache_dir,
            wrapper=settings.wrap,
            worker=worker,
            races=settings.races,
        )
        self._once = Once(run_id, settings.cache_dir)
        self._envelope_texts = envelope_texts
        self._devices: dict[tuple[DeviceChoice, Switches], Side] = {}
        self._precompiled: dict[Side, list[ModuleOutcome]] = {}

    @cached_property
    def envelopes(self) -> EnvelopeFolder:
        folder = self.plan.settings.snapshot_folder
        texts = self._envelope_texts
        return EnvelopeFolder(folder, read_snapshot_files(folder) if texts is None else texts)

    @cached_property
    def known_failures(self) -> KnownFailures:
        path = self.plan.settings.known_failures
        return KnownFailures.read(path) if path else KnownFailures({})

    def open(self, choice: DeviceChoice, switches: Switches) -> Side:
        """A device of the caller's own, which the caller closes."""
        if choice.build == self.plan.candidate.build:
            choice = choice.with_build(self._build())
        return open_device(choice, switches, self._options)

    def device(self, choice: DeviceChoice, switches: Switches) -> Side:
        """A device that stays open until the session is closed."""
        if (choice, switches) not in self._devices:
            self._devices[choice, switches] = self.open(choice, switches)
        return self._devices[choice, switches]

    def candidate(self, switches: Switches | None = None) -> Side:
        """The device under test. With several switch sets, name one."""
        switches = switches or self.plan.only_switches
        if self.plan.settings.native or self.plan.settings.texture:
            switches = switches.with_value(NATIVE_DIR, str(self.native_folder()))
        return self.device(self.plan.candidate, switches)

    def checked_candidate(self) -> Side:
        """For a command with one device, which must heed every option that was given."""
        candidate = self.candidate()
        refuse_idle_options(self.plan.settings, [candidate])
        return candidate

    def baseline(self, candidate: Side) -> Side | None:
        choice = self.plan.baseline
        if not choice:
            return None
        switches = candidate.switches if takes_switches(choice) else Switches()
        # Native objects that are being validated are what the gate is about.
        if self.plan.settings.native or self.plan.settings.texture:
            kept = tuple(pair for pair in switches.values if pair[0] != NATIVE_DIR)
            switches = replace(switches, values=kept)
        return self.device(choice, switches)

    def sides(self, switches: Switches | None = None) -> list[Side]:
        """The candidate, and then the baseline if there is one."""
        candidate = self.candidate(switches)
        return list(filter(None, (candidate, self.baseline(candidate))))

    @cached_property
    def race_finder(self) -> Side:
        return open_device(DeviceChoice("cpu"), options=replace(self._options, races=True))

    def zluda(self) -> discovery.Zluda:
        return discovery.require(self._build())[0]

    def _build(self) -> str:
        """What --d4r-zluda names, installed first if --d4r-install asks for that."""
        settings = self.plan.settings
        if not settings.install:
            return settings.zluda
        return str(self._once.do("install", lambda: _install(settings.install, settings.zluda)))

    def native_folder(self) -> Path:
        settings = self.plan.settings
        if settings.native:
            if not any(settings.native.glob("*.hsaco")):
                raise UsageError(f"--d4r-native: {settings.native} holds no .hsaco file")
            return settings.native
        if not settings.texture:
            raise UsageError("name native objects with --d4r-texture=RECIPE or --d4r-native=DIR")
        return Path(self._once.do("textures", self._build_textures))

    def _build_textures(self) -> str:
        from pytest_d4r.build.texture.builder import build_textures
        from pytest_d4r.build.texture.recipe import read_texture_recipe

        settings = self.plan.settings
        assert settings.texture
        recipe = read_texture_recipe(settings.texture)
        recipe = replace(recipe, binary=recipe.binary or next(iter(settings.dll), None))
        return str(build_textures(recipe, replace(settings, zluda=self._build())).folder)

    def precompiled(self, device: Side, cases: Iterable[Case]) -> "list[ModuleOutcome]":
        """Fills a ZLUDA device's cache with the modules of `cases` and of --d4r-dll."""
        if not device.zluda:
            return []
        if device not in self._precompiled:
            from pytest_d4r.zluda.precompile import ModuleOutcome

            name = f"precompile {device.zluda.library} {device.name} {device.switches}"
            rows = self._once.do(name, lambda: self._precompile(device, cases))
            outcomes = [ModuleOutcome(**row) for row in rows]
            self._precompiled[device] = outcomes
            device.failures |= {each.digest: each.problem for each in outcomes if not each.loads}
        return self._precompiled[device]

    def _precompile(self, device: Side, cases: Iterable[Case]) -> list[dict[str, object]]:
        from pytest_d4r.zluda.fatbins import builds_by_fatbin
        from pytest_d4r.zluda.precompile import PrecompileOptions, precompile

        assert device.zluda
        settings = self.plan.settings
        modules = builds_by_fatbin(map(read_binary, module_files(settings.dll)))
        for case in cases:
            with suppress(D4rError):  # its item will report that
                modules.append((case.module(device),))
        is_candidate = any(device is self.candidate(each) for each in self.plan.switch_sets)
        options = PrecompileOptions(
            cache_home=settings.cache_home if is_candidate else None,
            cache_dir=settings.cache_dir,
            rocm=settings.rocm,
            jobs=settings.jobs,
            compile_timeout=settings.compile_timeout,
            wrapper=settings.wrap,
            ordinal=device.choice.ordinal,
            gpu=f"{device.info.name} {device.info.architecture}",
        )
        outcomes = precompile(modules, device.zluda, device.switches, options, for_replay=True)
        return [asdict(each) for each in outcomes]

    def close(self) -> None:
        for device in self._devices.values():
            device.close()


@contextmanager
def open_session(settings: Options) -> Iterator[Session]:
    with closing(Session(Plan.of(settings))) as session:
        yield session


def _install(source: str, build: str) -> str:
    """Where the build is, once it is there."""
    from pytest_d4r.zluda import releases
    from pytest_d4r.zluda.install import install

    folder = None
    if build:
        with suppress(D4rError):
            return str(discovery.locate(build).library)
        is_name = build == Path(build).name
        folder = (discovery.installs_root() if is_name else Path.cwd()) / build
    place, _, sha256 = source.partition("#sha256=")
    return str(install(releases.archive(place), folder, sha256).folder)
