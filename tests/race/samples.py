"""Taking times in turns, and finding those that can be compared."""

import os
import random
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cells import Cell
from programs import FOLDER, Command, run

# A virtual machine's cores move between places that share a cache and places that do not, which
# changes every time severalfold. Exchanges within this factor count as the same placement.
SAME_PLACEMENT = 2.0
# Some libraries print their warnings among the samples.
SAMPLE = re.compile(r"(\S+ )?\S+ \d+( [\d.e+-]+){3}")


@dataclass(frozen=True)
class Sample:
    """One library's microseconds for one cell, and a bare exchange's just before and after."""

    library: str
    collective: str
    size: int
    time: float
    before: float
    after: float


@dataclass(frozen=True)
class Turn:
    """A loop that takes the exchange's file, `words` and `cells`, and prints samples."""

    command: Command
    words: Sequence[str | int] = ()
    cells: Sequence[Cell] = ()
    # With none, each line starts with it.
    library: str | None = None
    # Whether it sits out every round but the first.
    is_slow: bool = False
    batch_microseconds: int = 10_000


class Placement:
    """Samples between which the cores did not move."""

    def __init__(self, samples: list[Sample], entrants: dict[Cell, set[str]]) -> None:
        # The libraries that have each cell's call, even if all their samples were disturbed.
        self.entrants = entrants
        self.exchange = statistics.median(sample.before for sample in samples)
        self.times: dict[Cell, dict[str, list[float]]] = defaultdict(dict)
        for it in samples:
            self.times[Cell(it.collective, it.size)].setdefault(it.library, []).append(it.time)
        # In a rare placement, a median may be one noisy sample.
        self.fewest_samples = min(len(it) for each in self.times.values() for it in each.values())

    def time(self, library: str, collective: str, size: int) -> float | None:
        times = self.times[Cell(collective, size)].get(library)
        return statistics.median(times) if times else None


def entrants(placements: list[Placement], cell: Cell) -> set[str]:
    return placements[0].entrants[cell] if placements else set()


def best_placement(placements: list[Placement], cell: Cell) -> Placement:
    """That in which the most libraries have timed the cell, and then the most often."""

    def cover(placement: Placement) -> tuple[int, int, int]:
        counts = [len(it) for it in placement.times[cell].values()]
        return len(counts), min(counts, default=0), sum(counts)

    return max(placements, key=cover)


def play(turn: Turn, can_exchange: bool) -> list[Sample]:
    page = FOLDER / "lines"
    page.write_bytes(bytes(4096))
    arguments = [*turn.words, *(word for cell in turn.cells for word in cell)]
    output = run(
        [*turn.command, page if can_exchange else "-", *map(str, arguments)],
        RACE_BATCH=str(turn.batch_microseconds),
        RACE_PADDING="x" * random.randrange(4096),
    )
    samples = []
    for line in filter(SAMPLE.fullmatch, output.splitlines()):
        words = [turn.library, *line.split()] if turn.library else line.split()
        samples.append(Sample(words[0], words[1], int(words[2]), *map(float, words[3:])))
    return samples


def gaps(turn: Turn, placements: list[Placement], exchange: float) -> Turn:
    """The turn, with only those cells that need it in the placement that has that exchange."""
    present = min(placements, key=lambda it: abs(it.exchange - exchange), default=None)

    def is_needed(cell: Cell) -> bool:
        libraries = entrants(placements, cell)
        if present is None or turn.library not in libraries - present.times[cell].keys():
            return False
        return best_placement(placements, cell).times[cell].keys() != libraries

    return replace(turn, cells=list(filter(is_needed, turn.cells)))


def take(turns: list[Turn], rounds: int, ranks: int = 2, retakes: int = 0) -> list[Placement]:
    """After the rounds, libraries get `retakes` more for the cells that cannot be compared yet."""
    can_exchange = ranks == 2 and len(os.sched_getaffinity(0)) >= ranks
    samples: list[Sample] = []
    for number in range(rounds + retakes):
        playing = [it for it in turns if number == 0 or not it.is_slow]
        if number < rounds:
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
        else:
            placements, exchange = by_placement(samples), samples[-1].after if samples else 0
            playing = [rest for it in playing if (rest := gaps(it, placements, exchange)).cells]
        # A fixed order, or a fixed place for the stack, favours one side by several percent.
        for turn in random.sample(playing, len(playing)):
            samples += play(turn, can_exchange)
    placements = by_placement(samples)
    if not placements:
        print("ci/race: every sample was disturbed; is the machine quiet?", file=sys.stderr)
    return placements


def by_placement(samples: list[Sample]) -> list[Placement]:
    """Leaves out those during which the cores moved, and placements that hardly occurred."""
    groups: list[list[Sample]] = []
    entrants: dict[Cell, set[str]] = defaultdict(set)
    for sample in sorted(samples, key=lambda sample: sample.before):
        entrants[Cell(sample.collective, sample.size)].add(sample.library)
        fast, slow = sorted([sample.before, sample.after])
        if slow > fast * SAME_PLACEMENT:
            continue
        if not groups or sample.before > groups[-1][0].before * SAME_PLACEMENT:
            groups.append([])
        groups[-1].append(sample)
    return [Placement(group, entrants) for group in groups if len(group) >= len(samples) / 20]
