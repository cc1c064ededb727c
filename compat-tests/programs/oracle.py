"""Runs seeds and scripts on the two libraries, and decides which of them have failed."""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness import REPO, Compiler, Library, Namespace
from rdma import double

#: As in rules.h.
GRADES = ("common", "promised", "daring")
ON_DOUBLE = ("rc", "ud", "dc")
TRANSPORTS = ("shm", "posix", "tcp", *ON_DOUBLE)

_HERE = Path(__file__).parent
_SUPPORT = REPO / "compat-tests/support"
_SEEDS_PER_PROCESS = 20
#: UCX is only asked whether a script ends, and a wrong "no" merely excuses that script.
_UCX_PATIENCE = 0.5
#: So many runs on UCX alone show a race that it loses once in 60.
_RACE_RUNS = 500
_SETTINGS = {
    # Stock UCX takes 0.4 s to install its memory hooks, and longer to print a backtrace.
    "ucx": {"UCX_MEM_EVENTS": "no", "UCX_HANDLE_ERRORS": "none"},
    "rucx": {
        **double.SETTINGS,
        "RUCX_SHM_DIRS": "/dev/shm",
        "UCX_IB_RX_QUEUE_LEN": "256",
        # Only these tell a rank that an RDMA peer has exited.
        "UCX_KEEPALIVE_INTERVAL": "200ms",
        "UCX_UD_TIMEOUT": "2s",
    },
}
_MIXED = {"RUCX_UCX_PEERS": "y", "UCX_WARN_UNUSED_ENV_VARS": "n"}


def build(compiler: Compiler) -> Path:
    parts = sorted(set(_HERE.glob("*.c")) - {_HERE / "main.c"})
    return compiler(_HERE / "main.c", *parts, _SUPPORT / "data.c", flags=["-O2", f"-I{_SUPPORT}"])


def prepare(compiler: Compiler, net: Namespace, transport: str) -> None:
    """Lets a namespace hold thousands of jobs, whose ranks leave files and sockets behind."""
    if transport in ON_DOUBLE:
        double.install_double(compiler, net)
    net.configure("mount", "-t", "tmpfs", "tmpfs", "/dev/shm")
    net.configure("sh", "-c", "echo 1000 >/proc/sys/net/ipv4/tcp_max_tw_buckets")


@dataclass(frozen=True)
class Outcome:
    #: The seed, or "script".
    name: str
    grade: str
    #: "ok", or what went wrong.
    result: str
    #: What the ranks printed, if it went wrong.
    log: str = ""

    @property
    def ok(self) -> bool:
        return self.result == "ok"

    @property
    def symptom(self) -> str:
        """The result without its numbers and flags, which many seeds have in common."""
        what, _, steps = re.sub(r" in step \d+:", " in:", self.result).partition(" in: ")
        verbs = re.findall(r"(?:^|, of )\d (\w+)", steps)
        what = re.sub(r"^fail rank \d: | \([^)]*\d[^)]*\)| \d+$", "", what)
        return f"{what} in {' of '.join(verbs)}" if verbs else what

    def __str__(self) -> str:
        return f"{self.name} {self.grade} {self.result}\n{self.log}".rstrip()


@dataclass(frozen=True)
class Oracle:
    program: Path
    net: Namespace
    library: Library
    #: How long a job may go without ending a step.
    patience: float = 20
    #: How many jobs run at once. Their ranks sleep for much of the time.
    jobs: int = 4
    #: Further settings.
    env: Mapping[str, str] = field(default_factory=dict)
    #: The stock UCX on which the odd ranks of a job on rucx run, if any.
    peer: Library | None = None

    def script(self, transport: str, seed: int | str) -> str:
        return self._call("print", transport, seed)

    def repair(self, script: str) -> str:
        """Leaves out the steps that break a rule."""
        return self._call("repair", "-", stdin=script)

    def run(self, script: str) -> Outcome:
        (outcome,) = _parse(self._call("run", self.patience, "-", stdin=script))
        return outcome

    def passes_on_ucx(self, script: str, runs: int | None = None) -> bool:
        library = self.peer or Library.find("ucx")
        stock = replace(self, library=library, peer=None, patience=_UCX_PATIENCE)
        return all(stock.run(script).ok for _ in range(runs or (10 if self.peer else 3)))

    def is_failure(self, outcome: Outcome, script: str) -> bool:
        if outcome.ok or not self.library.is_rucx:
            return not outcome.ok
        return self._is_owed(outcome) or self.passes_on_ucx(script)

    def run_seeds(self, transport: str, seeds: Sequence[int]) -> Iterator[tuple[Outcome, bool]]:
        """Each outcome in order, and whether it counts as a failure."""

        def run_batch(first: int) -> list[tuple[Outcome, bool]]:
            batch = seeds[first : first + size]
            outcomes = list(_parse(self._call("seeds", patience, transport, *batch)))
            assert [outcome.name for outcome in outcomes] == list(map(str, batch))
            return [self._judge(transport, outcome) for outcome in outcomes]

        patience = _UCX_PATIENCE if self.peer else self.patience
        size = min(_SEEDS_PER_PROCESS, len(seeds) // self.jobs + 1)
        pool = ThreadPoolExecutor(self.jobs)
        try:
            for judged in pool.map(run_batch, range(0, len(seeds), size)):
                yield from judged
        finally:
            pool.shutdown(cancel_futures=True)

    def _is_owed(self, outcome: Outcome) -> bool:
        """Whether the script must end well, however it ends on UCX."""
        return outcome.grade != "daring" and not self.peer

    def _judge(self, transport: str, outcome: Outcome) -> tuple[Outcome, bool]:
        if outcome.ok:
            return outcome, False
        if not self.library.is_rucx:
            return outcome, outcome.grade == "common"
        if self._is_owed(outcome):
            return outcome, True
        script = self.script(transport, outcome.name)
        if not self.passes_on_ucx(script):
            return outcome, False
        # Its first run was not given long enough to prove a hang. And UCX fails a flush or a
        # close now and then if its peer exits meanwhile, whichever library that peer is on.
        if outcome.result.startswith("hang") or (self.peer and _lost_race(outcome)):
            outcome = replace(self.run(script), name=outcome.name)
        if self.peer and _lost_race(outcome):
            return outcome, self.passes_on_ucx(script, _RACE_RUNS)
        return outcome, not outcome.ok

    def _call(self, *arguments: object, stdin: str = "") -> str:
        """The program has deadlines of its own."""
        command = self.library.command(self.program, *map(str, arguments), valgrind=False)
        kept = {name: os.environ[name] for name in ("PATH", "UCX_LOG_LEVEL") if name in os.environ}
        settings = {**kept, **_SETTINGS[self.library.name], **self.env}
        if self.peer:
            settings |= _SETTINGS["ucx"] | _MIXED | {"PEER_LIBRARY": str(self.peer.prefix / "lib")}
        result = subprocess.run(
            [str(word) for word in self.net.enter(command)],
            env=settings,
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if result.returncode not in (0, 1) or not result.stdout:
            raise RuntimeError(f"{self.program} exited with {result.returncode}: {result.stderr}")
        return result.stdout


def _lost_race(outcome: Outcome) -> bool:
    """Whether an odd rank, which is on UCX, lost a peer and failed where UCX promises nothing."""
    on_ucx = re.match(r"fail rank \d*[13579]:", outcome.result)
    statuses = "Connection reset by remote peer|Endpoint is not connected"
    lost_peer = re.search(statuses, outcome.result + outcome.log)
    return outcome.grade != "common" and on_ucx is not None and lost_peer is not None


def _parse(output: str) -> Iterable[Outcome]:
    pattern = r"^(\w+) (common|promised|daring) (.*)\n((?:    .*\n)*)"
    return [Outcome(*match) for match in re.findall(pattern, output, re.MULTILINE)]
