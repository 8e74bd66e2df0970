"""DLPack device pointers, as ranks under ci/emulate on two vendors' GPUs and the host in turn."""

import contextlib
import ctypes
import math
import os
import random
import subprocess
import sys
import time
import unittest
from ctypes import POINTER, byref, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_void_p

import numpy as np
from numpy.testing import assert_array_equal as same

import anyccl.distributed as dist
from anyccl import AnycclError, MismatchError, RemoteError, _native, functional
from anyccl._arrays import ArrayBatch
from anyccl._groups import communicator
from anyccl._tags import TagUse

dist.init_process_group(timeout=120, device=0, release_on_failure=os.environ["RANK"] == "3")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
BACKEND = os.environ["ANYCCL_BACKEND"]
HAS_STREAMS = BACKEND in ("cuda", "rocm")
TOTAL = sum(range(1, RANKS + 1))


def checked(status):
    assert status == 0, hex(status)


class Cuda:
    KIND, NOT_READY, DEFAULT_STREAM = 2, 600, 1

    def __init__(self):
        self.driver, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
        checked(self.driver.cuDevicePrimaryCtxRetain(byref(context), 0))
        checked(self.driver.cuCtxSetCurrent(context))
        self.query, self.wait = self.driver.cuStreamQuery, self.driver.cuStreamSynchronize

    def allocate(self, size):
        checked(self.driver.cuMemAlloc_v2(byref(address := c_void_p()), c_size_t(size)))
        return address.value

    def copy(self, target, source, size):
        checked(self.driver.cuMemcpyAsync(c_void_p(target), c_void_p(source), c_size_t(size), None))
        checked(self.driver.cuStreamSynchronize(None))


class Hip:
    KIND, NOT_READY, DEFAULT_STREAM = 10, 600, 0

    def __init__(self):
        self.driver = ctypes.CDLL("libamdhip64.so.7")
        self.query, self.wait = self.driver.hipStreamQuery, self.driver.hipStreamSynchronize

    def allocate(self, size):
        checked(self.driver.hipMalloc(byref(address := c_void_p()), c_size_t(size)))
        return address.value

    def copy(self, target, source, size):
        ends, any_way = (c_void_p(target), c_void_p(source)), 4
        checked(self.driver.hipMemcpyAsync(*ends, c_size_t(size), any_way, None))
        checked(self.wait(None))


class Library:
    """The library's own memory, which a message to oneself fills and reads."""

    KIND = {"xpu": 14, "host": 1}.get(BACKEND)

    def __init__(self):
        self.blocks = []

    def allocate(self, size):
        self.blocks.append(dist.allocate(size))
        return self.blocks[-1].address

    def copy(self, target, source, size):
        target, source = ((c_uint8 * size).from_address(it) for it in (target, source))
        calls = [dist.P2POp(dist.isend, source, RANK), dist.P2POp(dist.irecv, target, RANK)]
        dist.batch_isend_irecv(calls)[0].wait()


DRIVER = {"cuda": Cuda, "rocm": Hip}.get(BACKEND, Library)()


class ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("dimensions", c_int32),
        ("code_and_bits", c_uint8 * 2),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", c_void_p),
        ("byte_offset", c_int64),
        ("manager_and_deleter", c_void_p * 2),
    )


class DeviceArray:
    """Floats on this rank's device, which only DLPack shows."""

    OFFSET, NAME = 256, b"dltensor"

    def __init__(self, shape, fill=0):
        self.shape, self.size, self.streams = shape, 4 * math.prod(shape), []
        start = DRIVER.allocate(self.OFFSET + self.size)
        self.address, data = start + self.OFFSET, np.full(shape, fill, "f")
        DRIVER.copy(self.address, data.ctypes.data, self.size)
        extents = (c_int64 * len(shape))(*shape)
        device = self.__dlpack_device__()
        self.tensor = ManagedTensor(start, device, len(shape), (2, 32), 1, extents, 0, self.OFFSET)

    def __dlpack_device__(self):
        return DRIVER.KIND, 0

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        new = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)
        return new(("PyCapsule_New", ctypes.pythonapi))(byref(self.tensor), self.NAME, None)

    def read(self):
        data = np.empty(self.shape, "f")
        DRIVER.copy(data.ctypes.data, self.address, self.size)
        return data


class Devices(unittest.TestCase):
    def test_blocking_and_started_calls(self):
        for async_op in False, True:
            work = dist.all_reduce(it := DeviceArray((600_000,), RANK + 1), async_op=async_op)
            self.assertEqual(work and work.wait(), async_op or None)
            same(it.read(), TOTAL)

    def test_lists_of_separate_allocations(self):
        parts = [DeviceArray((rank + 1, 50)) for rank in range(RANKS)]
        dist.all_gather(parts, DeviceArray((RANK + 1, 50), RANK + 1))
        dist.reduce_scatter(it := DeviceArray((RANK + 1, 50)), parts)
        same(it.read(), (RANK + 1) * RANKS)

    def test_calls_on_a_stream_return_before_their_peers_come_and_keep_its_order(self):
        stream, it, whole = dist.new_stream(), DeviceArray((9,), RANK + 1), DeviceArray((RANKS, 9))
        gate = dist.new_group(range(RANKS))
        if RANK:
            dist.barrier(gate)
        first = dist.all_reduce(it, stream=stream)
        dist.all_gather_into_tensor(whole, it, stream=stream)
        if RANK == 0:
            self.assertFalse(first.is_completed())
            dist.barrier(gate)
        stream.synchronize()
        same(whole.read(), TOTAL)
        self.assertEqual(whole.streams, [stream.handle if HAS_STREAMS else None])

    def test_a_failed_call_holds_its_stream_unless_the_rank_says_that_it_will_ask(self):
        group, stream, it = dist.new_group(range(RANKS)), dist.new_stream(), DeviceArray((9,))
        if not HAS_STREAMS:
            dist.barrier()
            dist.abort_process_group(group)
            return
        work, handle = dist.all_reduce(it, group=group, stream=stream), c_void_p(stream.handle)
        dist.barrier()
        if RANK == 3:
            checked(DRIVER.wait(handle))
        else:
            while not work.is_completed():
                time.sleep(0.01)
            # That told the program of no failure.
            time.sleep(1)
            self.assertEqual(DRIVER.query(handle), DRIVER.NOT_READY)
        self.assertRaises(RemoteError, work.wait)
        checked(DRIVER.wait(handle))

    def test_the_applications_own_stream(self):
        # The default stream has two handles, and DLPack allows each vendor only one.
        for handle in 0, 1:
            stream = dist.new_stream(handle if HAS_STREAMS else None)
            dist.broadcast(it := DeviceArray((9,), RANK + 1), 0, stream=stream).wait()
            same(it.read(), 1)
            self.assertEqual(it.streams, [DRIVER.DEFAULT_STREAM if HAS_STREAMS else None])

    def test_another_vendors_array_is_not_given_this_ones_stream(self):
        for kind in {Cuda.KIND, Hip.KIND} - {DRIVER.KIND}:
            it = DeviceArray((9,))
            it.__dlpack_device__ = lambda kind=kind: (kind, 0)
            ArrayBatch(communicator(0), dist.new_stream()).buffer(it, "array", "read")
            self.assertEqual(it.streams, [None])

    def test_each_vendors_pinned_memory_is_no_devices(self):
        for kind in 3, 11:
            it = DeviceArray((9,))
            it.__dlpack_device__ = lambda kind=kind: (kind, 0)
            buffer = ArrayBatch(communicator(0)).buffer(it, "array", "read")
            self.assertEqual(buffer.place, "pinned memory")

    def test_pure_functions_with_the_callers_allocator(self):
        source = DeviceArray((2 * RANKS,), RANK + 1)
        result = functional.reduce_scatter(source, allocate=lambda _, shape: DeviceArray(shape))
        same(result.read(), [TOTAL] * 2)
        same(source.read(), RANK + 1)

    def test_windows_between_vendors(self):
        stream, got = dist.new_stream(), DeviceArray((9,))
        with dist.create_window(36) as window:
            self.assertEqual(window.__dlpack_device__(), (DRIVER.KIND, 0))
            window.put(DeviceArray((9,), RANK + 1), (RANK + 1) % RANKS, signal=0, stream=stream)
            window.wait(0, 1, stream=stream)
            window.get(got, RANK, stream=stream)
            stream.synchronize()
            same(got.read(), (RANK - 1) % RANKS + 1)
            reached = [peer % 3 == RANK % 3 for peer in range(RANKS)]
            self.assertEqual(list(map(bool, window.addresses())), reached)
            dist.barrier()

    def test_a_list_on_two_devices_is_refused(self):
        if BACKEND != "host":
            parts = [DeviceArray((2,))] + [np.zeros(2, "f") for _ in range(1, RANKS)]
            self.assertRaisesRegex(ValueError, "on device 0", dist.all_gather, parts, parts[0])


class Tensor(DeviceArray):
    """What the package reads of a CUDA tensor."""

    is_cuda, is_nested, layout, dtype = True, False, "strided", "float32"

    def __getattr__(self, name):
        answers = {"get_device": 0, "is_contiguous": True, "is_neg": False}
        return lambda: (answers | {"data_ptr": self.address, "numel": self.size // 4})[name]


WATCHED = """
import anyccl._watchdog, anyccl.distributed as dist, ctypes
from anyccl._groups import communicator
from test_devices import DRIVER, DeviceArray
communicator(0).set_timeout(1)
anyccl._watchdog.watch(dist, communicator(0), ends_process=True)
dist.irecv(DeviceArray((9,)), 0, stream=(stream := dist.new_stream()))
DRIVER.wait(ctypes.c_void_p(stream.handle))
print("the wait has returned")
"""


class Messages:
    """A new group's sends and receives, each made where PyTorch's backend makes a CUDA tensor's."""

    def __init__(self):
        self.group = dist.new_group(range(RANKS))
        self.comm = communicator(self.group)
        self.tags, self.on_streams = TagUse(self.comm), []
        self.streams = {"send": self.comm.stream(None), "recv": self.comm.stream(None)}

    def start(self, collective, array, peer, tag, is_capturing=False):
        getattr(batch := ArrayBatch(self.comm), collective)(array, peer, tag)
        self.tags.note(batch.calls)
        if self.tags.need_matcher(batch.calls, lambda: is_capturing):
            self.comm.post(batch.calls, batch.owners, work := _native.Work())
            return work
        self.on_streams.append(collective)
        return self.comm.start(batch.calls, self.streams[collective], batch.owners)

    def send(self, array, tag):
        return self.start("send", array, (RANK + 1) % RANKS, tag)

    def recv(self, array, tag, is_capturing=False):
        return self.start("recv", array, (RANK - 1) % RANKS, tag, is_capturing)


class UnderPyTorch(unittest.TestCase):
    """PyTorch cannot run on these devices, so this drives the layer below its backend."""

    def post(self, method, *arguments):
        comm, work = communicator(0), _native.Work()
        method(batch := ArrayBatch(comm), *arguments)
        comm.post(batch.calls, batch.owners, work)
        return work

    def test_messages_match_by_tag_between_receives_on_a_stream(self):
        following, previous, stream = (RANK + 1) % RANKS, (RANK - 1) % RANKS, dist.new_stream()
        for size in 3, 400_000:
            sends = [
                self.post(ArrayBatch.send, DeviceArray((size,), 10 * RANK + tag), following, tag)
                for tag in (0, 1, 2, 3, 0)
            ]
            first, *tagged, last = (DeviceArray((size,)) for _ in range(5))
            dist.irecv(first, previous, stream=stream)
            for tag in 3, 1:
                self.post(ArrayBatch.recv, tagged[tag - 1], previous, tag).wait(None)
            self.assertTrue(communicator(0).is_matching(previous))
            (work := self.post(ArrayBatch.recv_from_any_rank, tagged[1], 2)).wait(None)
            self.assertEqual(
                (work.source(), communicator(0).is_matching(previous)), (previous, False)
            )
            dist.irecv(last, previous, stream=stream).wait()
            for tag, it in zip((0, 1, 2, 3, 0), (first, *tagged, last), strict=True):
                same(it.read(), 10 * previous + tag)
            for work in sends:
                work.wait(None)

    def test_receives_in_any_order_match_by_tag(self):
        messages, previous = Messages(), (RANK - 1) % RANKS
        for seed in range(8):
            rng = random.Random(seed)
            tags = [rng.randrange(4) for _ in range(12)]
            sizes = [rng.choice([0, 3, 3, 5000, 1 << 18]) for _ in tags]
            turns = {tag: [nth for nth, it in enumerate(tags) if it == tag] for tag in tags}
            order = [turns[tag].pop(0) for tag in rng.sample(tags, len(tags))]
            sent = [DeviceArray((size,), 100 * RANK + nth) for nth, size in enumerate(sizes)]
            received = [DeviceArray((size,), -1) for size in sizes]
            works = list(map(messages.send, sent, tags))
            for nth in order:
                works.append(messages.recv(received[nth], tags[nth]))
                if seed % 2:
                    works.pop().wait(None)
            for work in works:
                work.wait(None)
            for nth, it in enumerate(received):
                same(it.read(), 100 * previous + nth)

    def test_receives_stay_on_a_stream_until_the_group_has_a_tag_and_in_a_capture(self):
        messages, it, got = Messages(), DeviceArray((3,)), DeviceArray((3,))
        for tag, is_capturing, on_streams in (
            (0, False, ["send", "recv"]),
            (1, False, ["send"]),
            (0, False, ["send"]),
            (0, True, ["send", "recv"]),
        ):
            messages.on_streams.clear()
            for work in messages.send(it, tag), messages.recv(got, tag, is_capturing):
                work.wait(None)
            self.assertEqual(messages.on_streams, on_streams)

    def test_a_receive_on_a_stream_that_cannot_match_by_tag_fails(self):
        for size in 0, 3, 400_000:
            messages, it = Messages(), DeviceArray((size,))
            if RANK == 0:
                with contextlib.suppress(AnycclError):
                    messages.send(it, 1).wait(None)
            elif RANK == 1:
                with self.assertRaisesRegex(MismatchError, "the tag is"):
                    messages.recv(it, 0).wait(None)
            dist.barrier()

    def test_a_plain_tensor_goes_on_a_stream_in_one_step(self):
        it, stream = Tensor((9,), RANK + 1), dist.new_stream()
        if HAS_STREAMS:
            calls = _native.TensorCalls(communicator(0), [Tensor], it.layout, [(it.dtype, "f32")])
            self.assertIsNone(calls.make("all_reduce", it, it, "sum", 0, 0, False, stream))
            stream.synchronize()
        else:
            dist.all_reduce(DeviceArray((9,), RANK + 1))
        same(it.read(), TOTAL if HAS_STREAMS else RANK + 1)

    def test_the_watchdog_ends_a_process_that_waits_behind_a_failed_call(self):
        if RANK == 0:
            alone = os.environ | {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
            alone["ANYCCL_RENDEZVOUS"] += "-alone"
            command = [sys.executable, "-c", WATCHED]
            ended = subprocess.run(command, env=alone, capture_output=True, text=True, timeout=100)
            self.assertEqual((ended.returncode, ended.stdout), (1, ""), ended.stderr)
            self.assertRegex(ended.stderr, "(?s)a call on a GPU has failed: .*ending the process")
        dist.barrier()
