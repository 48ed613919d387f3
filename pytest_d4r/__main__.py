"""`python -m pytest_d4r` is the `d4r` command."""

import sys

from pytest_d4r.cli import main

sys.exit(main())
