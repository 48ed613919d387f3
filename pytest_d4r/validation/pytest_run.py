"""Validates the objects that `d4r texture` has built, in a pytest run of their launches."""

import sys

from pytest_d4r.build.texture.builder import TextureBuild
from pytest_d4r.run.options import Options
from pytest_d4r.support.processes import Streams, run_tool


def validate_in_pytest(built: TextureBuild, settings: Options) -> int:
    """Returns pytest's exit status."""
    words = [f"--d4r-capture={capture}" for capture in settings.capture]
    words += [f"--d4r-switches={switches}" for switches in settings.switches]
    if settings.zluda:
        words.append(f"--d4r-zluda={settings.zluda}")
    # Only ZLUDA takes a native object, so `auto` must not choose another device.
    words.append(f"--d4r-device={settings.device.replace('auto', 'zluda')}")
    words.append(f"--d4r-native={built.folder}")
    words += settings.arguments()
    words += ["-k", " or ".join(built.kernels)]
    status = run_tool([sys.executable, "-m", "pytest", *words], streams=Streams.SHOWN).status
    assert status is not None  # it has no time limit
    return status
