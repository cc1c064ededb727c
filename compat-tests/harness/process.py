"""Child processes with deadlines, whose output appears in the report when they fail."""

import contextlib
import os
import re
import select
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NoReturn, Self

import pytest

Command = Sequence[str | Path | int]
Env = Mapping[str, object]

DEADLINE = 60.0
_REPORTED_CHARS = 8000
# The developer's own settings must not change what a test tests.
_SETTINGS = re.compile(r"(?!UCX_LOG_LEVEL$)(R?UCX|OMPI|MPIR_CVAR)_|LD_(PRELOAD|LIBRARY_PATH)$")


@dataclass(frozen=True)
class Result:
    """A finished process. A negative `returncode` is the signal that ended it."""

    returncode: int
    stdout: str
    stderr: str

    @property
    def output(self) -> str:
        """Both streams: stock UCX logs to stdout, rucx to stderr."""
        return self.stdout + self.stderr


class Process:
    """A running command. Leaving its `with` block kills it and its descendants."""

    #: Multiplies every deadline, for runs under valgrind.
    slowdown = 1.0

    def __init__(self, command: Command, *, env: Env | None = None, cwd: Path | None = None):
        self._argv = [str(word) for word in command]
        self._env = {name: str(value) for name, value in (env or {}).items()}
        inherited = {k: v for k, v in os.environ.items() if not _SETTINGS.match(k)}
        # Unlike pipes, files never block the child, and an orphan cannot keep us waiting.
        self._stdout, self._stderr = _scratch_file(), _scratch_file()
        self._matched = 0
        self._child = subprocess.Popen(
            self._argv,
            env=inherited | self._env,
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=self._stdout,
            stderr=self._stderr,
            start_new_session=True,
            text=True,
        )
        assert self._child.stdin
        self._stdin = self._child.stdin

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    @property
    def stdout(self) -> str:
        """What it has printed so far."""
        return _contents(self._stdout)

    @property
    def stderr(self) -> str:
        return _contents(self._stderr)

    def send(self, line: str) -> None:
        """Writes one line to its standard input."""
        print(line, file=self._stdin, flush=True)

    def signal(self, number: int) -> None:
        self._child.send_signal(number)

    def expect(self, pattern: str, timeout: float = DEADLINE) -> re.Match[str]:
        """Waits for a line of stdout that matches, after the line that matched last."""
        deadline = time.monotonic() + timeout * self.slowdown
        while True:
            running = self.running
            for line in self.stdout.split("\n")[self._matched : -1]:
                self._matched += 1
                if match := re.search(pattern, line):
                    return match
            if not running:
                self.fail(f"exited with {self._child.returncode} before printing {pattern!r}")
            if time.monotonic() > deadline:
                self.fail(f"did not print {pattern!r} within {timeout:g} s")
            time.sleep(0.005)

    def wait(self, timeout: float = DEADLINE, *, check: bool = True) -> Result:
        """Closes its input and waits for its exit, which with `check` must be a success."""
        self._close_stdin()
        if self.running:
            # With a time limit, Popen.wait would poll, and notice the exit up to 50 ms late.
            with open(os.pidfd_open(self.pid), "rb", buffering=0) as exited:
                select.select([exited], [], [], timeout * self.slowdown)
        returncode = self._child.poll()
        if returncode is None:
            self.fail(f"did not finish within {timeout:g} s")
        if check and returncode != 0:
            self.fail(f"exited with {returncode}")
        return Result(returncode, self.stdout, self.stderr)

    def kill(self) -> None:
        """Kills it and its descendants, which MPI launchers move to other process groups."""
        if self.running:
            _kill_tree(self.pid)
            self._child.wait()

    def close(self) -> None:
        self.kill()
        self._close_stdin()
        self._stdout.close()
        self._stderr.close()

    def report(self) -> str:
        """The command, in a form that a shell takes, and the end of its output."""
        settings = "".join(f"{name}={shlex.quote(value)} " for name, value in self._env.items())
        streams = {"stdout": self.stdout, "stderr": self.stderr}
        return f"$ {settings}{shlex.join(self._argv)}" + "".join(
            f"\n--- {name}\n{text[-_REPORTED_CHARS:]}" for name, text in streams.items() if text
        )

    def fail(self, what: str) -> NoReturn:
        """Kills it and fails the test with its output."""
        self.kill()
        pytest.fail(f"{what}\n{self.report()}", pytrace=False)

    def _close_stdin(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._stdin.close()


def run(
    command: Command,
    *,
    env: Env | None = None,
    cwd: Path | None = None,
    timeout: float = DEADLINE,
    check: bool = True,
) -> Result:
    """Runs a command that needs no network, such as a compiler."""
    with Process(command, env=env, cwd=cwd) as process:
        return process.wait(timeout, check=check)


def _scratch_file() -> IO[bytes]:
    return tempfile.TemporaryFile("ab+", buffering=0)


def _contents(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")


def _kill_tree(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        # While stopped it neither forks nor reaps, so its children's ids stay theirs.
        os.kill(pid, signal.SIGSTOP)
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == pid:
                    _kill_tree(int(stat.parent.name))
        os.kill(pid, signal.SIGKILL)
