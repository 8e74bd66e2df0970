"""Calls on dpctl's queues, as two ranks under ci/check-sycl: sycl_queues.py DPCTL_FOLDER FOLDER."""

import contextlib
import ctypes
import itertools
import os
import sys
import time
import unittest
from array import array
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed

import anyccl.distributed as dist
import anyccl.torch  # noqa: F401
from anyccl import UnsupportedError, _native
from anyccl._groups import communicator
from anyccl.torch._group import backend_of
from anyccl.torch._tensors import TensorBatch

sys.path.append(sys.argv[1])
with_no_runtime = unittest.TestCase().assertRaisesRegex(UnsupportedError, "exactly one of")
with with_no_runtime:
    _native.SyclQueue(0)

import dpctl  # noqa: E402
from dpctl.memory import MemoryUSMDevice, MemoryUSMHost  # noqa: E402

RANK, COUNT, TURNS = int(os.environ["RANK"]), 1024, 3
BYTES = 4 * COUNT
MARKERS = (Path(sys.argv[2], str(it)) for it in itertools.count())


def new_queue(index=RANK, **options):
    # ONEAPI_DEVICE_SELECTOR hides Level Zero's first device, so SYCL's numbers are one lower.
    return dpctl.SyclQueue(f"level_zero:gpu:{index}", **options)


@contextlib.contextmanager
def rank_0_first():
    """Rank 1 starts when rank 0 has finished, so the two never end if rank 0 waits for its peer."""
    marker = next(MARKERS)
    while RANK == 1 and not marker.exists():
        time.sleep(0.01)
    yield
    marker.touch()


def floats(queue, value):
    memory = MemoryUSMHost(BYTES, queue=queue)
    memoryview(memory)[:] = array("f", [value] * COUNT).tobytes()
    return memory


def address_of(memory):
    """A tensor that only passes on where device memory is."""
    elements = (ctypes.c_float * (memory.nbytes // 4)).from_address(memory._pointer)
    return torch.frombuffer(elements, dtype=torch.float)


class OnAQueue(unittest.TestCase):
    def check_order(self, queue, buffer, all_reduce):
        """Each turn reuses `buffer`, so a call that runs early or late has the wrong values."""
        # The first call opens the links, which needs both ranks.
        all_reduce()
        queue.wait()
        given = [floats(queue, turn + 10 * RANK) for turn in range(TURNS)]
        results = [floats(queue, -1) for _ in given]
        with rank_0_first():
            for source, result in zip(given, results, strict=True):
                queue.memcpy_async(buffer, source, BYTES)
                all_reduce()
                queue.memcpy_async(result, buffer, BYTES)
        queue.wait()
        got = [set(memoryview(it).cast("f")) for it in results]
        self.assertEqual(got, [{2 * turn + 10} for turn in range(TURNS)])


class Arrays(OnAQueue):
    @classmethod
    def setUpClass(cls):
        cls.queue = new_queue(property="in_order")
        dist.init_process_group(timeout=120, device=cls.queue)
        cls.addClassCleanup(dist.destroy_process_group)

    def test_the_rank_is_on_the_queues_device(self):
        self.assertEqual(communicator(dist.WORLD).device, RANK + 1)

    def test_calls_are_in_the_queues_order(self):
        stream, buffer = dist.new_stream(self.queue), MemoryUSMDevice(BYTES, queue=self.queue)
        view = address_of(buffer)
        self.check_order(self.queue, buffer, lambda: dist.all_reduce(view, stream=stream))

    def test_the_list_behind_the_queue_is_not_given_out(self):
        with self.assertRaisesRegex(ValueError, "SYCL queue"):
            _ = dist.new_stream(self.queue).handle

    def test_a_queue_of_another_device_is_refused(self):
        with self.assertRaisesRegex(ValueError, f"on xpu device {2 - RANK}, but this rank"):
            dist.new_stream(new_queue(1 - RANK))

    def test_so_is_one_of_another_context(self):
        device = self.queue.sycl_device
        with self.assertRaisesRegex(UnsupportedError, "another is in use"):
            dist.new_stream(dpctl.SyclQueue(dpctl.SyclContext([device]), device))


class Stream:
    """What `torch.xpu.Stream` does with its queue. No PyTorch runs on the emulated driver."""

    device = torch.device("xpu", RANK)

    def __init__(self, device=None, priority=0):
        self.queue = new_queue(property="in_order")
        self.sycl_queue, self.synchronize = self.queue.addressof_ref(), self.queue.wait

    def record_event(self):
        return self.queue.submit_barrier()

    def wait_event(self, event):
        self.queue.submit_barrier([event])

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Tensors(OnAQueue):
    @classmethod
    def setUpClass(cls):
        current, devices = Stream(), dpctl.get_devices(backend="level_zero")
        uuids = [SimpleNamespace(uuid=SimpleNamespace(bytes=it)) for it in _native.xpu_uuids()[1:]]
        describe = TensorBatch.buffer

        def as_if_on_the_gpu(batch, *arguments):
            buffer = describe(batch, *arguments)
            batch.device, batch.has_host_tensors = current.device, False
            return buffer

        for patch in (
            mock.patch.multiple(
                torch.xpu,
                is_available=lambda: True,
                device_count=lambda: len(devices),
                get_device_properties=uuids.__getitem__,
                current_stream=lambda _: current,
                Stream=Stream,
                stream=contextlib.nullcontext,
            ),
            mock.patch.object(torch.accelerator, "current_stream", lambda _: current),
            mock.patch.object(torch.Tensor, "record_stream"),
            mock.patch.object(torch.Tensor, "is_pinned", lambda _: False),
            mock.patch.object(TensorBatch, "buffer", as_if_on_the_gpu),
            mock.patch("anyccl.torch._join._place", lambda *_: ("xpu", RANK)),
        ):
            cls.enterClassContext(patch)
        store = torch.distributed.FileStore(str(next(MARKERS)), 2)
        torch.distributed.init_process_group("cpu:anyccl", store=store, rank=RANK, world_size=2)
        cls.addClassCleanup(torch.distributed.destroy_process_group)
        cls.queue, cls.buffer = current.queue, floats(current.queue, 0)
        cls.tensor = torch.frombuffer(memoryview(cls.buffer), dtype=torch.float)

    def test_the_rank_is_on_pytorchs_device(self):
        self.assertEqual(backend_of(None)._comm.device, RANK + 1)

    def test_a_call_is_on_the_current_stream(self):
        self.check_order(self.queue, self.buffer, lambda: torch.distributed.all_reduce(self.tensor))

    def test_a_wait_holds_the_stream_and_not_the_host(self):
        start = torch.distributed.all_reduce
        self.check_order(self.queue, self.buffer, lambda: start(self.tensor, async_op=True).wait())

    def test_a_refused_message_leaves_later_calls_on_the_stream(self):
        group = torch.distributed.new_group([0, 1], backend="cpu:anyccl")
        backend = backend_of(group)
        torch.distributed.destroy_process_group(group)
        with self.assertRaises(ValueError):
            backend.send([self.tensor], 1 - RANK, 0)
        self.test_a_call_is_on_the_current_stream()

    def test_a_collective_overtakes_a_send_that_is_outstanding(self):
        # It is more than a link holds.
        memory = MemoryUSMDevice(20 << 20, queue=self.queue)
        self.tensor.fill_(1)
        send = torch.distributed.isend(address_of(memory), 1) if RANK == 0 else None
        torch.distributed.all_reduce(self.tensor)
        self.queue.wait()
        self.assertEqual(self.tensor[0].item(), 2)
        send.wait() if send else torch.distributed.recv(address_of(memory), 0)


unittest.main(argv=sys.argv[:1], failfast=True)
