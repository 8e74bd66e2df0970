"""Calls that futures' callbacks make match across ranks, and so DDP's hooks work."""

import copy
import inspect
import random
import threading
import time
import unittest

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    DDPCommHookType,
    debugging_hooks,
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
    quantization_hooks,
    register_ddp_comm_hook,
)
from torch_ranks import DEVICE, GLOO, RANK, RANKS, Case, blank, own, strided, total

on_host = unittest.skipUnless(DEVICE.type == "cpu", "a GPU's futures are complete at once")
# Each rank has its own, so that their callbacks run at other moments.
jitter = random.Random(RANK)


def dawdle():
    time.sleep(jitter.choice([0, 0, 0.002]))


def start(tensor, group=None):
    dawdle()
    return dist.all_reduce(tensor, group=group, async_op=True).get_future()


class Callbacks(Case):
    def test_their_calls_come_before_the_next_of_the_script(self):
        def chain(nth):
            first, second, third = (own(8, salt=3 * nth + step) for step in range(3))
            future = start(first)
            dawdle()
            future = future.then(lambda _: start(second).wait())
            return future.then(lambda _: dist.all_reduce(third) or [first, second, third])

        for nth, future in enumerate([chain(nth) for nth in range(100)]):
            self.same(future.wait(), [total(8, salt=3 * nth + step) for step in range(3)], nth)

    @on_host
    def test_no_async_call_blocks_behind_a_future(self):
        if RANK:
            dist.barrier(GLOO)
        futures = [start(own(4, salt=nth)) for nth in range(5)]
        if RANK == 0:
            dist.barrier(GLOO)
        self.same([it.wait()[0] for it in futures], [total(4, salt=nth) for nth in range(5)])

    @on_host
    def test_a_call_whose_place_could_differ_between_ranks_is_refused(self):
        for is_other_group in False, True:
            group, target = dist.new_group(), dist.new_group()
            target = target if is_other_group else group

            def call(_, target=target):
                return dist.all_reduce(own(4), group=target)

            if RANK == 0:
                first = start(own(4), group)
                future = first.then(call) if is_other_group else None
                dist.all_reduce(own(4), group=target, async_op=True)
                future = future or first.then(call)
            dist.barrier(GLOO)
            if RANK == 0:
                self.assertRaisesRegex(RuntimeError, "another order", future.wait)
            else:
                dist.all_reduce(own(4), group=group)
            dist.barrier(GLOO)

    @on_host
    def test_a_callback_can_wait_for_a_later_call(self):
        if RANK:
            dist.barrier(GLOO)
        first, work = start(own(4)), dist.all_reduce(second := own(4, salt=1), async_op=True)
        future = first.then(lambda _: work.wait())
        if RANK == 0:
            dist.barrier(GLOO)
        self.assertTrue(future.wait())
        self.same(second, total(4, salt=1))

    @on_host
    def test_a_callback_starts_no_timer_that_could_outlive_the_interpreter(self):
        def call(_):
            work = dist.irecv(blank(1), 1, group)
            work.get_future_result()
            timers = [it for it in threading.enumerate() if isinstance(it, threading.Timer)]
            return work, [it.daemon for it in timers]

        group = dist.new_group()
        future = start(own(4)).then(call) if RANK == 0 else None
        dist.barrier(GLOO)
        work, are_daemons = (future or start(own(4)).then(lambda _: (None, []))).wait()
        dist.send(own(1), 0, group) if RANK == 1 else work and work.wait()
        self.assertNotIn(True, are_daemons)

    @on_host
    def test_a_messages_callback_can_wait_its_turn(self):
        if RANK == 0:
            first = start(own(4))
            future = dist.irecv(blank(1), 1).get_future().then(lambda _: dist.barrier())
        dist.barrier(GLOO)
        if RANK == 1:
            dist.send(own(1), 0)
            time.sleep(0.2)
        if RANK:
            first, future = start(own(4)), dist.barrier(async_op=True)
        future.wait()
        self.same(first.wait(), [total(4)])

    @on_host
    def test_a_result_that_cannot_be_copied_is_an_error_and_later_futures_complete(self):
        work = dist.all_reduce(own(1).expand(4), async_op=True)
        self.same(start(own(4)).wait(), [total(4)])
        self.assertRaisesRegex(RuntimeError, "single memory location", work.wait)

    def test_a_tensor_that_is_not_contiguous_has_its_result_after_a_later_call(self):
        for nth in range(40):
            dawdle()
            dist.all_reduce(it := strided(own(300, salt=nth)), async_op=True)
            dist.barrier(async_op=True).wait() if nth % 2 else dist.barrier()
            if DEVICE.type != "cpu":
                torch.accelerator.synchronize()
            self.same(it, total(300, salt=nth), nth)

    @on_host
    def test_a_call_that_is_refused_in_its_turn_says_so_in_its_work(self):
        if RANK:
            dist.barrier(GLOO)
        future, whole = start(own(4)), blank(2 * RANKS + 1)
        if RANK == 0:
            work = dist.all_gather_into_tensor(whole[1:], whole[:2], async_op=True)
            dist.barrier(GLOO)
            self.assertRaisesRegex(ValueError, "overlap", work.wait)
        self.same(future.wait(), [total(4)])


def in_two_halves(_, bucket):
    first, second = bucket.buffer().div_(RANKS).chunk(2)
    future = start(first).then(lambda _: start(second).wait())
    return future.then(lambda _: bucket.buffer())


class Hooks(Case):
    def train(self, register):
        torch.manual_seed(0)
        layers = [layer for _ in range(6) for layer in (nn.Linear(32, 32), nn.Tanh())]
        model = nn.Sequential(*layers).to(DEVICE)
        before = copy.deepcopy(model)
        ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.004)
        register(ddp)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(6):
            optimizer.zero_grad()
            ddp(own(4, 32, salt=step)).square().mean().backward()
            optimizer.step()
        weights, start = (nn.utils.parameters_to_vector(it.parameters()) for it in (model, before))
        self.assertFalse(torch.equal(weights, start))
        return weights.detach()

    def assert_ranks_agree(self, weights, what):
        dist.broadcast(first := weights.clone(), 0)
        self.same(weights, first, what)

    def test_a_hook_with_a_second_call_gives_the_plain_weights(self):
        weights = self.train(lambda ddp: ddp.register_comm_hook(None, in_two_halves))
        self.assert_ranks_agree(weights, "two halves")
        torch.testing.assert_close(weights, self.train(lambda ddp: None))

    def test_each_of_pytorchs_own_leaves_the_ranks_alike(self):
        def power_sgd():
            return powerSGD_hook.PowerSGDState(
                None, start_powerSGD_iter=2, min_compression_rate=0.5
            )

        local = post_localSGD_hook.PostLocalSGDState(None, None, start_localSGD_iter=3)
        local.subgroup = dist.new_group()
        # The batched PowerSGD hook fails an assertion of its own, on any backend.
        hooks = [
            (None, default_hooks.allreduce_hook),
            (None, default_hooks.fp16_compress_hook),
            (power_sgd(), powerSGD_hook.powerSGD_hook),
            (power_sgd(), default_hooks.fp16_compress_wrapper(powerSGD_hook.powerSGD_hook)),
            (local, post_localSGD_hook.post_localSGD_hook),
            (None, default_hooks.bf16_compress_hook),
        ]
        for state, hook in hooks:
            weights = self.train(lambda ddp, it=(state, hook): ddp.register_comm_hook(*it))
            self.assert_ranks_agree(weights, hook.__name__)
        self.train(lambda ddp: ddp.register_comm_hook(None, debugging_hooks.noop_hook))

    @unittest.skipIf("wait()[0]" in inspect.getsource(quantization_hooks), "they fail on Gloo too")
    def test_so_do_its_quantizing_ones(self):
        for kind in DDPCommHookType.QUANTIZE_PER_TENSOR, DDPCommHookType.QUANTIZE_PER_CHANNEL:
            weights = self.train(lambda ddp, kind=kind: register_ddp_comm_hook(kind, ddp))
            self.assert_ranks_agree(weights, kind)
