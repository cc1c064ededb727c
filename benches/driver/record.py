"""The figures in docs/: writing them, and holding a run against them."""

import json

from driver import report
from driver.model import STATES, SUBJECT, Outcome, Score
from harness import REPO

PAGE = REPO / "docs/performance.md"
PLOT = PAGE.with_suffix(".svg")
FIGURES = PAGE.with_suffix(".json")

#: The rows that the page shows. They include the worst misses, as well as the gains.
HEADLINES = {
    *(
        f"pattern{family} {word}"
        for family in ("", " with Intel MPI", " sweep", " sweep with Intel MPI", " tcp", " mpich")
        for word in ("mean", "worst")
    ),
    "pattern halo 128 KiB",
    "pattern pipeline 64 B",
    "pattern multiple one thread 8 B",
    "pattern multiple two threads 8 B",
    "application LAMMPS",
    "application GROMACS",
    "application PETSc CG",
    "application NIXL scattered blocks",
    "application Dask shuffle",
    "shm tag latency 8 B",
    "shm tag latency 64 KiB",
    "shm tag latency 1 MiB",
    "shm tag stream 8 B",
    "shm tag stream 4 KiB",
    "shm tag stream 1 MiB",
    "shm put registered stream 8 B",
    "shm get registered stream 1 MiB",
    "shm sleeping latency 8 B",
    "shm peer-error latency 8 B",
    "shm busy target fetch-and-add 8 B",
    "shm mpi task counter",
    "tcp busy target get 8 B",
    "tcp busy target fetch-and-add 8 B",
    "tcp service thread's share",
    "tcp mpi task counter",
    "tcp both asleep 16 MiB",
    "tcp tag latency 8 B",
    "tcp tag stream 8 B",
    "tcp tag stream 1 MiB",
    "mixed tag latency 8 B",
    "mixed tag stream to UCX 8 B",
    "mixed tag stream to UCX 1 MiB",
    "mixed tag stream from UCX 1 MiB",
    "mixed put stream from UCX 1 MiB",
    "mixed get latency to UCX 8 B",
    "match posted any-source 20000 queued",
    "create context and worker",
    "memory per rank of 128",
}

_BEGIN, _END = "<!-- figures: begin -->", "<!-- figures: end -->"
#: A library against itself is this far from a tie, even where its rounds agree.
_NOISE = 0.1

#: By row: its ratio, its spread, its ratio in each state of the cores that was seen, and medians.
Recorded = dict[str, dict[str, float]]


def _table(outcomes: list[Outcome]) -> str:
    rule = ["---", "--:", "--:", "--:", "--:", "---", "---", "---"]
    lines = [report.HEADER, rule, *map(report.cells, outcomes)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def with_figures(page: str, outcomes: list[Outcome]) -> str:
    before, _, rest = page.partition(_BEGIN)
    _, end, after = rest.partition(_END)
    if not end:
        raise ValueError(f"{PAGE} lacks the markers {_BEGIN} and {_END}")
    paragraphs = [
        f"{before}{_BEGIN}",
        f"These figures were measured on {report.machine()}.\n"
        f"[{FIGURES.name}]({FIGURES.name}) has all {len(outcomes)} rows. Their verdicts are "
        f"{report.tally(outcomes)}.",
        f"![Latency and bandwidth by message size]({PLOT.name})",
        _table([outcome for outcome in outcomes if outcome.row.name in HEADLINES]),
        f"{_END}{after}",
    ]
    return "\n\n".join(paragraphs)


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")


def _line(outcome: Outcome) -> str:
    row = report.summary(outcome)
    medians = {label: _rounded(median) for label, median in row["medians"].items()}
    figures = {name: _rounded(row[name]) for name in ("ratio", "spread", *STATES)}
    return json.dumps(row | figures | {"medians": medians})


def as_json(outcomes: list[Outcome]) -> str:
    """Each row has a line of its own, for grep and diff."""
    rows = ",\n".join(map(_line, outcomes))
    return f'{{"machine": {json.dumps(report.machine())}, "rows": [\n{rows}\n]}}\n'


def recorded_ratios(figures: str) -> Recorded:
    rows = [row for row in json.loads(figures)["rows"] if row["ratio"] is not None]
    keys = ("ratio", "spread", *STATES)
    return {
        row["name"]: {key: row[key] for key in keys if row[key] is not None} | row["medians"]
        for row in rows
    }


def _comparable(before: dict[str, float], outcome: Outcome) -> list[tuple[float, float]]:
    """Recorded ratios with this run's, for the same state of the cores where that is known."""
    now = {state: ratio for state in STATES if (ratio := outcome.ratio_when(state))}
    if (now and before.keys() & set(STATES)) or outcome.row.score is Score.SUMMARY:
        return [(before[state], ratio) for state, ratio in now.items() if state in before]
    return [(before["ratio"], outcome.ratio)] if outcome.ratio else []


def regressions(recorded: Recorded, outcomes: list[Outcome]) -> list[str]:
    """The points of the sweeps have too few rounds to be held to this."""
    found = []
    for outcome in outcomes:
        row = outcome.row
        if row.series or outcome.ratio is None:
            continue
        if row.name not in recorded:
            found.append(f"{row.name}: no ratio is recorded")
            continue
        cost, cost_before = outcome.figure(SUBJECT), recorded[row.name].get(SUBJECT)
        # A ratio also falls when the machine favours the other library for a while.
        if row.score is Score.SPEED and cost and cost_before and cost <= cost_before:
            continue
        spread = max(recorded[row.name]["spread"], outcome.spread)
        for before, ratio in _comparable(recorded[row.name], outcome):
            kept = before / ratio if row.score is Score.GROWTH else ratio / before
            if kept < (1 - spread) * (1 - _NOISE):
                found.append(f"{row.name}: {ratio:.2f}, recorded {before:.2f}, spread {spread:.0%}")
    return found
