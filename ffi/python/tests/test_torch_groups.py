"""What Gloo and NCCL offer beside the plain calls, and anyccl's own all-reduce."""

import json
import sys
import time
import unittest
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch_ranks import DEVICE, EVERYONE, GLOO, LAST, RANK, RANKS, Case, own, strided, total, values

import anyccl
import anyccl.torch
from anyccl.torch._versions import HAS_PYTHON_BACKENDS

SECOND = timedelta(seconds=1)
set_timeout = getattr(dist, "set_timeout", c10d._set_pg_timeout)


class Calls(Case):
    def test_a_sparse_sum(self):
        def of(rank):
            return values(rank, 6, 3) * (values(rank, 6, 1, salt=1) > 1 + 2 * (rank == 1))

        # On the CPU it returns before its peers come.
        if RANK and DEVICE.type == "cpu":
            dist.barrier(GLOO)
        work = dist.all_reduce(it := of(RANK).to(DEVICE).to_sparse(1), async_op=True)
        if RANK == 0 and DEVICE.type == "cpu":
            dist.barrier(GLOO)
        self.same(work.get_future().wait()[0].to_dense(), sum(map(of, EVERYONE)))
        self.same(it.to_dense(), sum(map(of, EVERYONE)))
        with self.assertRaisesRegex(anyccl.MismatchError, f"another shape on rank {LAST}"):
            dist.all_reduce(own(3 + (RANK == LAST)).to_sparse())

    def test_meta_tensors_send_nothing(self):
        if RANK == 0:
            dist.all_reduce(it := torch.empty(4, device="meta"))
            dist.all_gather_into_tensor(it.repeat(RANKS), it)
        dist.all_reduce(it := own(4))
        self.same(it, total(4))

    def test_the_sequence_number_counts_collectives(self):
        group = dist.new_group()
        before = group._get_sequence_number_for_group()
        for tensor in own(2), strided(own(2)):
            dist.all_reduce(tensor, group=group)
        self.assertEqual(group._get_sequence_number_for_group(), before + 2)

    def test_the_result_future_tells_how_a_call_has_ended(self):
        group = dist.new_group()
        for size, result in (4, 0), (4 + RANK, 2):
            work = dist.all_reduce(torch.zeros(size), group=group, async_op=True)
            self.assertEqual(work.get_future_result().wait(), result)

    def test_a_plain_tensors_call_builds_no_batch(self):
        functions, tensor = [], own(4)
        anyccl.torch.all_reduce(own(4))
        sys.setprofile(lambda frame, event, _: event == "call" and functions.append(frame.f_code))
        anyccl.torch.all_reduce(tensor)
        sys.setprofile(None)
        if DEVICE.type == "cpu":
            self.assertLessEqual(len(functions), 6, functions)
        self.same(tensor, total(4))

    def test_the_direct_all_reduce_matches_pytorchs_and_compiles(self):
        for layout in torch.clone, strided:
            it = layout(own(5, dtype=torch.bfloat16))
            anyccl.torch.all_reduce(it, "max") if RANK else dist.all_reduce(it, dist.ReduceOp.MAX)
            self.same(it, total(5, fold=torch.maximum, dtype=torch.bfloat16))
        self.assertRaisesRegex(ValueError, "op is 'mean'", anyccl.torch.all_reduce, it, "mean")
        self.assertRaisesRegex(
            ValueError, "no process group", anyccl.torch.all_reduce, it, "sum", GLOO
        )
        for backend, group in ("aot_eager", None), ("inductor", dist.new_group()):

            def step(x, group=group):
                return anyccl.torch.all_reduce(x * 2, group=group) + 1

            self.same(
                torch.compile(step, fullgraph=True, backend=backend)(own(8)), total(8) * 2 + 1
            )


class Timeouts(Case):
    def test_a_monitored_barrier_names_those_that_stay_away(self):
        dist.monitored_barrier(group := dist.new_group(), 60 * SECOND)
        if RANK == 0:
            with self.assertRaisesRegex(RuntimeError, f"Ranks {LAST} failed to pass .* in 1000 ms"):
                dist.monitored_barrier(group, SECOND, wait_all_ranks=True)
        elif RANK != LAST:
            self.assertRaisesRegex(RuntimeError, "rank 0", dist.monitored_barrier, group, SECOND)
        dist.barrier(GLOO)

    def test_a_groups_can_be_changed(self):
        set_timeout(60 * SECOND, group := dist.new_group(timeout=SECOND))
        time.sleep(2.5 * (RANK == LAST))
        dist.barrier(group)
        set_timeout(SECOND, group)
        if RANK != LAST:
            self.assertRaisesRegex(anyccl.TimedOutError, "after 1s", dist.barrier, group)
        dist.barrier(GLOO)

    def test_a_calls_own_may_be_longer_than_its_groups(self):
        group, options = dist.new_group(timeout=SECOND), dist.AllreduceOptions()
        options.timeout = 60 * SECOND
        time.sleep(2.5 * (RANK == LAST))
        group.allreduce([it := own(4)], options).wait()
        self.same(it, total(4))


class Groups(Case):
    def test_a_split(self):
        parts = [[rank for rank in EVERYONE if rank % 2 == odd] for odd in (0, 1)]
        # The ranks have then made different numbers of groups.
        dist.new_group([0])
        if not HAS_PYTHON_BACKENDS:
            dist.barrier(dist.device_mesh.split_group(split_ranks=[list(EVERYONE)]))
        dist.new_group(list(EVERYONE)[1:])
        group = dist.split_group(split_ranks=parts)
        dist.all_reduce(it := own(4), group=group)
        self.same(it, sum(values(rank, 4) for rank in parts[RANK % 2]))
        self.assertEqual(dist.get_process_group_ranks(group), parts[RANK % 2])
        self.assertIn("all_reduce", group.report())

    def test_the_options_of_pytorchs_backends_are_taken(self):
        dist.barrier(dist.new_group(pg_options=dist.ProcessGroupGloo._Options()))
        self.assertRaisesRegex(TypeError, "pg_options is 1", dist.new_group, pg_options=1)

    def test_a_device_map_is_obeyed(self):
        for backend, is_ours in [
            ("cpu:gloo,cuda:anyccl", False),
            ("cuda:anyccl,cpu:gloo", False),
            ("cpu:anyccl,cuda:gloo", True),
        ]:
            dist.all_reduce(it := values(RANK, 4), group=(group := dist.new_group(backend=backend)))
            dist.all_gather_object(ranks := [None] * RANKS, RANK, group)
            dist.barrier(group)
            self.same([it, ranks], [total(4), list(EVERYONE)])
            backend = group._get_backend(torch.device("cpu"))
            self.assertEqual(isinstance(backend, anyccl.torch.ProcessGroupAnyccl), is_ours)
            if DEVICE.type == "cpu":
                cuda = group._get_backend(torch.device("cuda"))
                self.assertEqual("all_reduce" in (backend if is_ours else cuda).report(), is_ours)

    def test_no_device_is_claimed_that_the_machine_lacks(self):
        claimed = c10d.BackendConfig("anyccl").get_device_backend_map()
        self.assertEqual("cuda" in claimed, torch.cuda.is_available())

    @unittest.skipUnless(HAS_PYTHON_BACKENDS, "this PyTorch's dispatcher cannot reach Python")
    def test_the_flight_recorder_sees_the_calls(self):
        dist.all_reduce(own(17))
        dump = torch._C._distributed_c10d._dump_fr_trace_json(backend="anyccl")
        last = json.loads(dump)["entries"][-1]
        self.assertEqual(
            (last["profiling_name"], last["input_sizes"]), ("anyccl:all_reduce", [[17]])
        )
