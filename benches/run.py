#!/usr/bin/env python3
"""The entry point of `make bench`. It needs the packages of compat-tests/requirements.txt."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "compat-tests"))

from driver.cli import main

sys.exit(main())
