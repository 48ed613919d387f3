"""A one-thread launch, and a device on the test double of ZLUDA, for the driver's tests."""

import os
import struct
from contextlib import closing

import numpy as np

from pytest_d4r.devices.driver.device import DriverDevice, DriverSetup
from pytest_d4r.model import Allocation, Blob, Launch, Module, Pointer
from tests.samples import HEAD

INCREMENT = "ld.global.u32 r, [at]; add.u32 r, r, 1; st.global.u32 [at+4], r;"


def launch_of(body=INCREMENT, preamble="", **fields):
    """`at` points to the two words 41 and 0."""
    text = (
        f"{HEAD}{preamble}\n.visible .entry probe(.param .u64 p)\n"
        f"{{ .reg .b64 at; .reg .b32 r; ld.param.u64 at, [p];\n{body}\nret; }}\n"
    )
    return Launch(
        Module(text, "probe.ptx"),
        "probe",
        grid=(1, 1, 1),
        block=(1, 1, 1),
        args=struct.pack("<Q", 0),
        allocations=(Allocation(0, 0, Blob.of(np.array([41, 0], "u4"))),),
        pointers=(Pointer(0, 0, 0),),
        **fields,
    )


def words_of(outputs):
    return outputs.allocations[0].view("u4").tolist()


def device_on(library, wrapper="", kind="zluda", **variables):
    setup = DriverSetup(kind, (str(library),), os.environ | variables, wrapper=wrapper)
    return closing(DriverDevice(setup))
