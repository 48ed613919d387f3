"""A ZLUDA checkout's own PTX tests as cases."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pytest_d4r.devices.protocol import Device
from pytest_d4r.model import Launch, Module
from pytest_d4r.ptx.binaries.modules import read_ptx
from pytest_d4r.run.cases import Case, Inputs
from pytest_d4r.run.edits import with_module
from pytest_d4r.sources.capture.zluda_tests import ZludaTest, read_tests
from pytest_d4r.support.digests import digest


def zluda_cases(inputs: Inputs, named: Path, folder: Path) -> Iterator[Case]:
    for test in read_tests(folder):
        yield Case(
            group="zluda",
            option="capture",
            source=named,
            sequence=1,  # a number of its own would change whenever a test is added above it
            kernel=test.name,
            frame=1,
            label="",
            folder=test.name,
            own_module=partial(_own_module, test),
            load=partial(_load, inputs, test),
            edited=inputs.edited(test.name),
            baseline_edited=inputs.baseline_edited(test.name),
            contents_digest=partial(_contents_digest, test),
        )


def _contents_digest(test: ZludaTest) -> str:
    return digest(test.macro, test.data, read_ptx(test.ptx).digest)


def _own_module(test: ZludaTest, _: Device) -> Module:
    return read_ptx(test.ptx)


def _load(inputs: Inputs, test: ZludaTest, device: Device) -> Launch:
    launch = test.launch(read_ptx(test.ptx))
    if edited := inputs.edited(test.name):
        launch = with_module(launch, edited(device.info), test.name)
    return inputs.finish(launch, inputs.facts(launch.kernel, launch.sequence))
