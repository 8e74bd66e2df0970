"""What a call gives back: one kind that the host waits for, and one that a stream does."""

from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed
from torch import Tensor
from torch.futures import Future

from .. import _work
from ._observer import Request, report_wait
from ._order import is_in_callback

if TYPE_CHECKING:
    from ._launch import Launcher

GpuStream = torch.cuda.Stream | torch.xpu.Stream

_NO_TIMEOUT = timedelta(0)
_init_work = torch.distributed.Work.__init__
# The values of PyTorch's `WorkResult`.
_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)
_SUCCEEDED: Future[int] = Future()
_SUCCEEDED.set_result(_SUCCESS)


class HostWork(torch.distributed.Work):
    """Calls that the host waits for. With no `work`, they have ended well already."""

    # Most works then never need a dictionary.
    __slots__ = "__dict__", "_launcher", "_number", "_results", "_work"

    _future: Future[Any] | None = None
    # For a wait that names none.
    patience: timedelta | None = None
    request: Request | None = None
    # Whether its calls had to wait their turn.
    is_deferred = False

    def __init__(
        self,
        launcher: "Launcher",
        results: list[Tensor],
        work: _work.Work | None = None,
        number: int | None = None,
    ) -> None:
        """`number` counts the group's collectives. Messages have none."""
        _init_work(self)
        self._launcher, self._results = launcher, results
        self._work, self._number = work, number

    def _report_wait(self) -> None:
        if self.request:
            report_wait(self.request)
            self.request = None

    def _hurry(self) -> None:
        is_held_up = self.is_deferred and self._launcher.order.is_in_own_callback()
        if is_held_up and not self.is_completed():
            self._launcher.order.hurry()

    def wait(self, timeout: timedelta | None = _NO_TIMEOUT) -> bool:
        if self.request:
            self._report_wait()
        if self._work is None:
            return True
        self._hurry()
        if (limit := timeout or self.patience) is None:
            return self._work.wait()
        end_extension = self._launcher.timeouts.extend(limit)
        try:
            return self._work.wait(limit)
        finally:
            end_extension()

    def synchronize(self) -> None:
        """On the host, a wait has done all that there is to do."""

    def is_completed(self) -> bool:
        return self._work is None or self._work.is_completed()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._work.exception() if self._work else None

    def result(self) -> list[Tensor]:
        return self._results

    def source_rank(self) -> int:
        source = self._work._native.source() if self._work else None
        if source is None:
            raise ValueError("only a receive that has ended has a source")
        return source

    _source_rank = source_rank

    def get_future(self) -> Future[Any]:
        if self._future is None:
            self._future = self._make_future()
        return self._future

    def _make_future(self) -> Future[Any]:
        work, results, order = self._work, self._results, self._launcher.order
        if not work and (self._number is None or order.is_idle() or is_in_callback()):
            complete: Future[Any] = Future()
            complete.set_result(results)
            return complete

        def outcome(_: object) -> list[Tensor]:
            if work:
                work.wait()
            return results

        # Only an error that a callback raises reaches PyTorch's C++ as one.
        ended: Future[None] = Future()
        future, native = ended.then(outcome), work._native if work else None
        # A callback that makes a call may wait for its future, which nothing else would complete.
        if is_in_callback():
            self._hurry()
            ended.set_result(None)
        elif native and self._number is None:
            native.attend()
            order.complete_apart(native, lambda: ended.set_result(None))
        else:
            is_last = self._number == self._launcher.newest
            order.complete_in_turn(native, future, lambda: ended.set_result(None), is_last)
        return future

    def get_future_result(self) -> Future[Any]:
        """PyTorch's flight recorder asks for it in every call."""
        if not (work := self._work):
            return _SUCCEEDED
        future: Future[int] = Future()
        finisher = self._launcher.order.finisher
        finisher.eventually(work._native, lambda: future.set_result(_result_of(work)))
        return future


def _result_of(work: _work.Work) -> int:
    if not work._native.has_failed():
        return _SUCCESS
    return _TIMEOUT if work._native.has_timed_out() else _COMM_ERROR


class StreamWork(HostWork):
    """Calls on a GPU's stream. Waiting orders the current stream behind them, and returns."""

    def __init__(
        self,
        launcher: "Launcher",
        results: list[Tensor],
        work: _work.Work,
        stream: GpuStream,
    ) -> None:
        super().__init__(launcher, results, work)
        self._stream, self._event = stream, stream.record_event()
        self._gpu = getattr(torch, stream.device.type)
        self._has_failed = work._native.has_failed

    def wait(self, timeout: timedelta | None = _NO_TIMEOUT) -> bool:
        self._report_wait()
        # As with NCCL, a timeout asks for the host to wait too.
        if timeout or self.patience or self.exception():
            super().wait(timeout)
        self.synchronize()
        return True

    def synchronize(self) -> None:
        (current := self._gpu.current_stream(self._stream.device)).wait_event(self._event)
        self._launcher.note_wait(current, self._stream)

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        # A failed call holds the stream ahead of the event.
        return super().is_completed() and (self._has_failed() or bool(self._event.query()))

    def _make_future(self) -> Future[Any]:
        if self.exception():
            return super()._make_future()
        future: Future[Any] = Future(devices=[self._stream.device])
        self._launcher.note_wait(self._gpu.current_stream(self._stream.device), self._stream)
        # It notes where the current stream is, and holds its users' streams until then.
        with self._gpu.stream(self._stream):
            future.set_result(self._results)
        return future
