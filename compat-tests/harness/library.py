"""The two implementations under test."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from harness.paths import EMULATOR, OLD_STOCK_PREFIX, RUCX_PREFIX, STOCK_PREFIX, require
from harness.process import Command

#: Its notices of unknown system calls must not mix with the log that tests read.
_VALGRIND = ["valgrind", "-q", "--error-exitcode=99", "--fair-sched=yes", "--log-file=valgrind.%p"]


@dataclass(frozen=True)
class Library:
    """Stock UCX, named "ucx", or "rucx"."""

    name: str
    prefix: Path
    valgrind: bool = False

    @classmethod
    def find(cls, name: str, *, valgrind: bool = False) -> "Library":
        """Finds "rucx", "ucx" for UCX 1.22, or "ucx13" for Debian's 1.13."""
        if name == "rucx":
            require(RUCX_PREFIX / "lib/librucx.so.0", "make")
            return cls(name, RUCX_PREFIX, valgrind)
        if EMULATOR:
            pytest.skip("stock UCX is built for another processor")
        prefix = OLD_STOCK_PREFIX if name == "ucx13" else STOCK_PREFIX
        require(prefix / "lib/libucp.so.0")
        return cls("ucx", prefix)

    @property
    def is_rucx(self) -> bool:
        return self.name == "rucx"

    @property
    def is_old(self) -> bool:
        return self.prefix == OLD_STOCK_PREFIX

    def command(self, *argv: str | Path | int, valgrind: bool = True) -> Command:
        """Runs a program from `compile_c` on this library.

        `valgrind=False` exempts it from `--valgrind`.
        """
        checker = _VALGRIND if self.valgrind and valgrind else []
        emulator = [EMULATOR] if EMULATOR else []
        path = f"LD_LIBRARY_PATH={self.prefix / 'lib'}"
        return ["env", path, self._expectation, *checker, *emulator, *argv]

    def client_command(self, *argv: str | Path | int, forced: bool = True) -> Command:
        """Runs a real client by `rucx run --all`, or on the UCX that it came with.

        `forced=False` leaves `--all` out, as users do.
        """
        options = ["--all"] if forced else []
        launcher: Command = []
        if self.is_rucx:
            launcher = [self.prefix / "bin/rucx", "run", *options, "--"]
        return ["env", self._expectation, *launcher, *argv]

    @property
    def _expectation(self) -> str:
        """What mapped.h checks."""
        return f"EXPECTED_LIBRARY={self.name}"
