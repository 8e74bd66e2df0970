"""The calls that are raced, and the sizes and alignments that a seed gives them."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

# loop.c says what the words mean.
COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]
CALLS = [
    *["reduce", "gather", "scatter", "barrier", "all_gather_v", "all_to_all_v"],
    *["send_recv", "ping_pong", "put_signal", "split"],
    *[f"all_reduce,{form}" for form in ("stream", "async", "group,x4")],
    *[f"{name},in_place" for name in ("all_reduce", "all_gather", "all_to_all")],
    *[f"all_reduce,{fold}" for fold in ("f64,max", "i32,sum", "i64,prod", "u8,xor", "bf16,sum")],
]
WITHOUT_DATA = ["barrier", "split"]
# Each call gets one size between each two of these.
BOUNDS = [8, 128, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20]
PAGE_BYTES = 4096


class Cell(NamedTuple):
    """A pair of a loop's arguments."""

    name: str
    size: int

    @property
    def call(self) -> str:
        """The name without what says how the buffers are used."""
        return ",".join(it for it in self.name.split(",") if it != "fresh" and it[0] != "+")

    @property
    def is_fresh(self) -> bool:
        return "fresh" in self.name.split(",")


def grid(names: Sequence[str], sizes: Sequence[int]) -> list[Cell]:
    return [Cell(name, size) for name in names for size in sizes]


def draw(
    seed: int, calls: Sequence[str], inputs: Sequence[str], bounds: Sequence[int]
) -> list[Cell]:
    """A call gets the same cells from a seed, whichever others are drawn with it."""
    cells = []
    for call in calls:
        if call in WITHOUT_DATA:
            cells.append(Cell(call, 0))
            continue
        width = 8 if {"f64", "i64"} & set(call.split(",")) else 4
        for name in named([call], inputs):
            numbers = random.Random(f"{seed} {name}")
            for low, high in zip(bounds, bounds[1:], strict=False):
                size = int(math.exp(numbers.uniform(math.log(low), math.log(high))))
                # That of an element, of malloc, or of a framework.
                alignment = numbers.choice([width, 16, 64])
                send, recv = (numbers.randrange(0, PAGE_BYTES, alignment) for _ in range(2))
                cells.append(Cell(f"{name},+{send}+{recv}", size - size % width))
    return cells


def named(calls: Sequence[str], inputs: Sequence[str]) -> list[str]:
    return [call + ",fresh" * (it == "fresh") for call in calls for it in inputs]
