"""Collectives as pure functions, for a compiler's graph.

Each leaves its input alone and returns a new array of the same kind. A group is a plain id from
`anyccl.distributed`, and each result's shape follows from the input's and the group's size.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from . import distributed
from ._arrays import ArrayBatch, is_numpy
from ._elements import Op, PreMulSum
from ._groups import WORLD, communicator, get_world_size, try_plain

__all__ = [
    "all_gather",
    "all_gather_shape",
    "all_reduce",
    "all_reduce_shape",
    "reduce_scatter",
    "reduce_scatter_shape",
]

_Array = TypeVar("_Array")
_Shape = tuple[int, ...]
# Makes an array like the given one, of the given shape.
_Allocate = Callable[[_Array, _Shape], _Array]


def all_reduce_shape(shape: Sequence[int], ranks: int) -> _Shape:
    return tuple(shape)


def all_gather_shape(shape: Sequence[int], ranks: int) -> _Shape:
    """The ranks' arrays, end to end along dimension 0. A scalar counts as one row."""
    rows, *rest = shape or (1,)
    return (rows * ranks, *rest)


def reduce_scatter_shape(shape: Sequence[int], ranks: int) -> _Shape:
    """One rank's equal share of dimension 0."""
    if not shape or shape[0] % ranks:
        raise ValueError(f"{ranks} ranks cannot share the rows of shape {tuple(shape)} equally")
    return (shape[0] // ranks, *shape[1:])


def _empty_like(array: Any, shape: _Shape) -> Any:
    if is_numpy(array):
        return sys.modules["numpy"].empty(shape, array.dtype)
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__().empty(shape, dtype=array.dtype, device=array.device)
    if hasattr(array, "new_empty"):
        return array.new_empty(shape)
    raise TypeError(f"cannot make an array like a {type(array).__name__}: pass allocate")


def _result(
    array: Any, rule: Callable[[Sequence[int], int], _Shape], group: int, allocate: _Allocate[Any]
) -> Any:
    return allocate(array, rule(tuple(array.shape), get_world_size(group)))


def all_reduce(
    tensor: _Array,
    op: Op | PreMulSum = "sum",
    group: int = WORLD,
    *,
    allocate: _Allocate[_Array] = _empty_like,
) -> _Array:
    result: _Array = _result(tensor, all_reduce_shape, group, allocate)
    if try_plain(group, "all_reduce", result, tensor, op, 0, {}) is NotImplemented:
        batch = ArrayBatch(communicator(group))
        batch.all_reduce(tensor, op, result)
        batch.run()
    return result


def all_gather(
    tensor: _Array, group: int = WORLD, *, allocate: _Allocate[_Array] = _empty_like
) -> _Array:
    result: _Array = _result(tensor, all_gather_shape, group, allocate)
    distributed.all_gather_into_tensor(result, tensor, group)
    return result


def reduce_scatter(
    tensor: _Array,
    op: Op | PreMulSum = "sum",
    group: int = WORLD,
    *,
    allocate: _Allocate[_Array] = _empty_like,
) -> _Array:
    result: _Array = _result(tensor, reduce_scatter_shape, group, allocate)
    distributed.reduce_scatter_tensor(result, tensor, op, group)
    return result
