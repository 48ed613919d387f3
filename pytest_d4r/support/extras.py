"""The command that installs an extra.

No package index has pytest-d4r, so the command names the extra's own packages. It also names this
Python, since a bare `pip` may be another environment's.
"""

import sys

from pytest_d4r.support.processes import command_line

EXTRAS = {
    "nvrtc": (
        "cuda-bindings>=13.0,<14",
        *(f"nvidia-cuda-{name}>=13.0,<14" for name in ("nvrtc", "runtime", "cccl", "crt")),
    ),
    "capture": ("ziglang>=0.13",),
}


def install_command(extra: str) -> str:
    return command_line([sys.executable, "-m", "pip", "install", *EXTRAS[extra]])
