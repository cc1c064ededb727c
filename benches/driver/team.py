"""A running benchmark program, which stays blocked on a pipe between its rounds."""

import contextlib
import os
import re
import select
import shlex
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from driver.model import Cores, Probe
from harness import Command, Library

_DEADLINE = 90.0
#: Two cores that share a cache meet in fewer seconds than this.
_NEAR = 120e-9
_UCX_FILE = re.compile(r"/.*/lib(?:rucx|uc[mpst])[._-][^/\n]*$", re.MULTILINE)


class TeamError(Exception):
    """The program failed, hung or ran on the wrong library."""


class Team:
    """Unlike the harness's Process, it never polls: that would take time from a pinned rank."""

    def __init__(self, command: Command, library: Library | None, second: Library | None = None):
        """`second` is the library of the second rank, if that has another."""
        self._argv = [str(word) for word in command]
        self._library, self._second = library, second
        self._unread = b""
        self._log = tempfile.TemporaryFile("ab+", buffering=0)  # noqa: SIM115
        self._process = subprocess.Popen(
            self._argv,
            env={name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin
        assert self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self._pids: list[int] = []
        #: The files of UCX or rucx that its ranks had mapped after their first round.
        self.mapped: set[Path] = set()

    def measure(self, probe: Probe) -> tuple[float, Cores | None]:
        """The figure, and the state of the cores if that was the same before and after."""
        self._pids = self._pids or [int(word) for word in self._answer("pids")]
        request = f"{probe.case} {probe.size} {probe.window} {probe.milliseconds}\n"
        with contextlib.suppress(BrokenPipeError):
            self._input.write(request.encode())
        figure, *meetings = map(float, self._answer("figure"))
        if self._library and not self.mapped:
            self._prove(self._library)
        if max(meetings) < _NEAR:
            return figure, "near" if min(meetings) > 0 else None
        return figure, "far" if min(meetings) >= _NEAR else None

    def close(self, patience: float = 5) -> None:
        """Lets it finish. Ranks die with the first, or with mpirun."""
        self._input.close()
        try:
            self._process.wait(patience)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._output.close()
        self._log.close()

    def _prove(self, first: Library) -> None:
        for rank, pid in enumerate(self._pids):
            library = self._second if self._second and rank == 1 else first
            maps = Path(f"/proc/{pid}/maps").read_text()
            files = {Path(name) for name in _UCX_FILE.findall(maps)}
            has_core = any(file.name.startswith("librucx") for file in files)
            at_home = all(file.is_relative_to(library.prefix) for file in files)
            if not files or not at_home or has_core != library.is_rucx:
                raise self._error(f"expected {library.prefix}, mapped {sorted(map(str, files))}")
            self.mapped |= files

    def _answer(self, keyword: str) -> list[str]:
        """The rest of the next line that starts with `keyword`. UCX logs to the same stream."""
        deadline = time.monotonic() + _DEADLINE
        while True:
            while b"\n" not in self._unread:
                if not select.select([self._output], [], [], max(0, deadline - time.monotonic()))[
                    0
                ]:
                    raise self._error(f"no answer within {_DEADLINE:g} s")
                if not (chunk := self._output.read(65536)):
                    raise self._error("the program ended")
                self._unread += chunk
            line, _, self._unread = self._unread.partition(b"\n")
            words = line.decode(errors="replace").split()
            if words[:1] == [keyword]:
                return words[1:]
            self._log.write(line + b"\n")

    def _error(self, what: str) -> TeamError:
        self._log.seek(0)
        output = self._log.read(2000).decode(errors="replace")
        return TeamError(f"{what}\n$ {shlex.join(self._argv)}\n{output}")
