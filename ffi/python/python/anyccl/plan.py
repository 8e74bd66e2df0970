"""A chunk language, in which to write a collective algorithm and have it proved right."""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ._errors import PlanError
from ._native import Proved

__all__ = ["Chunks", "Plan", "PlanError", "Postcondition", "Proved"]

_INPUT, _OUTPUT, _SCRATCH = range(3)
_Place = tuple[int, int, int, int]


@dataclass(frozen=True)
class Chunks:
    """One chunk of some rank's, or several in a row: a place, whatever it holds at the time."""

    # The rank, the buffer, the first index and the count.
    _place: _Place


@dataclass(frozen=True)
class Postcondition:
    """A collective of your own, in which each rank has so many chunks of input and of output.

    `expected` gives an output's `(rank, index)` those of the inputs whose reduction it must hold.
    """

    inputs: int
    outputs: int
    expected: Mapping[tuple[int, int], Iterable[tuple[int, int]]]


def _callers_line() -> int:
    return sys._getframe(2).f_lineno


class Plan:
    """Copies and reductions, which mean what they would if done one after another.

    `chunks` is how many a call's count is cut into: those of each rank's part, or of the whole
    buffer in an all-reduce, a broadcast or a reduce. It is chosen for calls whose larger buffer has
    `min_bytes` to `max_bytes`.
    """

    def __init__(
        self,
        name: str,
        collective: str | Postcondition,
        ranks: int,
        chunks: int = 1,
        *,
        in_place: bool = False,
        root: int = 0,
        min_bytes: int = 0,
        max_bytes: int = 2**64 - 1,
    ) -> None:
        self._heading = (name, ranks, in_place, _callers_line())
        self._goal: tuple[object, object, object] = (collective, chunks, root)
        if isinstance(collective, Postcondition):
            expected = [(output, list(inputs)) for output, inputs in collective.expected.items()]
            self._goal = (collective.inputs, collective.outputs, expected)
        self._sizes = (min_bytes, max_bytes)
        self._transfers: list[tuple[_Place, _Place, bool, int, int]] = []

    def input(self, rank: int, index: int, count: int = 1) -> Chunks:
        """Only in place can it be written."""
        return _chunks(rank, _INPUT, index, count)

    def output(self, rank: int, index: int, count: int = 1) -> Chunks:
        """Unless it is the input's too, it starts unwritten."""
        return _chunks(rank, _OUTPUT, index, count)

    def scratch(self, rank: int, index: int, count: int = 1) -> Chunks:
        """It starts unwritten."""
        return _chunks(rank, _SCRATCH, index, count)

    def copy(self, source: Chunks, to: Chunks, *, channel: int = 0) -> Chunks:
        """Copies `source` over `to`, and gives `to`."""
        self._transfers.append((_place_of(source), _place_of(to), False, channel, _callers_line()))
        return to

    def reduce(self, source: Chunks, into: Chunks, *, channel: int = 0) -> Chunks:
        """Reduces `source` into what `into` holds, and gives `into`."""
        self._transfers.append((_place_of(source), _place_of(into), True, channel, _callers_line()))
        return into

    def verify(self) -> Proved:
        """Proves it right, or raises `PlanError` with the line that is to blame."""
        try:
            return Proved._draft(self._heading, self._goal, self._sizes, self._transfers)
        except OverflowError as error:
            raise PlanError(f"a number is negative, or too large: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Proves it, and writes it as an MSCCL file."""
        Path(path).write_text(self.verify().to_xml(), encoding="utf-8")


def _chunks(rank: int, buffer: int, index: int, count: int) -> Chunks:
    for name, number in ("rank", rank), ("index", index), ("count", count):
        if number < 0:
            raise PlanError(f"{name} is {number}, which is negative")
    return Chunks((rank, buffer, index, count))


def _place_of(chunks: Chunks) -> _Place:
    if not isinstance(chunks, Chunks):
        raise TypeError(f"{chunks!r} is not from a plan's input, output or scratch")
    return chunks._place
