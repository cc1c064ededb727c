"""Where the libraries and clients are, and what happens when one is absent."""

import os
from pathlib import Path
from typing import NoReturn

import pytest

REPO = Path(__file__).resolve().parents[2]
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CLIENTS = Path(os.environ.get("RUCX_CLIENTS") or _CACHE / "rucx/clients").resolve()
RUCX_PREFIX = Path(os.environ.get("RUCX_PREFIX") or REPO / "build").resolve()
# Of the two prefixes with UCX 1.22, this one shadows fewer system libraries on a library path.
STOCK_PREFIX = CLIENTS / "mpich5"
OLD_STOCK_PREFIX = CLIENTS / "ucx13"
#: What runs the programs of `CC`, when `make test-aarch64` has them built for another processor.
EMULATOR = os.environ.get("EMULATOR")
#: What programs are built against. Stock UCX is there for this processor only.
LINKED_PREFIX = RUCX_PREFIX if EMULATOR else STOCK_PREFIX


def unavailable(reason: str) -> NoReturn:
    """Skips the test, or fails it in CI, where everything must be present."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require(path: Path | str, remedy: str = "compat-tests/fetch-clients") -> Path:
    """Returns `path` if it exists. `remedy` is the command that provides it."""
    if not Path(path).exists():
        unavailable(f"{path} is missing; run {remedy}")
    return Path(path)
