"""`torch.distributed`'s calls, on NumPy arrays and anything with DLPack or the buffer protocol.

Roots and peers are ranks of the world, whatever the group. A call blocks and gives `None`, or with
`async_op` gives a `Work`. With a `stream` it runs in that stream's order, and gives one too.
"""

from __future__ import annotations

import array
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from ._arrays import ArrayBatch
from ._elements import Op, PreMulSum
from ._groups import (
    WORLD,
    Store,
    abort_process_group,
    allocate,
    communicator,
    destroy_process_group,
    get_rank,
    get_world_size,
    init_process_group,
    is_initialized,
    new_group,
    new_stream,
    rank_in,
    report,
    try_plain,
)
from ._native import Memory, Stream
from ._windows import Window, WindowView
from ._work import Work

if sys.version_info >= (3, 11):
    from typing import Unpack
elif TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = [
    "WORLD",
    "Memory",
    "Op",
    "P2POp",
    "PreMulSum",
    "Store",
    "Stream",
    "Window",
    "WindowView",
    "Work",
    "abort_process_group",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "allocate",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "broadcast_object_list",
    "create_window",
    "destroy_process_group",
    "gather",
    "get_rank",
    "get_world_size",
    "init_process_group",
    "irecv",
    "is_initialized",
    "isend",
    "new_group",
    "new_stream",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "report",
    "scatter",
    "send",
]


class _How(TypedDict, total=False):
    async_op: bool
    stream: Stream | None


def _start(group: int, add: Callable[[ArrayBatch], None], stream: Stream | None) -> Work:
    batch = ArrayBatch(communicator(group), stream)
    add(batch)
    return Work(batch.comm.start(batch.calls, stream, (batch.owners, stream)), batch.copies)


def _call(
    group: int,
    add: Callable[[ArrayBatch], None],
    /,
    async_op: bool = False,
    stream: Stream | None = None,
) -> Work | None:
    if async_op or stream:
        return _start(group, add, stream)
    batch = ArrayBatch(communicator(group))
    add(batch)
    batch.run()
    return None


def barrier(group: int = WORLD, **how: Unpack[_How]) -> Work | None:
    if (work := try_plain(group, "barrier", None, None, "sum", 0, how)) is NotImplemented:
        return _call(group, ArrayBatch.barrier, **how)
    return work


def broadcast(tensor: Any, src: int, group: int = WORLD, **how: Unpack[_How]) -> Work | None:
    root = rank_in(group, src, "src")
    if (work := try_plain(group, "broadcast", tensor, tensor, "sum", root, how)) is NotImplemented:
        return _call(group, lambda it: it.broadcast(tensor, root), **how)
    return work


def all_reduce(
    tensor: Any, op: Op | PreMulSum = "sum", group: int = WORLD, **how: Unpack[_How]
) -> Work | None:
    if (work := try_plain(group, "all_reduce", tensor, tensor, op, 0, how)) is NotImplemented:
        return _call(group, lambda it: it.all_reduce(tensor, op), **how)
    return work


def reduce(
    tensor: Any, dst: int, op: Op | PreMulSum = "sum", group: int = WORLD, **how: Unpack[_How]
) -> Work | None:
    root = rank_in(group, dst, "dst")
    if (work := try_plain(group, "reduce", tensor, tensor, op, root, how)) is NotImplemented:
        return _call(group, lambda it: it.reduce(tensor, root, op), **how)
    return work


def all_gather(
    tensor_list: Sequence[Any], tensor: Any, group: int = WORLD, **how: Unpack[_How]
) -> Work | None:
    """The ranks' arrays may differ in size."""
    return _call(group, lambda it: it.all_gather(tensor_list, tensor), **how)


def all_gather_into_tensor(
    output_tensor: Any, input_tensor: Any, group: int = WORLD, **how: Unpack[_How]
) -> Work | None:
    if (
        work := try_plain(group, "all_gather", output_tensor, input_tensor, "sum", 0, how)
    ) is NotImplemented:
        return _call(group, lambda it: it.all_gather_single(output_tensor, input_tensor), **how)
    return work


def reduce_scatter(
    output: Any,
    input_list: Sequence[Any],
    op: Op | PreMulSum = "sum",
    group: int = WORLD,
    **how: Unpack[_How],
) -> Work | None:
    """The ranks' outputs may differ in size."""
    return _call(group, lambda it: it.reduce_scatter(output, input_list, op), **how)


def reduce_scatter_tensor(
    output: Any, input: Any, op: Op | PreMulSum = "sum", group: int = WORLD, **how: Unpack[_How]
) -> Work | None:
    if (work := try_plain(group, "reduce_scatter", output, input, op, 0, how)) is NotImplemented:
        return _call(group, lambda it: it.reduce_scatter_single(output, input, op), **how)
    return work


def gather(
    tensor: Any,
    gather_list: Sequence[Any] | None = None,
    dst: int = 0,
    group: int = WORLD,
    **how: Unpack[_How],
) -> Work | None:
    root, outputs = rank_in(group, dst, "dst"), () if gather_list is None else gather_list
    return _call(group, lambda it: it.gather(outputs, tensor, root), **how)


def scatter(
    tensor: Any,
    scatter_list: Sequence[Any] | None = None,
    src: int = 0,
    group: int = WORLD,
    **how: Unpack[_How],
) -> Work | None:
    root, inputs = rank_in(group, src, "src"), () if scatter_list is None else scatter_list
    return _call(group, lambda it: it.scatter(tensor, inputs, root), **how)


def all_to_all(
    output_tensor_list: Sequence[Any],
    input_tensor_list: Sequence[Any],
    group: int = WORLD,
    **how: Unpack[_How],
) -> Work | None:
    return _call(group, lambda it: it.all_to_all(output_tensor_list, input_tensor_list), **how)


def all_to_all_single(
    output: Any,
    input: Any,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: int = WORLD,
    **how: Unpack[_How],
) -> Work | None:
    """Splits count rows of dimension 0. With none, that side's parts are equal."""
    if output_split_sizes is None and input_split_sizes is None:
        work = try_plain(group, "all_to_all_v", output, input, "sum", 0, how)
        if work is not NotImplemented:
            return work
    receives, sends = (() if it is None else it for it in (output_split_sizes, input_split_sizes))
    return _call(group, lambda it: it.all_to_all_single(output, input, receives, sends), **how)


def _message(collective: str, tensor: Any, peer: int, group: int, **how: Unpack[_How]) -> Any:
    if (work := try_plain(group, collective, tensor, tensor, "sum", peer, how)) is NotImplemented:
        return _call(group, lambda it: getattr(it, collective)(tensor, peer), **how)
    return work


def send(tensor: Any, dst: int, group: int = WORLD) -> None:
    _message("send", tensor, rank_in(group, dst, "dst"), group)


def recv(tensor: Any, src: int, group: int = WORLD) -> None:
    _message("recv", tensor, rank_in(group, src, "src"), group)


def isend(tensor: Any, dst: int, group: int = WORLD, *, stream: Stream | None = None) -> Work:
    peer = rank_in(group, dst, "dst")
    work: Work = _message("send", tensor, peer, group, async_op=True, stream=stream)
    return work


def irecv(tensor: Any, src: int, group: int = WORLD, *, stream: Stream | None = None) -> Work:
    peer = rank_in(group, src, "src")
    work: Work = _message("recv", tensor, peer, group, async_op=True, stream=stream)
    return work


@dataclass(frozen=True)
class P2POp:
    """One call of a batch. `op` is `isend` or `irecv`."""

    op: Callable[..., Work]
    tensor: Any
    peer: int
    group: int = WORLD


def batch_isend_irecv(p2p_op_list: Sequence[P2POp], *, stream: Stream | None = None) -> list[Work]:
    """Starts calls that progress together, and gives one `Work` for them all."""
    groups = {each.group for each in p2p_op_list}
    if len(groups) != 1 or not {each.op for each in p2p_op_list} <= {isend, irecv}:
        raise ValueError("p2p_op_list must hold isend and irecv calls of one group")

    def add(batch: ArrayBatch) -> None:
        for each in p2p_op_list:
            call = batch.send if each.op is isend else batch.recv
            call(each.tensor, rank_in(each.group, each.peer, "peer"))

    return [_start(groups.pop(), add, stream)]


def create_window(nbytes: int, group: int = WORLD, *, memory: Memory | None = None) -> Window:
    """Makes a window of `nbytes` zero bytes on each rank's device. The whole group calls it.

    With `memory` from `allocate`, the window is the start of that, and keeps its contents.
    """
    return Window(communicator(group), nbytes, memory)


def all_gather_object(object_list: list[Any], obj: Any, group: int = WORLD) -> None:
    """It uses pickle, so each rank can run code on the others."""
    ranks, own = get_world_size(group), pickle.dumps(obj)
    if len(object_list) != ranks:
        raise ValueError(f"object_list has {len(object_list)} entries for {ranks} ranks")
    sizes = array.array("q", [0] * ranks)
    all_gather_into_tensor(sizes, array.array("q", [len(own)]), group)
    parts = [bytearray(size) for size in sizes]
    all_gather(parts, own, group)
    object_list[:] = map(pickle.loads, parts)


def broadcast_object_list(object_list: list[Any], src: int = 0, group: int = WORLD) -> None:
    """It uses pickle, so `src` can run code on the others."""
    own = pickle.dumps(object_list) if src == get_rank() else b""
    size = array.array("q", [len(own)])
    broadcast(size, src, group)
    data = own or bytearray(size[0])
    broadcast(data, src, group)
    if not own:
        object_list[:] = pickle.loads(data)
