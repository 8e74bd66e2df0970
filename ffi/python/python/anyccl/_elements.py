"""Element types and operators, and what the library makes of them."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

Op = Literal["sum", "prod", "max", "min", "avg", "and", "or", "xor"]


@dataclass(frozen=True)
class PreMulSum:
    """A sum, after each rank has multiplied its input by its own factor."""

    factor: float


class Element(NamedTuple):
    """An array's element, as `lanes` of the library's `wire` type, each of `width` bytes."""

    name: str
    wire: str
    lanes: int
    width: int
    # The library's operator for each of the user's that is defined on it.
    operators: dict[str, str]


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_LINEAR = _same("sum", "avg", "premul_sum")
_FLOAT = _LINEAR | _same("prod", "max", "min")
_INTEGER = _FLOAT | _same("and", "or", "xor")
_BOOL = _same("max", "min", "and", "or", "xor") | {"sum": "max", "prod": "min"}
OPERATORS = list(_INTEGER)

# By the names that NumPy and PyTorch share.
_KNOWN = {
    "bool": ("u8", 1, _BOOL),
    **{f"int{bits}": (f"i{bits}", 1, _INTEGER) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"u{bits}", 1, _INTEGER) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (f"f{bits}", 1, _FLOAT) for bits in (16, 32, 64)},
    **{f"complex{2 * bits}": (f"f{bits}", 2, _LINEAR) for bits in (16, 32, 64)},
    "bfloat16": ("bf16", 1, _FLOAT),
    "float8_e4m3fn": ("f8e4m3", 1, _FLOAT),
    "float8_e5m2": ("f8e5m2", 1, _FLOAT),
}


@functools.cache
def element(name: str, size: int) -> Element:
    """Any other type is moved as its bytes, and has no operator."""
    wire, lanes, operators = _KNOWN.get(name, ("u8", size, {}))
    return Element(name, wire, lanes, size // lanes if lanes else 1, operators)
