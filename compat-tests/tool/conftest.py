from pathlib import Path

import pytest

from harness import Library, require


@pytest.fixture
def tool(rucx: Library) -> Path:
    """The `rucx` command."""
    return require(rucx.prefix / "bin/rucx", "make")
