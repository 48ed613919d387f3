import subprocess
from pathlib import Path

import pytest

from pytest_d4r.ptx.binaries.amdgpu import read_code_object
from tests.helpers import tool


@pytest.mark.parametrize("target", [f"gfx{number}" for number in range(1030, 1037)])
def test_an_rdna2_object_has_the_target_that_clang_built_it_for(target):
    Path("empty.s").touch()
    command = [tool("clang-19"), "--target=amdgcn-amd-amdhsa", f"-mcpu={target}", "-c", "empty.s"]
    subprocess.run(command, check=True)
    assert read_code_object(Path("empty.o")).target == target
