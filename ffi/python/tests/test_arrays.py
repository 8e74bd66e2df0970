"""`anyccl.distributed` and `anyccl.functional` on the host, as two ranks or more."""

import array
import ctypes
import struct
import sys
import unittest
from unittest import mock

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal as same

import anyccl.distributed as dist
from anyccl import MismatchError, functional

dist.init_process_group("env://", timeout=120, backend="host")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
EVERYONE, LAST = range(RANKS), RANKS - 1
NEXT, PREVIOUS = (RANK + 1) % RANKS, (RANK - 1) % RANKS


def values(rank, *shape, dtype=np.float32):
    return np.random.default_rng(rank).integers(1, 4, shape).astype(dtype)


def stacked(*shape, **options):
    return np.stack([values(rank, *shape, **options) for rank in EVERYONE])


class OnlyDlpack:
    def __init__(self, data):
        self.__dlpack__, self.__dlpack_device__ = data.__dlpack__, data.__dlpack_device__


class OldDlpack(OnlyDlpack):
    def __init__(self, data):
        super().__init__(data)
        self.__dlpack__ = lambda stream=None: data.__dlpack__()


class Retyped(OldDlpack):
    """Says that each element has so many lanes of 8 bits, of the type with DLPack's `code`."""

    def __init__(self, data, code=1, lanes=1):
        super().__init__(data)
        capsule, type_offset = data.__dlpack__(), 20
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.memmove(tensor + type_offset, struct.pack("<BBH", code, 8, lanes), 4)
        self.__dlpack__ = lambda stream=None: capsule


class Calls(unittest.TestCase):
    def test_every_kind_of_array_and_operator(self):
        folds = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "xor": np.bitwise_xor}
        for wrap in np.asarray, OnlyDlpack, OldDlpack, memoryview:
            for dtype in "bool", "int8", "uint16", "int64", "float16", "float64":
                for op, fold in list(folds.items())[: 3 if "float" in dtype else 4]:
                    dist.all_reduce(wrap(it := values(RANK, 2, 3, dtype=dtype)), op)
                    same(it, fold.reduce(stacked(2, 3, dtype=dtype), dtype=dtype))

    def test_vectors_are_moved_but_not_reduced_as_numbers(self):
        dist.broadcast(pairs := Retyped(it := values(RANK, 5, dtype="uint16") * 257, lanes=2), 0)
        same(it, values(0, 5) * 257)
        self.assertRaisesRegex(TypeError, "not defined on uint8x2", dist.all_reduce, pairs)

    def test_fnuz_floats_are_moved_but_not_reduced_as_ours(self):
        ours = {"float8_e4m3fn": 10, "float8_e5m2": 12}
        fnuz = {"float8_e4m3b11fnuz": 9, "float8_e4m3fnuz": 11, "float8_e5m2fnuz": 13}
        for name, code in (ours | fnuz).items():
            dtype = getattr(ml_dtypes, name)
            for through_dlpack in False, True:
                it = np.full(5, RANK + 1, dtype)
                given = Retyped(it.view("uint8"), code) if through_dlpack else it
                if name in ours:
                    dist.all_reduce(given, "max")
                else:
                    self.assertRaisesRegex(TypeError, f"defined on {name}", dist.all_reduce, given)
                    dist.broadcast(given, LAST)
                same(it.astype("f"), RANKS)

    def test_averages_and_factors(self):
        dist.all_reduce(it := values(RANK, 4, dtype=np.complex64) * RANKS * 1j, "avg")
        same(it, stacked(4).sum(0) * 1j)
        for dtype, factor in (np.float16, 0.5), (np.int32, -3):
            dist.reduce(it := values(RANK, 4, dtype=dtype), LAST, dist.PreMulSum(factor))
            same(it, stacked(4).sum(0) * factor if RANK == LAST else values(RANK, 4))

    def test_plain_buffers_and_any_type_are_moved(self):
        dist.broadcast(b"word" if RANK == 0 else (text := bytearray(4)), 0)
        self.assertTrue(RANK == 0 or text == b"word")
        dist.all_reduce(numbers := array.array("i", [RANK]), "max")
        self.assertEqual(numbers[0], LAST)
        for dtype in "datetime64[D]", "U3", ">i4":
            whole = np.zeros((RANKS, 2), dtype)
            dist.all_gather_into_tensor(whole, values(RANK, 2, dtype=int).astype(dtype))
            same(whole, stacked(2, dtype=int).astype(dtype))

    def test_lists_and_splits(self):
        dist.all_gather(parts := [np.zeros(rank, "f") for rank in EVERYONE], values(RANK, RANK))
        same(np.concatenate(parts), np.concatenate([values(rank, rank) for rank in EVERYONE]))
        dist.reduce_scatter(it := np.zeros(RANK, "f"), parts)
        same(it, values(RANK, RANK) * RANKS)

        table = np.zeros((RANKS, 3), "f")
        dist.gather(values(RANK, 3), table if RANK == LAST else None, LAST)
        dist.scatter(it := np.zeros(3, "f"), list(table[::-1]), LAST)
        same(it, values(LAST - RANK, 3))
        dist.all_to_all(table, values(RANK, RANKS, 3))
        same(table, stacked(RANKS, 3)[:, RANK])
        result = np.zeros((RANKS * RANK, 2), "f")
        dist.all_to_all_single(result, np.full((sum(EVERYONE), 2), RANK, "f"), None, EVERYONE)
        same(result[:, 0], np.repeat(EVERYONE, RANK))

    def test_a_view_that_is_not_contiguous_blocking_or_not(self):
        for async_op in False, True:
            whole = values(RANK, 4, 6)
            work = dist.all_reduce(whole[::2, ::-1], async_op=async_op)
            self.assertEqual(work and work.wait(), async_op or None)
            same(whole[::2], stacked(4, 6).sum(0)[::2])
            same(whole[1::2], values(RANK, 4, 6)[1::2])

    def test_plain_arrays_skip_the_general_path(self):
        def refuse(*_):
            raise AssertionError("the general path")

        own, whole = values(RANK, RANKS, 2), np.zeros((RANKS, RANKS, 2), "f")
        everyones = stacked(RANKS, 2)
        for async_op in False, True:

            def make(call, *arguments, async_op=async_op):
                with mock.patch("anyccl.distributed.ArrayBatch", refuse):
                    work = call(*arguments, async_op=async_op)
                self.assertEqual(work and work.wait(), async_op or None)

            make(dist.barrier)
            make(dist.all_reduce, it := own.copy(), "max")
            same(it, everyones.max(0))
            make(dist.broadcast, it := own.copy(), LAST)
            same(it, everyones[LAST])
            make(dist.reduce, it := own.copy(), LAST, "prod")
            same(it, everyones.prod(0) if RANK == LAST else own)
            make(dist.all_gather_into_tensor, whole, own)
            same(whole, everyones)
            make(dist.reduce_scatter_tensor, it := np.zeros(2, "f"), own)
            same(it, everyones.sum(0)[RANK])
            make(dist.all_to_all_single, it := np.zeros_like(own), own)
            same(it, everyones[:, RANK])

    def test_each_buffer_format_is_reduced_as_its_own_type(self):
        for code in "bhilqBHILQefd":
            dist.all_reduce(it := np.array([-RANK, RANK + 1]).astype(code), "max")
            same(it, np.array([[-rank, rank + 1] for rank in EVERYONE]).astype(code).max(0))

    def test_a_bytearray_keeps_its_size_until_its_call_has_ended(self):
        work = dist.irecv(received := bytearray(4), PREVIOUS)
        self.assertRaises(BufferError, received.clear)
        dist.barrier()
        dist.send(b"word", NEXT)
        work.wait()
        self.assertEqual(received, b"word")

    def test_messages_and_their_arrays_lives(self):
        sent, received = values(RANK, 1 << 20), np.zeros(1 << 20, "f")
        references = sys.getrefcount(sent)
        calls = [dist.P2POp(dist.irecv, received, PREVIOUS), dist.P2POp(dist.isend, sent, NEXT)]
        (work,) = dist.batch_isend_irecv(calls)
        self.assertTrue(work.wait() and work.is_completed())
        same(received, values(PREVIOUS, 1 << 20))
        del calls
        dist.barrier()
        self.assertEqual(sys.getrefcount(sent), references)

        dist.isend(values(RANK, 1 << 20) + 1, NEXT)
        dist.recv(received, PREVIOUS)
        same(received, values(PREVIOUS, 1 << 20) + 1)
        dist.barrier()

    def test_objects(self):
        dist.all_gather_object(gathered := [None] * RANKS, "x" * RANK)
        self.assertEqual(gathered, ["x" * rank for rank in EVERYONE])
        dist.broadcast_object_list(items := [{RANK}, None], LAST)
        self.assertEqual(items, [{LAST}, None])

    def test_a_group_has_one_id_and_takes_ranks_of_the_world(self):
        group = dist.new_group([LAST, 0])
        self.assertEqual(dist.get_rank(group), {0: 0, LAST: 1}.get(RANK, -1))
        if RANK in (0, LAST):
            dist.broadcast(it := values(RANK, 4), 0, group)
            same(it, values(0, 4))
            same(functional.all_gather(np.array(RANK), group), [0, LAST])
            dist.destroy_process_group(group)
        self.assertRaisesRegex(ValueError, "destroyed|not this one", dist.barrier, group)

    def test_ranks_that_list_different_groups_get_none(self):
        with self.assertRaisesRegex(MismatchError, "every rank must make every group"):
            dist.new_group([0] if RANK == 0 else range(1, RANKS))
        dist.barrier(dist.new_group(np.arange(RANKS) if RANK == 0 else reversed(EVERYONE)))

    def test_a_wrong_argument_is_named(self):
        it, frozen = values(RANK, 4), values(RANK, 4)
        frozen.flags.writeable = False
        for error, words, call, *arguments in [
            (TypeError, "tensor cannot be used: a list has no", dist.all_reduce, [1]),
            (TypeError, "holds Python objects", dist.broadcast, np.array([None]), 0),
            (TypeError, "not defined on >i4", dist.all_reduce, np.zeros(1, ">i4")),
            (
                TypeError,
                "0.5 cannot be a int32",
                dist.all_reduce,
                it.view("i"),
                dist.PreMulSum(0.5),
            ),
            (ValueError, "tensor is read-only", dist.all_reduce, frozen),
            (ValueError, "tensor is read-only", dist.all_reduce, OnlyDlpack(frozen)),
            (ValueError, "tensor is not contiguous", dist.all_reduce, OnlyDlpack(it[::2])),
            (ValueError, "op is 'mean'; expected one of sum", dist.all_reduce, it, "mean"),
            (TypeError, "op xor is not defined on float32", dist.all_reduce, it, "xor"),
            (TypeError, "is int32, but", dist.all_to_all_single, it.view("i"), frozen),
            (ValueError, "output is read-only", dist.all_to_all_single, frozen, it),
            (ValueError, "has 4 elements, but needs", dist.all_gather_into_tensor, it, frozen),
            (ValueError, "src is 9", dist.broadcast, it, 9),
            (ValueError, "group is 99", dist.barrier, 99),
            (ValueError, r"ranks is \[0, 0\]", dist.new_group, [0, 0]),
            (ValueError, "called already", dist.init_process_group),
        ]:
            self.assertRaisesRegex(error, words, call, *arguments)
        dist.barrier()


class Functions(unittest.TestCase):
    def test_they_leave_their_input_and_keep_their_shape_rules(self):
        shape, total = (2 * RANKS, 3), stacked(2 * RANKS, 3).sum(0)
        for name, expected in [
            ("all_reduce", total),
            ("all_gather", stacked(*shape).reshape(-1, 3)),
            ("reduce_scatter", np.split(total, RANKS)[RANK]),
        ]:
            source = np.asfortranarray(values(RANK, *shape))
            source.flags.writeable = False
            same(getattr(functional, name)(source), expected, strict=True)
            self.assertEqual(getattr(functional, f"{name}_shape")(shape, RANKS), expected.shape)
        self.assertRaisesRegex(ValueError, "rows", functional.reduce_scatter, np.zeros(RANKS + 1))
