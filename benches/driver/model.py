"""What a row of the report measures, and how it is judged."""

import enum
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Literal

KIB, MIB = 1 << 10, 1 << 20
#: The library against itself scores this low, so it counts as meeting a target of 1.0.
PARITY = 0.97

#: "host" is no namespace: a RoCE port works only in that of its network interface.
Network = Literal["loopback", "host", "capped flows", "one link", "two links"]
#: Whether the two cores share a cache.
Cores = Literal["near", "far"]
STATES: tuple[Cores, ...] = ("near", "far")
Application = Literal["lammps", "gromacs", "petsc", "nixl", "dask"]


@dataclass(frozen=True)
class Setup:
    """How a team of processes is started. Probes with equal setups share one."""

    program: Literal["ucp_bench", "mpi_bench", "mpich_bench", "intel_bench", "floor"] = "ucp_bench"
    #: "rucx" stands for the prefix under test.
    library: Literal["rucx", "ucx"] = "rucx"
    #: For the program, or for mpirun.
    options: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    network: Network = "loopback"
    #: Without capabilities and with 1,024 descriptors.
    confined: bool = False
    #: New processes for every round.
    fresh: bool = False
    #: For a program that mpirun starts.
    arguments: tuple[str, ...] = ()
    #: Runs in place of the program, once for every round.
    application: Application | None = None
    #: The library of the second of two ranks, if that is the other one.
    second: Literal["rucx", "ucx"] | None = None


@dataclass(frozen=True)
class Probe:
    """One side of a comparison. Its figure is a cost: lower is better."""

    setup: Setup
    case: str
    size: int
    window: int = 64
    milliseconds: int = 20

    @property
    def on_ucx(self) -> "Probe":
        return replace(self, setup=replace(self.setup, library="ucx", second=None))


class Unit(enum.Enum):
    TIME = enum.auto()
    #: Shown as messages or bytes a second.
    RATE = enum.auto()
    BYTES = enum.auto()
    COUNT = enum.auto()
    FACTOR = enum.auto()
    SHARE = enum.auto()


class Score(enum.Enum):
    #: The best baseline's cost over the subject's; at least the target.
    SPEED = enum.auto()
    #: The subject's cost over the baseline's; at most the target.
    GROWTH = enum.auto()
    #: The subject's own figure; under the target.
    LIMIT = enum.auto()
    #: A ratio that sums other rows up; at least the target.
    SUMMARY = enum.auto()


SUBJECT = "rucx"


@dataclass(frozen=True)
class Family:
    """Rows that are summed up together, each by its speed over the best of `peers`."""

    name: str
    peers: tuple[str, ...]
    #: The targets for the geometric mean, and for the worst row.
    mean: float
    least: float


@dataclass(frozen=True)
class Row:
    name: str
    unit: Unit
    subject: Probe
    baselines: dict[str, Probe]
    target: float | None
    score: Score = Score.SPEED
    #: Measured and shown, but not judged.
    extras: dict[str, Probe] = field(default_factory=dict)
    rounds: int = 15
    #: The sweep that it is a point of.
    series: str | None = None
    families: tuple[Family, ...] = ()

    @property
    def probes(self) -> dict[str, Probe]:
        return {SUBJECT: self.subject, **self.baselines, **self.extras}


@dataclass
class Outcome:
    row: Row
    #: Each probe's figure in each round.
    samples: dict[str, list[float]] = field(default_factory=dict)
    #: Why a probe gave no figure.
    errors: dict[str, str] = field(default_factory=dict)
    #: The state of the cores for each sample, where it could be told.
    cores: dict[str, list[Cores | None]] = field(default_factory=dict)
    #: For a summary: what it stands for, and the spread of those rows.
    note: str = ""
    known_spread: float | None = None
    known_states: dict[Cores, float] = field(default_factory=dict)

    def extend(self, later: "Outcome") -> None:
        for label, samples in later.samples.items():
            self.samples.setdefault(label, []).extend(samples)
        for label, cores in later.cores.items():
            self.cores.setdefault(label, []).extend(cores)
        self.errors |= later.errors

    def figure(self, label: str) -> float | None:
        samples = self.samples.get(label)
        return median(samples) if samples and label not in self.errors else None

    @property
    def failed(self) -> bool:
        return any(self.figure(label) is None for label in [SUBJECT, *self.row.baselines])

    def speed_over(self, label: str) -> float:
        return median_ratio(self.samples[label], self.samples[SUBJECT])

    @property
    def ratio(self) -> float | None:
        if self.row.score is Score.SUMMARY:
            return self.figure(SUBJECT)
        if self.failed or not self.row.baselines:
            return None
        speed = min(map(self.speed_over, self.row.baselines))
        return 1 / speed if self.row.score is Score.GROWTH else speed

    def ratio_when(self, state: Cores) -> float | None:
        """The ratio of the medians of the samples in that state, if each probe has two."""
        if self.row.score is Score.SUMMARY:
            return self.known_states.get(state)
        medians = []
        for label in [SUBJECT, *self.row.baselines]:
            pairs = zip(self.samples.get(label, []), self.cores.get(label, []), strict=False)
            chosen = [figure for figure, cores in pairs if cores == state]
            if len(chosen) < 2 or self.row.score is not Score.SPEED:
                return None
            medians.append(median(chosen))
        return min(medians[1:]) / medians[0] if self.row.baselines else None

    @property
    def spread(self) -> float:
        """How far the rounds' ratios lie apart, without the extremes, as a part of the highest."""
        if self.known_spread is not None or self.ratio is None:
            return self.known_spread or 0
        best = self.samples[min(self.row.baselines, key=self.speed_over)]
        ratios = sorted(a / b for a, b in zip(best, self.samples[SUBJECT], strict=True))
        inner = ratios[1:-1] if len(ratios) > 5 else ratios
        return 1 - inner[0] / inner[-1]

    @property
    def verdict(self) -> Literal["met", "missed", "failed", ""]:
        target = self.row.target
        value = self.figure(SUBJECT) if self.row.score is Score.LIMIT else self.ratio
        if value is None:
            return "failed"
        if target is None:
            return ""
        met = {
            Score.SPEED: value >= (PARITY if target == 1 else target),
            Score.SUMMARY: value >= target,
            Score.GROWTH: value <= target,
            Score.LIMIT: value < target,
        }
        return "met" if met[self.row.score] else "missed"


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    """The median of the ratios of rounds that ran next to each other."""
    return median(a / b for a, b in zip(numerators, denominators, strict=True))


def size_name(size: int) -> str:
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if size >= unit and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"
