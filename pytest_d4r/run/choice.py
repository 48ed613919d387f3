"""Which device the options name. Nothing is opened here."""

import re
from dataclasses import dataclass, replace

from pytest_d4r.errors import UsageError

_NAME = re.compile(r"(auto|cpu:nearest|cpu)|(cuda|zluda)(?::([0-9]{1,3}))?")


@dataclass(frozen=True)
class DeviceChoice:
    kind: str = "auto"  # that, or a key of `KINDS`
    ordinal: int | None = None  # the N of zluda:N
    build: str = ""  # ZLUDA's folder, library or install
    build_option: str = "--d4r-zluda"  # which option named `build`

    @classmethod
    def parse(cls, name: str, build: str = "") -> "DeviceChoice":
        match = _NAME.fullmatch(name)
        if not match:
            raise UsageError(
                f"unknown device {name!r}. Use auto, cpu, cpu:nearest, cuda[:N] or zluda[:N]."
            )
        ordinal = None if match[3] is None else int(match[3])
        return cls(match[1] or match[2], ordinal, build)

    @property
    def name(self) -> str:
        """As --d4r-device takes it."""
        return self.kind if self.ordinal is None else f"{self.kind}:{self.ordinal}"

    def other_side(self, text: str, option: str) -> "DeviceChoice":
        """A side beside this one, named by `option`: a device, or a ZLUDA build on this GPU."""
        if _NAME.fullmatch(text):
            return self.parse(text, self.build)
        if text.lower().endswith((".ptx", ".cu")):
            raise UsageError(
                f"{option} takes a device or a ZLUDA build, and {text} is a kernel's source."
            )
        ordinal = self.ordinal if self.kind == "zluda" else None
        return DeviceChoice("zluda", ordinal, text, option)

    def with_build(self, build: str) -> "DeviceChoice":
        return replace(self, build=build)
