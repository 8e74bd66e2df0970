"""Each cell's speed-up over its fastest peer, and tables of those with the worst first."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cells import Cell
from samples import Placement, best_placement, entrants
from tables import ratio_row, size_label, table, three_digits

WORST = 8
# It makes no pass over data, and would hide every other cell.
APART = "split"


@dataclass(frozen=True)
class Result:
    cell: Cell
    times: dict[str, float]
    exchange: float

    @property
    def peer(self) -> str:
        return min(self.times.keys() - {"anyccl"}, key=self.times.__getitem__)

    @property
    def gain(self) -> float:
        return self.times[self.peer] / self.times["anyccl"]

    def label(self) -> str:
        fresh = ", fresh" * self.cell.is_fresh
        return f"`{self.cell.call}`" + f" at {size_label(self.cell.size)}{fresh}" * (
            self.cell.size > 0
        )


def judge(placements: list[Placement], cells: Iterable[Cell]) -> list[Result]:
    """Leaves out a cell with no peer, or with no placement that all its libraries have had."""
    results = []
    for cell in cells:
        libraries = entrants(placements, cell)
        if "anyccl" in libraries and len(libraries) > 1:
            placement = best_placement(placements, cell)
            times = {it: time for it in sorted(libraries) if (time := placement.time(it, *cell))}
            if len(times) == len(libraries):
                results.append(Result(cell, times, placement.exchange))
    return sorted(results, key=lambda it: it.gain)


def mean(results: Sequence[Result]) -> float:
    return statistics.geometric_mean(it.gain for it in results)


def summary(label: str, results: Sequence[Result]) -> list[str]:
    lowest = min(results, key=lambda it: it.gain)
    return [label, str(len(results)), *ratio_row("", [mean(results), lowest.gain])[1:]]


def report(by_seed: dict[str, list[Result]], drawn: int) -> str:
    everything = sorted((it for each in by_seed.values() for it in each), key=lambda it: it.gain)
    results = [it for it in everything if it.cell.call != APART]
    groups = {seed: [it for it in each if it in results] for seed, each in by_seed.items()}
    if len({it.cell.is_fresh for it in results if it.cell.size}) > 1:
        groups["Untouched inputs"] = [it for it in results if not it.cell.is_fresh]
        groups["Fresh inputs"] = [it for it in results if it.cell.is_fresh]
    for call in dict.fromkeys(it.cell.call for it in results):
        groups[f"`{call}`"] = [it for it in results if it.cell.call == call]
    worst = [
        [
            it.label(),
            three_digits(it.times["anyccl"]),
            f"{it.peer}, {three_digits(it.times[it.peer])}",
            three_digits(it.exchange or None),
            f"**{it.gain:.2f}x**",
        ]
        for it in results[:WORST]
    ]
    heading = ["Worst cells, microseconds", "anyccl", "Fastest peer", "Exchange", "Speed-up"]
    rows = (summary(label, each) for label, each in groups.items() if each)
    parts = [table(heading, worst), table(["2 ranks", "Cells", "Geometric mean", "Lowest"], rows)]
    if results:
        parts.append(
            f"Over {len(results)} cells, the geometric mean is {mean(results):.2f}x "
            f"and the lowest {results[0].gain:.2f}x.\n"
        )
    if apart := next((it for it in everything if it.cell.call == APART), None):
        parts.append(
            f"A split, a barrier and a destroy take {three_digits(apart.times['anyccl'])} "
            f"microseconds, which is {1 / apart.gain:.2f}x the time of {apart.peer}.\n"
        )
    if missing := drawn - len(everything):
        parts.append(f"Left out, with no peer or no common placement: {missing} cells.\n")
    return "\n".join(parts)


def every_time(results: Sequence[Result]) -> str:
    libraries = ["anyccl", *sorted({name for it in results for name in it.times} - {"anyccl"})]
    rows = (
        [
            f"{it.cell.name} {it.cell.size}",
            f"{it.gain:.2f}x",
            three_digits(it.exchange or None),
            *(three_digits(it.times.get(name)) for name in libraries),
        ]
        for it in sorted(results, key=lambda it: it.gain)
    )
    return table(["Cell, microseconds", "Speed-up", "Exchange", *libraries], rows)
