"""Proves which library a program loaded, without changing the program."""

import re
from pathlib import Path

from harness.library import Library

# UCX's libraries and plug-ins, also under the hashed names that wheels give them.
_UCX_NAME = re.compile(r"libuc[mpst][._-]")


class LoaderLog:
    """glibc's record of every library that a command and its descendants initialise.

    Unlike /proc/PID/maps, it includes libraries that were unloaded again.
    """

    def __init__(self, directory: Path):
        directory.mkdir()
        self._directory = directory
        #: Pass this to the command.
        self.env = {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": str(directory / "pid")}

    def loaded(self) -> set[Path]:
        """The libraries of all processes, with links resolved."""
        logs = "".join(log.read_text(errors="replace") for log in self._directory.iterdir())
        return {Path(path).resolve() for path in set(re.findall(r"calling init: (.+)", logs))}

    def assert_only(self, library: Library) -> None:
        """Asserts that `library` was loaded, and that no process loaded the other one."""
        loaded = self.loaded()
        rucx = {path for path in loaded if path.name.startswith("librucx.so")}
        # rucx's own libucp and its siblings lie beside its core.
        homes = {path.parent for path in rucx}
        stock = {path for path in loaded if _UCX_NAME.match(path.name) and path.parent not in homes}
        wanted, unwanted = (rucx, stock) if library.is_rucx else (stock, rucx)
        assert wanted, f"{library.name} was never loaded"
        assert not unwanted, f"loaded beside {library.name}: {sorted(map(str, unwanted))}"
