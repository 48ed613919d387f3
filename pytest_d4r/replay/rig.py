"""Everything that one run shares: its settings, cases, devices and snapshots."""

from dataclasses import replace
from functools import cached_property

from pytest_d4r.errors import UsageError
from pytest_d4r.replay.cases import Inputs
from pytest_d4r.replay.devices import OpenDevice, open_device, side_settings
from pytest_d4r.replay.selection import Selection, select
from pytest_d4r.replay.snapshots import Snapshots
from pytest_d4r.settings import Settings
from pytest_d4r.support.snapshot_files import read_snapshot_files
from pytest_d4r.zluda.switches import NATIVE_DIR, Switches, switch_sets


class Rig:
    def __init__(self, settings: Settings, worker: int | None = None) -> None:
        if settings.max_slowdown and not settings.against:
            raise UsageError("--d4r-max-slowdown needs a baseline. Name one with --d4r-against.")
        if not settings.repeat:
            raise UsageError("--d4r-repeat takes 1 or more")
        self.settings = settings
        self.worker = worker
        self.inputs = Inputs(settings)
        self.switch_sets = switch_sets(settings.switches, settings.root)
        self._devices: dict[tuple[str, Switches], OpenDevice] = {}

    @cached_property
    def selection(self) -> Selection:
        return select(self.inputs)

    @cached_property
    def snapshots(self) -> Snapshots:
        return Snapshots(folder := self.settings.snapshot_folder, read_snapshot_files(folder))

    def device(self, switches: Switches | None = None, side: str = "") -> OpenDevice:
        """The device under test, or with `side` another one."""
        key = side, switches or self.switch_sets[0]
        if key not in self._devices:
            settings = side_settings(self.settings, side) if side else self.settings
            self._devices[key] = open_device(settings, key[1], self.worker)
        return self._devices[key]

    def only_switches(self) -> Switches:
        if len(self.switch_sets) > 1:
            raise UsageError("this command takes one switch set")
        return self.switch_sets[0]

    def only_device(self) -> OpenDevice:
        return self.device(self.only_switches())

    def baseline(self, candidate: OpenDevice) -> OpenDevice | None:
        if not (side := self.settings.against):
            return None
        switches = candidate.switches
        if side.partition(":")[0] in ("cpu", "cuda"):
            switches = Switches()
        elif self.settings.native or self.settings.texture:
            switches = replace(
                switches, values=tuple(v for v in switches.values if v[0] != NATIVE_DIR)
            )
        return self.device(switches, side)

    def close(self) -> None:
        for device in self._devices.values():
            device.close()
