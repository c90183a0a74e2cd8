"""The figures of one race, and who leads."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from .running import Sample

UNITS = {"latency": "µs", "rate": "M/s", "bandwidth": "GB/s"}
Rivals = Mapping[str, Sequence[str]]  # for each of ours, those whose best it must beat
Field = Mapping[str, Callable[[], list[Sample]]]


def speed(case: str, figure: float) -> float:
    return 1 / figure if case.startswith("latency") else figure


def upper_quartile(case: str, figures: Sequence[float]) -> float:
    """A shared host only ever slows a run, but the very best may be a fluke."""
    return sorted(figures, key=lambda figure: -speed(case, figure))[len(figures) // 4] if figures else math.nan


@dataclass(frozen=True)
class Table:
    title: str
    figures: dict[str, dict[str, float]]  # by case, then by contender; NaN where it has none
    rivals: Rivals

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


def race(title: str, field: Field, rivals: Rivals, rounds: int) -> list[Table]:
    """Contenders take turns in a shuffled order. Each distance between the cores gets a table, commoner first."""
    runs: dict[str, list[list[Sample]]] = {name: [] for name in field}
    for _ in range(rounds):
        for name in random.sample(list(field), len(field)):
            if runs[name] != [[]]:  # one that could not even start is not asked again
                runs[name].append(field[name]())
    samples = [(name, sample) for name in field for run in runs[name] for sample in run]
    tables = []
    for group in _by_distance(samples):
        figures = defaultdict(list)
        for name, sample in group:
            figures[sample.case, name].append(sample.figure)
        # A contender that was never seen at this distance might have won.
        met = {(sample.case, name) for name, sample in samples}
        cases = dict.fromkeys(sample.case for name, sample in samples if name in rivals)
        whole = [case for case in cases if all(figures[case, name] for name in field if (case, name) in met)]
        trips = [trip for _, sample in group for trip in sample.trips]
        rows = {case: {name: upper_quartile(case, figures[case, name]) for name in field} for case in whole}
        if rows:
            tables.append(Table(f"{title}, {median(trips):.2f} µs apart" if trips else title, rows, rivals))
    return tables


def _by_distance(samples: list[tuple[str, Sample]]) -> list[list[tuple[str, Sample]]]:
    """Those whose cores stayed near, and those whose cores stayed far. One whose distance is unknown is in both."""
    trips = sorted(trip for _, sample in samples for trip in sample.trips)
    if not trips:
        return [samples]
    border = 2 * trips[len(trips) // 100]
    groups = [[it for it in samples if all((trip < border) == near for trip in it[1].trips)] for near in (True, False)]
    return sorted((group for group in groups if any(sample.trips for _, sample in group)), key=len, reverse=True)


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its head."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cell(figure: float, style: str) -> str:
    return "-" if math.isnan(figure) else f"{figure:.0f}" if figure >= 1000 else format(figure, style)
