"""How the hook is compiled. setup.py runs this file by itself, so it imports nothing of ours."""

import hashlib
from pathlib import Path

SOURCES = [Path(__file__).with_name(name) for name in ("hook.c", "hip_relay.c")]
CALLS = Path(__file__).with_name("calls.h")


def sources_tag() -> str:
    """It is compiled into the library, where it shows which sources that was built from."""
    text = b"".join(path.read_bytes() for path in (*SOURCES, CALLS))
    return "d4r_" + hashlib.sha256(text).hexdigest()[:16]


def compile_flags() -> list[str]:
    return ["-std=gnu11", "-O2", "-g0", "-fvisibility=hidden", f"-DSOURCES={sources_tag()}"]


LIBRARIES = ["dl", "pthread"]
