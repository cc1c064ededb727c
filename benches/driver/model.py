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


@dataclass(frozen=True)
class Setup:
    """How a team of processes is started. Probes with equal setups share one."""

    program: Literal["ucp_bench", "mpi_bench", "floor"] = "ucp_bench"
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
        return replace(self, setup=replace(self.setup, library="ucx"))


class Unit(enum.Enum):
    TIME = enum.auto()
    #: Shown as messages or bytes a second.
    RATE = enum.auto()
    BYTES = enum.auto()
    COUNT = enum.auto()
    FACTOR = enum.auto()


class Score(enum.Enum):
    #: The best baseline's cost over the subject's; at least the target.
    SPEED = enum.auto()
    #: The subject's cost over the baseline's; at most the target.
    GROWTH = enum.auto()
    #: The subject's own figure; under the target.
    LIMIT = enum.auto()


SUBJECT = "rucx"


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

    def figure(self, label: str) -> float | None:
        samples = self.samples.get(label)
        return median(samples) if samples and label not in self.errors else None

    @property
    def failed(self) -> bool:
        return any(self.figure(label) is None for label in [SUBJECT, *self.row.baselines])

    @property
    def ratio(self) -> float | None:
        if self.failed or not self.row.baselines:
            return None
        subject = self.samples[SUBJECT]
        baselines = [self.samples[label] for label in self.row.baselines]
        if self.row.score is Score.GROWTH:
            return max(median_ratio(subject, baseline) for baseline in baselines)
        return min(median_ratio(baseline, subject) for baseline in baselines)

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
