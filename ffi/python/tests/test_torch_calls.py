"""Every call of `torch.distributed`, beside Gloo where that has it, and local arithmetic."""

import functools
import gc
import itertools
import unittest
import warnings
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch_ranks import (
    DEVICE,
    EVERYONE,
    GLOO,
    LAST,
    NEXT,
    PREVIOUS,
    RANK,
    RANKS,
    TIMEOUT,
    Case,
    blank,
    own,
    strided,
    total,
    values,
)

import anyccl.torch
from anyccl.torch._versions import HAS_PYTHON_BACKENDS

warnings.filterwarnings("ignore", category=FutureWarning)
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def broadcast(make, **how):
    return dist.broadcast(it := make(RANK, 3, 5), LAST, **how), it


def all_reduce(make, **how):
    return dist.all_reduce(it := make(RANK, 3, 5), **how), it


def reduce(make, **how):
    # Gloo leaves anything on the other ranks.
    return dist.reduce(it := make(RANK, 3, 5), LAST, **how), it if RANK == LAST else []


def all_gather(make, **how):
    parts = [make(9, 3, 5) for _ in EVERYONE]
    return dist.all_gather(parts, make(RANK, 3, 5), **how), parts


def all_gather_into_tensor(make, **how):
    return dist.all_gather_into_tensor(it := make(9, 3 * RANKS, 5), make(RANK, 3, 5), **how), it


def reduce_scatter(make, **how):
    parts = [make(RANK + 10 * peer, 3, 5) for peer in EVERYONE]
    return dist.reduce_scatter(it := make(9, 3, 5), parts, **how), it


def reduce_scatter_tensor(make, **how):
    return dist.reduce_scatter_tensor(it := make(9, 3, 5), make(RANK, 3 * RANKS, 5), **how), it


def gather(make, **how):
    parts = [make(9, 3, 5) for _ in EVERYONE if RANK == LAST]
    return dist.gather(make(RANK, 3, 5), parts, LAST, **how), parts


def scatter(make, **how):
    parts = [make(10 + peer, 3, 5) for peer in EVERYONE if RANK == LAST]
    return dist.scatter(it := make(9, 3, 5), parts, LAST, **how), it


def all_to_all_single(make, **how):
    return dist.all_to_all_single(it := make(9, 2 * RANKS, 5), make(RANK, 2 * RANKS, 5), **how), it


def all_to_all_single_with_splits(make, **how):
    sends, receives = (
        [(a + 2 * b) % 3 for a, b in pairs]
        for pairs in ([(RANK, peer) for peer in EVERYONE], [(peer, RANK) for peer in EVERYONE])
    )
    it = make(9, sum(receives), 5)
    return dist.all_to_all_single(it, make(RANK, sum(sends), 5), receives, sends, **how), it


REDUCTIONS = [all_reduce, reduce, reduce_scatter, reduce_scatter_tensor]
MOVES = [broadcast, all_gather, all_gather_into_tensor, gather, scatter]
MOVES += [all_to_all_single, all_to_all_single_with_splits]


class BesideGloo(Case):
    def agrees(self, call, dtype=torch.float32, layout=torch.clone, async_op=False, **options):
        make = functools.partial(values, dtype=dtype)
        _, expected = call(make, group=GLOO, **options)
        work, actual = call(lambda *it: layout(make(*it).to(DEVICE)), async_op=async_op, **options)
        if async_op:
            self.assertTrue(work.wait())
        self.same(actual, expected, (call.__name__, dtype, layout.__name__, async_op, options))

    def test_every_call_contiguous_or_not_and_blocking_or_not(self):
        for case in itertools.product(REDUCTIONS + MOVES, [torch.clone, strided], [False, True]):
            self.agrees(case[0], torch.float32, *case[1:])

    def test_every_operator_and_type(self):
        for call, op, dtype in itertools.product(REDUCTIONS, FOLDS, INTEGERS + FLOATS):
            if dtype in FLOATS and FOLDS[op].__name__.startswith("bitwise"):
                continue
            if call in (all_reduce, reduce):
                self.agrees(call, dtype, op=op)
                continue
            # Some versions of Gloo take the sum here, whatever the operator.
            make = functools.partial(values, dtype=dtype)
            _, actual = call(lambda *it, make=make: make(*it).to(DEVICE), op=op)
            parts = (
                make(rank + 10 * RANK, 3, 5)
                if call is reduce_scatter
                else make(rank, 3 * RANKS, 5).chunk(RANKS)[RANK]
                for rank in EVERYONE
            )
            self.same(actual, functools.reduce(FOLDS[op], parts), (op, dtype))

    def test_complex_numbers(self):
        for call in all_reduce, all_gather, all_to_all_single:
            self.agrees(call, torch.complex64)
        # Not every Gloo has this.
        dist.broadcast(it := own(3, dtype=torch.complex64), LAST)
        self.same(it, values(LAST, 3, dtype=torch.complex64))

    def test_a_ring_of_messages(self):
        def ring(make, group=None, async_op=None):
            sent, received = make(RANK, 1 << 19), make(9, 1 << 19)
            work = dist.isend(sent, NEXT, group)
            self.assertEqual(dist.recv(received, PREVIOUS, group), PREVIOUS)
            work.wait()
            if RANK < 2:
                (dist.send if RANK else dist.recv)(received[:4], 1 - RANK, group)
            return None, received

        for layout in torch.clone, strided:
            self.agrees(ring, layout=layout)

    def test_the_coalesced_forms(self):
        def summed(make, **how):
            tensors = [make(RANK, 3), make(RANK + 1, 2, 2)]
            return dist.all_reduce_coalesced(tensors, **how), tensors

        def gathered(make, **how):
            parts = [[make(9, 3), make(9, 2, 2)] for _ in EVERYONE]
            return dist.all_gather_coalesced(parts, [make(RANK, 3), make(RANK, 2, 2)], **how), parts

        self.agrees(summed)
        self.agrees(gathered)

    def test_objects(self):
        def exchange(group):
            item = {"rank": RANK, "text": "x" * RANK}
            gathered, scattered, spread, passed = [None] * RANKS, [None], [item, RANK], [item]
            dist.all_gather_object(gathered, item, group)
            at_root = [None] * RANKS if RANK == LAST else None
            dist.gather_object(item, at_root, LAST, group)
            dist.scatter_object_list(scattered, gathered[::-1], 0, group)
            dist.broadcast_object_list(spread, LAST, group)
            if RANK < 2:
                (dist.send_object_list if RANK else dist.recv_object_list)(passed, 1 - RANK, group)
            return gathered, at_root, scattered, spread, passed

        self.assertEqual(exchange(None), exchange(GLOO))


class BesideArithmetic(Case):
    def test_averages(self):
        for dtype in torch.float32, torch.complex128:
            dist.all_reduce(it := own(7, dtype=dtype) * RANKS, ReduceOp.AVG)
            self.same(it, total(7, dtype=dtype))
            whole = own(RANKS, 7, dtype=dtype) * RANKS
            dist.reduce_scatter_tensor(it, whole, ReduceOp.AVG)
            self.same(it, total(RANKS, 7, dtype=dtype)[RANK])

    def test_a_pre_multiplied_sum_leaves_its_input(self):
        expected = sum(values(rank, RANKS, 4) * (rank + 0.5) for rank in EVERYONE)[RANK]
        for factor in RANK + 0.5, torch.tensor([RANK + 0.5], device=DEVICE):
            source, result = own(RANKS, 4), blank(4)
            dist.reduce_scatter_tensor(result, source, dist._make_nccl_premul_sum(factor))
            self.same([result, source], [expected, own(RANKS, 4)])

    def test_bools_fold_logically(self):
        for op, fold in FOLDS.items():
            dist.all_reduce(it := own(64, dtype=torch.bool), op)
            expected = total(64, dtype=torch.bool, fold=fold)
            self.same(it.view(torch.uint8), expected.view(torch.uint8), op)

    def test_any_type_can_be_moved(self):
        for dtype in torch.bool, torch.uint16, torch.float8_e5m2fnuz, torch.bits16, torch.complex32:
            data = own(4 * dtype.itemsize, dtype=torch.uint8).view(dtype)
            whole = blank(RANKS, 4 * dtype.itemsize, dtype=torch.uint8)
            dist.all_gather_into_tensor(whole.view(dtype), data)
            parts = [values(rank, 4 * dtype.itemsize, dtype=torch.uint8) for rank in EVERYONE]
            self.same(whole, torch.stack(parts), dtype)

    def test_fnuz_floats_are_not_reduced_as_ours(self):
        for dtype in torch.float8_e4m3fnuz, torch.float8_e5m2fnuz:
            data = own(RANKS, dtype=torch.uint8).view(dtype)
            for reduce in (
                dist.all_reduce,
                anyccl.torch.all_reduce,
                lambda it: dist.reduce(it, 0),
                lambda it: dist.reduce_scatter_tensor(it[:1].clone(), it),
            ):
                self.assertRaisesRegex(TypeError, "not defined on float8_e.m.fnuz", reduce, data)

    def test_lists_of_unequal_sizes(self):
        dist.all_gather(parts := [blank(rank, 3) for rank in EVERYONE], own(RANK, 3))
        self.same(parts, [values(rank, rank, 3) for rank in EVERYONE])

        dist.reduce_scatter(it := blank(RANK, 3), [own(peer, 3) for peer in EVERYONE])
        self.same(it, total(RANK, 3))

        parts = [strided(blank(peer + 2 * RANK)) for peer in EVERYONE]
        dist.all_to_all(parts, [own(RANK + 2 * peer, salt=peer) for peer in EVERYONE])
        self.same(parts, [values(peer, peer + 2 * RANK, salt=RANK) for peer in EVERYONE])

    def test_splits_on_one_side_alone(self):
        # Each rank cuts its rows equally, but has a number of its own.
        result = blank(sum(EVERYONE), 2)
        dist.all_to_all_single(result, own(RANKS * RANK, 2), list(EVERYONE), [])
        parts = [values(peer, RANKS * peer, 2)[RANK * peer :][:peer] for peer in EVERYONE]
        self.same(result, torch.cat(parts))
        dist.all_to_all_single(back := blank(RANKS * RANK, 2), result, [], list(EVERYONE))
        self.same(back, own(RANKS * RANK, 2))

    def test_views_of_the_output_as_the_input(self):
        whole = blank(RANKS, 4)
        whole[RANK] = own(4)
        dist.all_gather(list(whole), whole[RANK])
        self.same(whole, torch.stack([values(rank, 4) for rank in EVERYONE]))
        dist.reduce_scatter_tensor(whole[RANK], whole)
        self.same(whole[RANK], own(4) * RANKS)

    def test_a_lazily_conjugated_tensor_and_one_that_needs_gradients(self):
        data = own(RANKS, dtype=torch.complex64).conj()
        dist.reduce_scatter_tensor(it := blank(1, dtype=torch.complex64), data)
        self.same(it[0], total(RANKS, dtype=torch.complex64)[RANK].conj().resolve_conj())
        dist.all_reduce(it := own(3, 2).t().requires_grad_())
        self.same(it, total(3, 2).t())


class Works(Case):
    def test_a_batch_of_messages(self):
        received = [blank(1 << 19), blank(0)]
        calls = [dist.P2POp(dist.irecv, it, PREVIOUS) for it in received]
        calls += [dist.P2POp(dist.isend, it, NEXT) for it in (own(1 << 19), blank(0))]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        self.same(received[0], values(PREVIOUS, 1 << 19))

    @unittest.skipUnless(HAS_PYTHON_BACKENDS, "this PyTorch makes a batch's calls one by one")
    def test_a_refused_batch_leaves_the_group_working(self):
        calls = [dist.P2POp(dist.isend, own(1), NEXT), dist.P2POp(dist.irecv, own(1), 99)]
        self.assertRaisesRegex(ValueError, "src is 99", dist.batch_isend_irecv, calls)
        dist.all_reduce(it := own(4))
        self.same(it, total(4))

    def test_the_groups_own_methods_take_a_root_and_an_operator(self):
        for arguments, fold in ((), torch.add), ((ReduceOp.MAX,), torch.maximum):
            dist.group.WORLD.reduce(it := own(4), 1, *arguments).wait()
            self.same(it, total(4, fold=fold) if RANK == 1 else own(4))

    def test_a_barrier_has_a_timeout_of_its_own(self):
        options = dist.BarrierOptions()
        options.timeout = TIMEOUT if RANK else timedelta(seconds=0.01)
        if RANK == 0:
            self.assertRaises(anyccl.TimedOutError, dist.group.WORLD.barrier(options).wait)
        dist.barrier(GLOO)
        if RANK:
            dist.group.WORLD.barrier(options).wait()

    def test_the_coalescing_manager_has_one_work(self):
        for device in None, DEVICE:
            inputs, wholes = [own(2), own(5)], [blank(2 * RANKS), blank(5 * RANKS)]
            with dist._coalescing_manager(device=device, async_ops=True) as manager:
                for whole, part in zip(wholes, inputs, strict=True):
                    dist.all_gather_into_tensor(whole, part)
            self.assertEqual(len(manager.works), 1)
            manager.wait()
            with dist._coalescing_manager(device=device):
                for whole, part in zip(wholes, inputs, strict=True):
                    dist.reduce_scatter_tensor(part, whole)
            with dist._coalescing_manager(device=device):
                for part in inputs:
                    dist.all_reduce(part)
            self.same(inputs, [total(2) * RANKS, total(5) * RANKS])

    def test_a_work_is_pending_until_its_peer_comes_and_holds_its_tensor(self):
        if RANK == 0:
            tensor = strided(own(4))
            # Loading a kernel waits for the GPU's streams.
            self.same(tensor + 1, values(0, 4) + 1)
            alive, work = weakref.ref(tensor), dist.all_reduce(tensor, async_op=True)
            future = work.get_future().then(lambda it: it.value()[0] + 1)
            self.assertFalse(work.is_completed())
            with self.assertRaisesRegex(anyccl.TimedOutError, "within 0.01 s"):
                work.wait(timedelta(seconds=0.01))
            del tensor, work
            gc.collect()
            self.assertTrue(DEVICE.type == "cuda" or alive() is not None)
        dist.barrier(GLOO)
        if RANK == 0:
            self.same(future.wait(), total(4) + 1)
        else:
            (work := dist.all_reduce(own(4), async_op=True)).wait(TIMEOUT)
            self.same(work.result(), [total(4)])
            self.assertTrue(DEVICE.type != "cpu" or work.is_completed())

    def test_a_callback_can_make_a_call_and_wait_for_it(self):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        future = dist.all_reduce(own(4), async_op=True).get_future().then(again)
        self.same(future.wait(), total(4) * RANKS)

    def test_the_profiler_sees_the_calls(self):
        with torch.autograd.profiler.profile() as profile:
            dist.all_reduce(own(4))
        self.assertIn("anyccl:all_reduce", [event.name for event in profile.function_events])


class Groups(Case):
    def test_a_new_group_has_its_own_ranks_and_can_be_destroyed(self):
        group = dist.new_group([0, LAST])
        if RANK in (0, LAST):
            dist.broadcast(it := own(4), LAST, group)
            self.same(it, values(LAST, 4))
            self.assertEqual((group.size(), dist.get_backend(group)), (2, "anyccl"))
            dist.destroy_process_group(group)
            with self.assertRaisesRegex(ValueError, "destroyed"):
                group.allreduce([it])
        dist.barrier()

    def test_a_disagreement_reaches_python_whole_and_so_does_a_future(self):
        group = dist.new_group()
        work = dist.all_reduce(torch.zeros(4 + (RANK == 0)), group=group, async_op=True)
        message = r"disagrees with .* in call 1 \(all_reduce\): the count is . on rank ., but"
        self.assertRaisesRegex(RuntimeError, message, work.get_future().wait)
        self.assertRaisesRegex(anyccl.MismatchError, message, work.wait)
        self.assertIn("in call 1 (all_reduce) of 5 f32", group.report())

    def test_the_timeout_is_pytorchs_and_an_abort_ends_a_wait(self):
        dist.barrier()
        hasty, patient = dist.new_group(timeout=timedelta(seconds=3)), dist.new_group()
        if RANK != LAST:
            with self.assertRaisesRegex(anyccl.TimedOutError, f"rank {LAST} has not begun .* 3s"):
                dist.barrier(hasty)
            work = dist.irecv(torch.zeros(1), LAST, patient)
            dist.distributed_c10d._abort_process_group(patient)
            self.assertRaises(anyccl.AbortedError, work.wait)
        dist.barrier(GLOO)

    def test_a_short_timeout_ends_a_wait_for_a_rank_that_waits_in_another_group(self):
        hasty = dist.new_group(timeout=timedelta(seconds=1))
        if RANK != LAST:
            with self.assertRaisesRegex(anyccl.TimedOutError, "waited for each other for 1s"):
                dist.barrier(hasty)
        dist.barrier()

    def test_a_wrong_argument_is_named_and_nothing_is_sent(self):
        it, parts, whole = own(2), [own(2) for _ in EVERYONE], own(2 * RANKS)
        flags, pairs = own(2, dtype=torch.bool), own(2, dtype=torch.complex64)
        rows = [2] * RANKS
        for error, words, call, *arguments in [
            (ValueError, "tensor_list has 1 entries", dist.all_gather, parts[:1], it),
            (ValueError, "input_list has 1 entries", dist.reduce_scatter, it, parts[:1]),
            (ValueError, "output_tensor_list has", dist.all_to_all, parts * 2, parts),
            (ValueError, r"tensor_list\[.\] has 2 elements", dist.all_gather, parts, whole),
            (ValueError, "output_tensor has 2 elements", dist.all_gather_into_tensor, it, it),
            (ValueError, "input_split_sizes is", dist.all_to_all_single, whole, it, rows, rows),
            (ValueError, "output_split_sizes has 1", dist.all_to_all_single, it, whole, [2], []),
            (ValueError, "give input_split_sizes", dist.all_to_all_single, whole, own(1)),
            (ValueError, "src is 7, but the group has", dist.broadcast, it, 7),
            (ValueError, "dst is -1", dist.isend, it, -1),
            (ValueError, "tag is -1", dist.isend, it, NEXT, None, -1),
            (TypeError, "input is float64", dist.reduce_scatter_tensor, it, whole.double()),
            (TypeError, "op avg is not defined on bool", dist.all_reduce, flags, ReduceOp.AVG),
            (TypeError, "op xor is not defined on float32", dist.all_reduce, it, ReduceOp.BXOR),
            (TypeError, "op max is not defined on complex64", dist.reduce, pairs, 0, ReduceOp.MAX),
            (TypeError, "tensor is sparse", dist.all_reduce, it.to_sparse(), ReduceOp.MAX),
        ]:
            self.assertRaisesRegex(error, words, call, *arguments)
        dist.all_reduce(it)
        self.same(it, total(2))
