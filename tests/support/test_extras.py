import re
import shlex
import sys
import tomllib

import pytest

from pytest_d4r.support.extras import EXTRAS, install_command
from tests.helpers import ROOT


@pytest.mark.parametrize("extra", EXTRAS)
def test_an_install_command_gives_this_python_the_extras_own_packages(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    packages = [each.partition(";")[0] for each in project["optional-dependencies"][extra]]
    words = shlex.split(install_command(extra))
    assert words == [sys.executable, "-m", "pip", "install", *packages]


def test_nothing_tells_users_to_install_us_from_an_index():
    """No index has the name, so a stranger could take it."""
    files = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("pytest_d4r/**/*.py")]
    by_name = re.compile(r"""pip install (-\S+ )*['"]?pytest[-_]d4r|pytest[-_]d4r\[""")
    assert [file for file in files if by_name.search(file.read_text())] == []
