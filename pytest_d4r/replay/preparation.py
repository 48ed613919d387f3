"""What a run does once before its launches: install, native build and precompile."""

from collections.abc import Iterable
from typing import Any

from pytest_d4r.replay.devices import OpenDevice
from pytest_d4r.replay.rig import Rig
from pytest_d4r.zluda.switches import Switches


class Preparation:
    def __init__(self, rig: Rig, run_id: str) -> None:
        self._rig = rig

    def device(self, switches: Switches | None) -> OpenDevice:
        device = self._rig.device(switches)
        self._rig.baseline(device)
        return device

    def precompiled(self, device: OpenDevice, cases: Iterable[Any]) -> list[Any]:
        return []
