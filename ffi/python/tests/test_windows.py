"""Windows on the host, as two ranks or more."""

import ctypes
import gc
import unittest
import weakref

import numpy as np
from numpy.testing import assert_array_equal as same
from test_arrays import EVERYONE, NEXT, PREVIOUS, RANK, RANKS

import anyccl
import anyccl.distributed as dist


class Unversioned:
    def __init__(self, view):
        self.__dlpack_device__, self.view = view.__dlpack_device__, view

    def __dlpack__(self, **_):
        return self.view.__dlpack__()


class Windows(unittest.TestCase):
    def setUp(self):
        self.window = self.enterContext(dist.create_window(8 * RANKS))
        self.addCleanup(dist.barrier)

    def test_puts_and_gets_blocking_and_on_a_stream(self):
        for turn, stream in enumerate([None, self.window.new_stream()], 1):
            for peer in EVERYONE:
                self.window.put(np.array([turn + RANK]), peer, 8 * RANK, signal=3, stream=stream)
            self.window.wait(3, turn * RANKS, stream=stream)
            self.window.barrier(stream=stream)
            self.window.get(got := np.zeros(RANKS, int), NEXT, stream=stream)
            self.window.barrier(stream=stream)
            if stream:
                stream.synchronize()
            same(got, np.arange(RANKS) + turn)
        self.assertEqual(self.window.signals(3), 2 * RANKS)
        self.window.get((strided := np.zeros((RANKS, 2), int))[:, 1], RANK)
        same(strided[:, 1], got)

    def test_an_array_on_a_stream_lives_until_it_is_used(self):
        stream, source = self.window.new_stream(), np.array([7])
        self.window.wait(0, 1, stream=stream)
        self.window.put(source, RANK, stream=stream)
        kept = weakref.ref(source)
        del source
        self.window.signal(RANK, 1)
        gc.collect()
        self.assertIsNotNone(kept())
        self.window.signal(RANK, 0)
        stream.synchronize()
        self.window.signal(RANK, 1)
        self.assertEqual(self.window.signals(1), 2)
        self.assertIsNone(kept())
        self.assertEqual(np.from_dlpack(self.window)[0], 7)

    def test_views_and_addresses_are_the_peers_memory(self):
        theirs = np.from_dlpack(self.window.view(NEXT))
        self.assertEqual((theirs.shape, theirs.dtype), ((8 * RANKS,), np.uint8))
        self.assertEqual(theirs.ctypes.data, self.window.addresses()[NEXT])
        theirs[0] = RANK + 1
        ctypes.c_uint8.from_address(self.window.addresses()[NEXT] + 1).value = RANK + 2
        self.window.barrier()
        same(np.from_dlpack(Unversioned(self.window))[:3], [PREVIOUS + 1, PREVIOUS + 2, 0])
        self.assertEqual(
            (ctypes.c_uint64 * 2).from_address(self.window.descriptor())[:], [96, RANK]
        )
        self.assertRaises(BufferError, self.window.__dlpack__, copy=True)

        self.window.barrier()
        self.window.close()
        dist.barrier()
        self.assertEqual(theirs[0], RANK + 1)

    def test_registered_memory_keeps_its_contents(self):
        memory = dist.allocate(1)
        ctypes.c_uint8.from_address(memory.address).value = RANK + 1
        self.assertRaisesRegex(ValueError, "out of the", dist.create_window, 2, memory=memory)
        with dist.create_window(1, memory=memory) as window:
            same(np.from_dlpack(window.view(NEXT)), [NEXT + 1])
            window.barrier()

    def test_bad_calls_are_refused_by_name(self):
        window, byte = self.window, np.ones(1, "B")
        for words, call in (
            ("out of the window's", lambda: window.put(byte, NEXT, window.nbytes)),
            ("offset is -1", lambda: window.get(byte, NEXT, -1)),
            (f"peer {RANKS} is not", lambda: window.view(RANKS)),
            ("slot 16 is not", lambda: window.wait(window.SLOTS, 0)),
            ("array is read-only", lambda: window.get(b"x", NEXT)),
            ("has been destroyed", lambda: (window.close(), window.signal(NEXT))),
        ):
            self.assertRaisesRegex(ValueError, words, call)
        self.assertRaisesRegex(anyccl.MismatchError, "size", dist.create_window, RANK)
