"""Takes the rounds of a group of rows in turn."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from driver import network
from driver.model import Network, Outcome, Probe, Row, Setup
from driver.programs import OPEN_MPI, program
from driver.team import Team, TeamError
from harness import Command, Library, Namespace

_MPIRUN = [f"{OPEN_MPI}/bin/mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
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
                outcome.samples.setdefault(label, []).append(self._measure(probe))
            except TeamError as error:
                outcome.errors[label] = str(error)
                self._teams.pop(probe.setup).close(patience=0)

    def _measure(self, probe: Probe) -> float:
        setup = probe.setup
        if setup not in self._teams:
            self._teams[setup] = self._start(setup)
        team = self._teams[setup]
        figure = team.measure(probe)
        self.mapped[setup.library] |= team.mapped
        if setup.fresh:
            self._teams.pop(setup).close()
        return figure

    def _start(self, setup: Setup) -> Team:
        if setup.network not in self._networks:
            self._networks[setup.network] = network.build(setup.network, self, self._directory)
        hosts = self._networks[setup.network]
        enter = hosts[0].enter if hosts else lambda command: command
        path, library = program(setup.program), self._libraries[setup.library]
        if setup.program == "floor":
            return Team(enter([path]), None)

        command: Command
        if setup.program == "mpi_bench":
            command = library.client_command(*_MPIRUN, *setup.options, path)
            if not library.is_rucx:
                library = Library("ucx", OPEN_MPI)
        else:
            elsewhere = [f"--netns=/proc/{host.pid}/ns/net" for host in hosts[1:]]
            command = library.command(path, *setup.options, *elsewhere)
        settings = [*(self._settings if setup.library == "rucx" else []), *setup.env]
        confine = _CONFINE if setup.confined else []
        return Team(enter([*confine, "env", *settings, *command]), library)
