"""The figures in docs/performance.md: writing them, and holding a run against them."""

from driver import report
from driver.model import Outcome, Score
from harness import REPO

PAGE = REPO / "docs/performance.md"
PLOT = PAGE.with_suffix(".svg")

_BEGIN, _END = "<!-- figures: begin -->", "<!-- figures: end -->"
_TOLERANCE = 0.05


def _split(page: str) -> tuple[str, str, str]:
    before, _, rest = page.partition(_BEGIN)
    figures, end, after = rest.partition(_END)
    if not end:
        raise ValueError(f"{PAGE} lacks the markers {_BEGIN} and {_END}")
    return before, figures, after


def _table(outcomes: list[Outcome]) -> str:
    rule = ["---", "--:", "--:", "---", "---", "---"]
    lines = [report.HEADER, rule, *map(report.cells, outcomes)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def with_figures(page: str, outcomes: list[Outcome]) -> str:
    before, _, after = _split(page)
    paragraphs = [
        f"{before}{_BEGIN}",
        f"Measured on {report.machine()}. Targets: {report.tally(outcomes)}.",
        f"![Latency and bandwidth by message size]({PLOT.name})",
        _table([outcome for outcome in outcomes if not outcome.row.series]),
        "<details><summary>Every size of the sweeps</summary>",
        _table([outcome for outcome in outcomes if outcome.row.series]),
        "</details>",
        f"{_END}{after}",
    ]
    return "\n\n".join(paragraphs)


def recorded_ratios(page: str) -> dict[str, float]:
    column = report.HEADER.index("Ratio")
    lines = [line[2:].split(" | ") for line in _split(page)[1].splitlines() if line[:2] == "| "]
    return {line[0]: float(line[column]) for line in lines if line[column][:1].isdigit()}


def regressions(recorded: dict[str, float], outcomes: list[Outcome]) -> list[str]:
    """The sweeps have too few rounds to be held to this."""
    found = []
    for outcome in outcomes:
        row, ratio = outcome.row, outcome.ratio
        if row.series or ratio is None:
            continue
        if row.name not in recorded:
            found.append(f"{row.name}: no ratio is recorded")
            continue
        before = recorded[row.name]
        kept = ratio / before if row.score is Score.SPEED else before / ratio
        if kept < 1 - _TOLERANCE:
            found.append(f"{row.name}: {ratio:.2f}, recorded {before:.2f}")
    return found
