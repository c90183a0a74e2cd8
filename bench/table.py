"""The figures of one race, and who leads."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from .running import Figures

UNITS = {"latency": "µs", "rate": "M/s", "bandwidth": "GB/s"}


def speed(case: str, figure: float) -> float:
    return 1 / figure if case.startswith("latency") else figure


def second_best(case: str, rounds: Sequence[Figures]) -> float:
    """A shared host only ever slows a run, but the very best may be a fluke."""
    figures = sorted((run[case] for run in rounds if case in run), key=lambda figure: -speed(case, figure))
    return figures[:2][-1] if figures else math.nan


@dataclass(frozen=True)
class Table:
    title: str
    figures: dict[str, Figures]  # by case, then by contender; NaN where it has none
    rivals: Mapping[str, Sequence[str]]  # for each of ours, those whose best it must beat

    def lead(self, case: str, ours: str) -> float:
        """Above 1, it is ahead."""
        row = self.figures[case]
        speeds = [speed(case, row[rival]) for rival in self.rivals[ours] if not math.isnan(row[rival])]
        return speed(case, row[ours]) / max(speeds, default=math.nan)

    def __str__(self) -> str:
        names = list(next(iter(self.figures.values())))
        rows = [[self.title, "", *names, *(f"lead: {ours}" for ours in self.rivals)]]
        for case, row in self.figures.items():
            leads = [_cell(self.lead(case, ours), ".2f") for ours in self.rivals]
            rows.append([case, UNITS[case.split("-")[0]], *(_cell(row[name], ".3g") for name in names), *leads])
        columns, blanks = [self._leads(ours) or [math.nan] for ours in self.rivals], [""] * (1 + len(names))
        rows.append(["geometric mean", *blanks, *(_cell(geometric_mean(column), ".2f") for column in columns)])
        rows.append(["worst", *blanks, *(_cell(min(column), ".2f") for column in columns)])
        return markdown(rows)

    def _leads(self, ours: str) -> list[float]:
        return [lead for case in self.figures if not math.isnan(lead := self.lead(case, ours))]


def race(
    title: str, field: Mapping[str, Callable[[], Figures]], rivals: Mapping[str, Sequence[str]], rounds: int
) -> Table:
    """Contenders take turns within each round, so that all meet the same moods of the machine."""
    runs: dict[str, list[Figures]] = {name: [] for name in field}
    for _ in range(rounds):
        for name, run in field.items():
            if runs[name] != [{}]:  # one that could not even start is not asked again
                runs[name].append(run())
    cases = runs[next(iter(rivals))][0]
    return Table(title, {case: {name: second_best(case, runs[name]) for name in field} for case in cases}, rivals)


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its head."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cell(figure: float, style: str) -> str:
    return "-" if math.isnan(figure) else f"{figure:.0f}" if figure >= 1000 else format(figure, style)
