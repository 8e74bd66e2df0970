"""Telling PyTorch's `ExecutionTraceObserver` of a group's calls."""

import functools
import gc
import itertools
from collections.abc import Callable, Sequence

import torch
from torch.profiler import ExecutionTraceObserver

from .._batch import Call

# PyTorch's profiler crashes on a `record_param_comms` that its own C++ has not made.
_NODE = "record_anyccl_comms"
_enter = torch.autograd._record_function_with_args_enter  # type: ignore[attr-defined]
_exit = torch.autograd._record_function_with_args_exit  # type: ignore[attr-defined]

Request = tuple[tuple[int, bool], tuple[str, str]]

# The observers that are running. PyTorch has no quick way to ask.
OBSERVING = {
    id(it)
    for it in gc.get_referrers(ExecutionTraceObserver)
    if type(it) is ExecutionTraceObserver and it.is_running()
}


def _followed(method: Callable[[ExecutionTraceObserver], None]) -> Callable[..., None]:
    @functools.wraps(method)
    def follow(observer: ExecutionTraceObserver) -> None:
        method(observer)
        (OBSERVING.add if observer.is_running() else OBSERVING.discard)(id(observer))

    return follow


for _name in "start", "stop":
    setattr(ExecutionTraceObserver, _name, _followed(getattr(ExecutionTraceObserver, _name)))


class Reporter:
    """Its nodes have NCCL's arguments, and then what they cannot have as tensors and results."""

    def __init__(self, members: Sequence[int], rank: int) -> None:
        self._rank = rank
        self._size, self._numbers = len(members), itertools.count(1)
        stride = members[1] - members[0] if len(members) > 1 else 1
        is_regular = stride > 0 and all(b - a == stride for a, b in itertools.pairwise(members))
        self._layout = (members[0], stride, self._size) if is_regular else (-1, -1, self._size)
        self._members = () if is_regular else tuple(members)

    def report(
        self, calls: Sequence[Call], group: tuple[str, str], is_async: bool
    ) -> Request | None:
        """Gives what a wait for them is to report, unless they block."""
        request = (next(self._numbers), False), group
        # Calls that are made together must not wait for each other.
        is_async = is_async or len(calls) > 1
        for it in calls:
            sends = tuple(it.send_parts[0]) if it.send_parts else ()
            receives = tuple(it.recv_parts[0]) if it.recv_parts else ()
            sizes = self._sizes(it, sends, receives)
            sides = (it.root or 0, it.collective, sends, receives, *self._layout, is_async)
            _exit(_enter(_NODE, *request, *sides, "anyccl", it.data_type, *sizes, self._members))
        return request if is_async else None

    def _sizes(self, it: Call, sends: Sequence[int], receives: Sequence[int]) -> tuple[int, int]:
        sent = it.length * (self._size if it.collective == "reduce_scatter" else 1)
        is_gatherer = it.collective == "gather" and it.root == self._rank
        got = it.length * (self._size if is_gatherer or it.collective == "all_gather" else 1)
        return sum(sends) if sends else sent, sum(receives) if receives else got


def report_wait(request: Request) -> None:
    _exit(_enter(_NODE, *request, 0, "wait", (), (), -1, -1, 1))
