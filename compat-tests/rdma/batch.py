"""Runs many commands on RDMA devices in one go, since the guest takes long to boot.

The commands run in the guest, or with `--rdma-ports` directly on this machine's adapter.
"""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from harness import CLIENTS, RUCX_PREFIX, Command, Process, require
from harness.process import Env

GUEST = Path(__file__).with_name("guest")
_RUNNER = Path(__file__).with_name("run-jobs")


@dataclass(frozen=True)
class Fabric:
    """Two ports that reach each other, which may be one port twice."""

    ports: tuple[str, str]
    #: Their IP addresses, if they have any.
    addresses: tuple[str, str] | None
    is_guest: bool = False


SOFT_ROCE = Fabric(("rxe0:1", "rxe1:1"), ("198.51.100.1", "198.51.100.2"), is_guest=True)


@dataclass(frozen=True)
class Job:
    command: Command
    env: Env = field(default_factory=dict)
    #: Whether the link loses, reorders and repeats packets. Only the guest's can.
    lossy: bool = False
    timeout: int = 900


@dataclass(frozen=True)
class Outcome:
    #: The command and what it printed.
    report: str
    #: None if the batch ended before the job did.
    status: int | None
    output: str
    #: What each of the fabric's ports has sent meanwhile, by its own counters.
    packets: tuple[int, ...]
    #: What the lossy link has dropped.
    dropped: int

    def assert_passed(self) -> None:
        if self.status != 0:
            endings = {None: "never finished", 124: "timed out"}
            ending = endings.get(self.status, f"exited with {self.status}")
            pytest.fail(f"{ending}\n{self.report}", pytrace=False)


def _command_line(job: Job) -> str:
    settings = [f"{name}={value}" for name, value in job.env.items()]
    return shlex.join(map(str, ["timeout", "-k5", job.timeout, "env", *settings, *job.command]))


def run_jobs(jobs: Sequence[Job], fabric: Fabric, directory: Path, shared: Path) -> list[Outcome]:
    """Each job starts in an empty directory. `shared` holds their programs."""
    for number, job in enumerate(jobs):
        home = directory / f"{number:04}"
        home.mkdir()
        (home / "command").write_text(_command_line(job))
        if job.lossy:
            (home / "lossy").touch()

    limit = 120 + sum(job.timeout for job in jobs)
    command: Command = [_RUNNER, directory, *fabric.ports]
    if fabric.is_guest:
        require(CLIENTS / "guest/.fetched")
        command = [GUEST, _RUNNER, "/out", *fabric.ports]
    env = {
        "GUEST_OUT": directory,
        "GUEST_RO": os.pathsep.join(map(str, [shared, RUCX_PREFIX])),
        "GUEST_TIMEOUT": limit,
    }
    with Process(command, env=env) as process:
        console = process.wait(limit + 30, check=False).output
    return [_outcome(home, console) for home in sorted(directory.iterdir())]


def _outcome(home: Path, console: str) -> Outcome:
    def read(name: str) -> str:
        return (home / name).read_text(errors="replace") if (home / name).exists() else ""

    output = read("output")
    report = f"$ {read('command')}\n{output[-8000:]}"
    if not (result := read("result")):
        return Outcome(f"{report}\n--- the batch\n{console[-8000:]}", None, output, (), 0)
    status, seconds, dropped, *packets = map(int, result.split())
    return Outcome(f"{report}\n({seconds} s)", status, output, tuple(packets), dropped)
