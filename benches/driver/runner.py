"""Takes the rounds of a group of rows in turn."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import pytest

from driver import network
from driver.applications import Applications
from driver.model import Application, Cores, Network, Outcome, Probe, Row, Setup
from driver.programs import MPIS, program
from driver.team import Team, TeamError
from harness import Command, Library, Namespace

_LAUNCHERS = {
    "mpi_bench": ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
    "mpich_bench": ["mpirun"],
    "intel_bench": ["mpiexec.hydra", "-bootstrap", "fork", "-host", "localhost"],
}
_CONFINE = [
    "prlimit",
    "--nofile=1024",
    "setpriv",
    "--bounding-set=-all",
    "--inh-caps=-all",
]


class Runner(ExitStack):
    """Owns the namespaces and the teams."""

    def __init__(self, subject: Library, settings: Sequence[str]):
        """`settings` are NAME=VALUE for the processes on `subject`."""
        super().__init__()
        self._libraries = {"rucx": subject, "ucx": Library.find("ucx")}
        self._settings = settings
        self._directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._networks: dict[Network, list[Namespace]] = {}
        self._teams: dict[Setup, Team] = {}
        self._applications = Applications(self._directory)
        #: What each application computed in its first run, on either library.
        self._results: dict[str, str] = {}
        #: For "rucx" and "ucx", every file of the library that was seen mapped.
        self.mapped: dict[str, set[Path]] = {"rucx": set(), "ucx": set()}

    def run(self, rows: list[Row], advance: Callable[[Row], None]) -> list[Outcome]:
        """Rounds are the outer loop, so that each row samples the machine's changing states."""
        outcomes = [Outcome(row) for row in rows]
        try:
            for number in range(max(row.rounds for row in rows)):
                for outcome in outcomes:
                    if number < outcome.row.rounds:
                        self._round(outcome, backwards=number % 2 == 1)
                        advance(outcome.row)
        finally:
            while self._teams:
                self._teams.popitem()[1].close()
        return outcomes

    def _round(self, outcome: Outcome, backwards: bool) -> None:
        probes = list(outcome.row.probes.items())
        for label, probe in reversed(probes) if backwards else probes:
            if label in outcome.errors:
                continue
            try:
                figure, cores = self._measure(probe)
                outcome.samples.setdefault(label, []).append(figure)
                outcome.cores.setdefault(label, []).append(cores)
            except TeamError as error:
                outcome.errors[label] = str(error)
                if probe.setup in self._teams:
                    self._teams.pop(probe.setup).close(patience=0)

    def _measure(self, probe: Probe) -> tuple[float, Cores | None]:
        setup = probe.setup
        if setup.application:
            return self._run_application(setup.application, setup), None
        if setup not in self._teams:
            self._teams[setup] = self._start(setup)
        team = self._teams[setup]
        measured = team.measure(probe)
        if not setup.second:
            self.mapped[setup.library] |= team.mapped
        if setup.fresh:
            self._teams.pop(setup).close()
        return measured

    def _hosts(self, setup: Setup) -> list[Namespace]:
        if setup.network not in self._networks:
            self._networks[setup.network] = network.build(setup.network, self, self._directory)
        return self._networks[setup.network]

    def _env(self, setup: Setup) -> list[str]:
        return [*(self._settings if "rucx" in (setup.library, setup.second) else []), *setup.env]

    def _run_application(self, name: Application, setup: Setup) -> float:
        settings = dict(setting.split("=", 1) for setting in self._env(setup))
        try:
            seconds, result = self._applications.run(name, self._libraries[setup.library], settings)
        except (pytest.fail.Exception, AssertionError) as error:
            raise TeamError(str(error)) from error
        if result != self._results.setdefault(name, result):
            raise TeamError(f"it computed {result}, and before that {self._results[name]}")
        return seconds

    def _start(self, setup: Setup) -> Team:
        hosts = self._hosts(setup)
        enter = hosts[0].enter if hosts else lambda command: command
        path, library = program(setup.program), self._libraries[setup.library]
        if setup.program == "floor":
            return Team(enter([path]), None)

        command: Command
        second = None
        if mpi := MPIS.get(setup.program):
            launcher, *options = _LAUNCHERS[setup.program]
            job: Command = [
                mpi / "bin" / launcher,
                *options,
                *setup.options,
                path,
                *setup.arguments,
            ]
            if setup.program == "intel_bench":
                env = [f"I_MPI_ROOT={mpi}", f"PATH={mpi}/bin:{os.environ['PATH']}", *setup.env]
                return Team(enter(["env", *env, *job]), None)
            command = library.client_command(*job)
            if not library.is_rucx:
                library = Library("ucx", mpi)
        else:
            elsewhere = [f"--netns=/proc/{host.pid}/ns/net" for host in hosts[1:]]
            second = self._libraries[setup.second] if setup.second else None
            elsewhere += [f"--second={second.prefix / 'lib'}"] if second else []
            command = library.command(path, *setup.options, *elsewhere)
        confine = _CONFINE if setup.confined else []
        return Team(enter([*confine, "env", *self._env(setup), *command]), library, second)
