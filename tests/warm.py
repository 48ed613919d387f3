"""Does once, in the fork server, what each forked pytest would otherwise do for itself."""

import gc
import importlib
import inspect

from _pytest.config import default_plugins

for name in (
    *(f"_pytest.{plugin}" for plugin in default_plugins),
    *("pdb", "pytest_timeout", "syrupy", "xdist.plugin", "xdist.looponfail", "ml_dtypes"),
    "pytest_d4r.devices.cpu.device",
    "pytest_d4r.kernels",
    "pytest_d4r.plugin.controller",
    "pytest_d4r.report.page",
    "pytest_d4r.report.pictures",
    "pytest_d4r.run.shards",
    "pytest_d4r.run.upkeep",
    "pytest_d4r.zluda.precompile",
):
    importlib.import_module(name)

inspect.getmodule(inspect.currentframe())  # its first call resolves the path of every module
gc.freeze()  # pytest ends with several collections, which would copy every page
