"""Sends and receives match by tag and from any rank, as with Gloo."""

import random
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch_ranks import EVERYONE, GLOO, NEXT, PREVIOUS, RANK, RANKS, Case, blank, own, values

import anyccl

LARGE = 1 << 20


class Tags(Case):
    def test_receives_in_any_order_get_their_own_tags_data(self):
        for seed in range(20):
            rng = random.Random(seed)
            tags = [rng.randrange(4) for _ in range(12)]
            sizes = [rng.choice([0, 3, 3, 5000, LARGE // 4]) for _ in tags]
            # Within a tag they keep their order.
            turns = {tag: [nth for nth, it in enumerate(tags) if it == tag] for tag in tags}
            order = [turns[tag].pop(0) for tag in rng.sample(tags, len(tags))]
            works = [
                dist.isend(own(size, salt=nth), NEXT, tag=tag)
                for nth, (size, tag) in enumerate(zip(sizes, tags, strict=True))
            ]
            received = {nth: blank(sizes[nth]) for nth in order}
            for nth, tensor in received.items():
                works.append(dist.irecv(tensor, PREVIOUS, tag=tags[nth]))
                if seed % 2:
                    works.pop().wait()
            for work in works:
                work.wait()
            for nth, tensor in received.items():
                self.same(tensor, values(PREVIOUS, sizes[nth], salt=nth), (seed, nth))

    def test_a_receive_from_any_rank_names_its_sender(self):
        for size in 4, LARGE:
            dist.barrier()
            if RANK:
                dist.send(own(2), 0, tag=8)
                dist.send(own(size), 0, tag=7)
                continue
            for tag, count in (7, size), (8, 2):
                senders = []
                for _ in range(RANKS - 1):
                    senders.append(dist.recv(it := blank(count), tag=tag))
                    self.same(it, values(senders[-1], count))
                self.assertEqual(sorted(senders), list(EVERYONE)[1:])
        dist.barrier()

    def test_a_message_that_was_set_aside_must_still_fit(self):
        group = dist.new_group()
        if RANK == 1:
            dist.send(own(3), 0, group, tag=1)
            dist.send(own(1), 0, group, tag=2)
        elif RANK == 0:
            dist.recv(blank(1), 1, group, tag=2)
            with self.assertRaisesRegex(
                anyccl.MismatchError, "tag 1: it is 3 f32 on rank 1, but 4"
            ):
                dist.recv(blank(4), 1, group, tag=1)
        dist.barrier(GLOO)

    def test_a_receive_goes_on_though_nobody_waits_for_it(self):
        work = dist.irecv(it := blank(LARGE * 4), PREVIOUS, tag=1)
        dist.send(own(LARGE * 4), NEXT, tag=1)
        while not work.is_completed():
            time.sleep(0.001)
        self.same(it, values(PREVIOUS, LARGE * 4))


class Deadlines(Case):
    def test_a_receive_times_out_only_while_it_is_waited_for(self):
        group = dist.new_group(timeout=timedelta(seconds=1))
        early, never = (
            dist.irecv(it := blank(2), PREVIOUS, group, 1),
            dist.irecv(blank(2), NEXT, group, 2),
        )
        self.assertRaises(anyccl.TimedOutError, early.wait, timedelta(seconds=0.2))
        time.sleep(2.5)
        dist.barrier(GLOO)
        dist.send(own(2), NEXT, group, 1)
        early.wait()
        self.same(it, values(PREVIOUS, 2))
        dist.barrier(GLOO)
        if RANK == 0:
            self.assertRaisesRegex(anyccl.TimedOutError, "rank 1 has begun no send", never.wait)
        dist.barrier(GLOO)

    def test_a_future_and_a_receive_from_any_rank_have_the_deadline(self):
        groups = [dist.new_group(timeout=timedelta(seconds=1)) for _ in range(2)]
        if RANK == 0:
            future = dist.irecv(torch.zeros(1), 1, groups[0]).get_future()
            self.assertRaisesRegex(RuntimeError, "rank 1 has begun no send", future.wait)
            with self.assertRaisesRegex(anyccl.TimedOutError, "a receive from any rank"):
                dist.recv(blank(1), group=groups[1])
        dist.barrier(GLOO)

    def test_a_receive_outlasts_its_group(self):
        group = dist.new_group()
        if RANK == 0:
            work = dist.irecv(it := blank(2), 1, group, 1)
            dist.destroy_process_group(group)
        dist.barrier(GLOO)
        if RANK == 1:
            dist.send(own(2), 0, group, 1)
        elif RANK == 0:
            work.wait()
            self.same(it, values(1, 2))
        dist.barrier(GLOO)

    def test_a_peer_that_leaves_fails_only_a_receive_that_is_waited_for(self):
        group = dist.new_group()
        work = dist.irecv(blank(1), 1, group, 1) if RANK == 0 else dist.destroy_process_group(group)
        dist.barrier(GLOO)
        if RANK == 0:
            time.sleep(0.3)
            self.assertFalse(work.is_completed())
            self.assertRaisesRegex(anyccl.RemoteError, "rank 1 is gone", work.wait)
        dist.barrier(GLOO)
