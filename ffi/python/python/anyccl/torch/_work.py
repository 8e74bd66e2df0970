"""What a call gives back: one kind that the host waits for, and one that a stream does."""

import atexit
import functools
import itertools
import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor
from torch.futures import Future

from .. import _native, _work
from ._observer import Request, report_wait

_NO_TIMEOUT = timedelta(0)


class _Finisher:
    """The thread that completes futures, and so runs their callbacks, in the order of the ends."""

    _STOP = 0

    def __init__(self) -> None:
        self._queue, self._tokens = _native.Completions(), itertools.count(1)
        self._waiting: dict[int, Callable[[], object]] = {}
        self.thread = threading.Thread(target=self._run, name="anyccl-futures", daemon=True)
        self.thread.start()
        atexit.register(self._stop, os.getpid())

    def after(self, work: _native.Work, action: Callable[[], object]) -> None:
        token = next(self._tokens)
        self._waiting[token] = action
        work.notify(self._queue, token)

    def _run(self) -> None:
        while token := self._queue.get():
            self._waiting.pop(token)()

    def _stop(self, process: int) -> None:
        # A thread that is inside PyTorch when the interpreter ends aborts the process.
        if process == os.getpid():
            self._queue.put(self._STOP)
            self.thread.join(5)


@functools.cache
def _finisher_of(process: int) -> _Finisher:
    return _Finisher()


class HostWork(torch.distributed.Work):
    """Calls that the host waits for. With no `work`, they have ended well already."""

    def __init__(self, results: list[Tensor], work: _work.Work | None = None) -> None:
        super().__init__()
        self._results, self._work = results, work
        self._future: Future[Any] | None = None
        # For a wait that names none.
        self.patience: timedelta | None = None
        self.request: Request | None = None

    def _report_wait(self) -> None:
        if self.request:
            report_wait(self.request)
            self.request = None

    def wait(self, timeout: timedelta | None = _NO_TIMEOUT) -> bool:
        self._report_wait()
        return self._work is None or self._work.wait(timeout or self.patience)

    def is_completed(self) -> bool:
        return self._work is None or self._work.is_completed()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._work.exception() if self._work else None

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> Future[Any]:
        if self._future is None:
            self._future = _future_of(self._work, self._results)
        return self._future


def _future_of(work: _work.Work | None, results: list[Tensor]) -> Future[Any]:
    def outcome(_: object) -> list[Tensor]:
        if work:
            work.wait()
        return results

    # Only an error that a callback raises reaches PyTorch's C++ as one.
    ended: Future[None] = Future()
    future, finisher = ended.then(outcome), _finisher_of(os.getpid())
    # A callback that makes a call may wait for its future, which nothing else would complete.
    if work is None or threading.current_thread() is finisher.thread:
        ended.set_result(None)
    else:
        finisher.after(work._native, lambda: ended.set_result(None))
    return future


class StreamWork(HostWork):
    """Calls on a CUDA stream. Waiting orders the current stream behind them, and returns."""

    def __init__(self, results: list[Tensor], work: _work.Work, stream: torch.cuda.Stream) -> None:
        super().__init__(results, work)
        self._stream, self._event = stream, stream.record_event()
        self._has_failed = work._native.has_failed

    def wait(self, timeout: timedelta | None = _NO_TIMEOUT) -> bool:
        self._report_wait()
        # As with NCCL, a timeout asks for the host to wait too.
        if timeout or self.exception():
            super().wait(timeout)
        torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        return True

    def is_completed(self) -> bool:
        # A failed call holds the stream ahead of the event.
        return super().is_completed() and (self._has_failed() or bool(self._event.query()))

    def get_future(self) -> Future[Any]:
        if self._future is None and not self.exception():
            future: Future[Any] = Future(devices=[self._stream.device])
            # It notes where the current stream is, and holds its users' streams until then.
            with torch.cuda.stream(self._stream):
                future.set_result(self._results)
            self._future = future
        return super().get_future()
