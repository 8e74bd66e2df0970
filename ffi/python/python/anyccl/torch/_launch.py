"""Running a group's calls in the way that their tensors' device needs."""

import atexit
import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from .. import _native, _watchdog
from .._errors import AbortedError, AnycclError
from .._tags import TagUse
from .._work import Work
from ._devices import kind_of
from ._observer import OBSERVING
from ._order import OUTSTANDING, Order
from ._tensors import TensorBatch, plain_calls
from ._timeouts import Timeouts
from ._work import GpuStream, HostWork, StreamWork

MESSAGES = "send", "recv"


class Launcher:
    def __init__(
        self, comm: _native.Communicator, timeout: timedelta, has_sycl_queues: bool
    ) -> None:
        self._comm, self._make = comm, plain_calls(comm).make
        self.order, self.timeouts = Order(comm.abort), Timeouts(comm, timeout)
        # How many there have been, and the number of the last that no callback of the group made.
        self.collectives = self.newest = 0
        self._is_on_host, self._is_on_cuda = comm.backend == "host", kind_of(comm.backend) == "cuda"
        self._has_streams = self._is_on_cuda or has_sycl_queues
        self._tags = TagUse(comm)
        self._side_streams: dict[object, GpuStream] = {}
        # PyTorch never destroys a stream of its own.
        self._wrapped: dict[int, _native.Stream] = {}
        if self._has_streams:
            _ON_STREAMS.add(self)
            # These leave a failure to the script, as they do with NCCL.
            handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "").strip()
            _watchdog.watch(self, comm, ends_process=handling not in ("0", "2"))

    def drain(self) -> None:
        """Waits for the calls on streams, which need this process though they have returned."""
        if self._wrapped and self in _ON_STREAMS:
            with contextlib.suppress(AbortedError):
                self._comm.drain()

    def close(self) -> None:
        try:
            self.drain()
        finally:
            _ON_STREAMS.discard(self)
            if self.order.is_idle():
                self._comm.close()
            else:
                self.order.in_turn(None, self._comm.close)
            self.order.close()

    def try_plain(
        self,
        collective: str,
        output: Any,
        input: Any,
        op: object,
        root: int,
        tag: int,
        is_async: bool,
    ) -> Any:
        """Makes a call in one step if nothing else has to see it, or gives `NotImplemented`."""
        if OUTSTANDING or OBSERVING or profiler._is_profiler_enabled:
            return NotImplemented
        stream = None
        if not self._is_on_host:
            if is_async or not self._is_on_cuda or not getattr(input, "is_cuda", False):
                return NotImplemented
            stream = self._wrap(torch._C._cuda_getCurrentRawStream(self._comm.device))
        made = self._make(collective, output, input, op, root, tag, is_async, stream)
        if made is NotImplemented:
            return made
        number = None
        if collective not in MESSAGES:
            number = self.newest = self.collectives = self.collectives + 1
        if not is_async:
            return None
        return HostWork(self, [] if output is None else [output], made and Work(made, []), number)

    def launch(self, batch: TensorBatch, is_async: bool, must_wait: bool) -> HostWork:
        """`must_wait` is what the order has said of it."""
        if not (batch.calls and profiler._is_profiler_enabled):
            return self._launch(batch, is_async, must_wait)
        with torch.profiler.record_function(f"anyccl:{batch.calls[0].collective}"):
            return self._launch(batch, is_async, must_wait)

    def _launch(self, batch: TensorBatch, is_async: bool, must_wait: bool) -> HostWork:
        device, number = batch.device, None
        if any(call.collective not in MESSAGES for call in batch.calls):
            number = self.collectives = self.collectives + 1
            if not self.order.is_in_own_callback():
                self.newest = number
        self._tags.note(batch.calls)
        if device and self._is_for_stream(batch, device):
            if must_wait:
                self.order.await_turn()
            return self._on_stream(batch, device, is_async)
        if device:
            _synchronize(device)
        # The thread that copies a result may have another stream than the script.
        for gpu in (it for it in batch.copied_to if it.type != "cpu"):
            batch.copies.append(functools.partial(_synchronize, gpu))
        is_on_xpu = self._has_streams and not self._is_on_cuda
        if not is_async:
            if is_on_xpu:
                _POSTED_ON_XPU.count(batch.run)
            else:
                batch.run()
            return HostWork(self, batch.results)
        native = _native.Work()
        work = Work(native, batch.copies)
        if must_wait:
            post = functools.partial(self._comm.post, batch.calls, batch.owners, native)
            self.order.make_in_turn(lambda: _try(post, work))
        else:
            self._comm.post(batch.calls, batch.owners, native)
        # Only now, since a call that is refused never ends.
        if is_on_xpu:
            _POSTED_ON_XPU.add(native)
        if batch.copies:
            # The results must be there before a later call ends, with no wait for this one.
            after: Callable[..., None] = self.order.in_turn if number else self.order.finisher.after
            after(native, work.is_completed)
        made = HostWork(self, batch.results, work, number)
        made.is_deferred = must_wait
        return made

    def launch_several(self, calls: Callable[[], None], results: list[Tensor]) -> HostWork:
        """Starts blocking calls on the CPU that count as one collective."""
        work = Work(_native.Work(), [])

        def run() -> None:
            calls()
            self._comm.post([], (), work._native)

        self.newest = self.collectives = self.collectives + 1
        made = HostWork(self, results, work, self.newest)
        made.is_deferred = True
        self.order.run_in_turn(lambda: _try(run, work))
        return made

    def note_wait(self, waiter: GpuStream, awaited: GpuStream) -> None:
        """The library cannot see PyTorch's events, and must fail the calls behind a failed one."""
        # The group may have been destroyed.
        with contextlib.suppress(ValueError):
            self._wrap(_handle(waiter))._follow(self._wrap(_handle(awaited)))

    def _is_for_stream(self, batch: TensorBatch, device: torch.device) -> bool:
        if not self._has_streams or batch.has_host_tensors:
            return False
        if self._is_on_cuda:
            return not self._tags.need_matcher(batch.calls, torch.cuda.is_current_stream_capturing)
        # An Intel GPU has one engine, on which no call can overtake another. A lone message may
        # have to, and so may whatever follows one that is outstanding.
        if _POSTED_ON_XPU.any() or _is_lone_message(batch):
            return False
        return not self._tags.need_matcher(batch.calls, lambda: False)

    def _wrap(self, handle: int) -> _native.Stream:
        if handle not in self._wrapped:
            wrap = self._comm.stream if self._is_on_cuda else self._comm.sycl_stream
            self._wrapped[handle] = wrap(handle)
        return self._wrapped[handle]

    def _on_stream(self, batch: TensorBatch, device: torch.device, is_async: bool) -> StreamWork:
        gpu = getattr(torch, device.type)
        stream = current = gpu.current_stream(device)
        if is_async:
            # A send must not hold up a receive, nor one peer another.
            first = batch.calls[0]
            lane = (first.collective, first.root) if _is_lone_message(batch) else None
            if lane not in self._side_streams:
                self._side_streams[lane] = gpu.Stream(device, priority=-1)
            stream = self._side_streams[lane]
            stream.wait_stream(current)
            self.note_wait(stream, current)
        # The allocator reuses memory in a stream's order, so the tensors need not be held.
        work = self._comm.start(batch.calls, self._wrap(_handle(stream)), ())
        with gpu.stream(stream):
            for copy in batch.copies:
                copy()
        for tensor in batch.owners if is_async else ():
            assert isinstance(tensor, Tensor)
            tensor.record_stream(stream)
        return StreamWork(self, batch.results, Work(work, []), stream)


def _is_lone_message(batch: TensorBatch) -> bool:
    return len(batch.calls) == 1 and batch.calls[0].collective in MESSAGES


def _handle(stream: Any) -> int:
    handle: int = stream.cuda_stream if stream.device.type == "cuda" else stream.sycl_queue
    return handle


class _Outstanding:
    """The works that may not have ended."""

    def __init__(self) -> None:
        self._works: set[_native.Work] = set()
        os.register_at_fork(after_in_child=self._works.clear)

    def add(self, work: _native.Work) -> None:
        self.any()
        self._works.add(work)

    def count(self, blocking_calls: Callable[[], None]) -> None:
        work = _native.Work()
        self.add(work)
        try:
            blocking_calls()
        finally:
            work.cancel()

    def any(self) -> bool:
        self._works.difference_update([it for it in list(self._works) if it.is_done()])
        return bool(self._works)


_POSTED_ON_XPU = _Outstanding()


def _synchronize(device: torch.device) -> None:
    torch.accelerator.current_stream(device).synchronize()


def _try(make: Callable[[], None], work: Work) -> None:
    try:
        make()
    except Exception as error:
        work._refuse(error)


_ON_STREAMS: weakref.WeakSet[Launcher] = weakref.WeakSet()
os.register_at_fork(after_in_child=_ON_STREAMS.clear)


@atexit.register
def _drain_all() -> None:
    try:
        for launcher in list(_ON_STREAMS):
            launcher.drain()
    except AnycclError as error:
        # An exception here would leave the exit status at 0.
        print(f"anyccl error: a call on a GPU has failed: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)
