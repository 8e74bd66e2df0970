"""A transformer trains as well with compressed gradients. Each rank is labelled as a host."""

import array
import os
import unittest
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

import anyccl.distributed
import anyccl.torch

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
RENDEZVOUS = os.environ["ANYCCL_RENDEZVOUS"]
WORDS, WIDTH, LENGTH, BATCH, STEPS = 32, 64, 12, 8, 80

torch.set_num_threads(1)
os.environ |= {"ANYCCL_BACKEND": "host", "ANYCCL_HOST_ID": str(RANK)}


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
            for _ in range(2)
        )
        self.out = nn.Linear(WIDTH, WORDS)

    def forward(self, text):
        x = self.words(text[:, :-1]) + self.places.weight
        for block in self.blocks:
            x = block(x, nn.Transformer.generate_square_subsequent_mask(LENGTH), is_causal=True)
        return cross_entropy(self.out(x).transpose(1, 2), text[:, 1:])


def text(lines, seed):
    """Each word is one of three that can follow the last, so the least loss is ln 3."""
    generator = torch.Generator().manual_seed(seed)
    words = [torch.randint(WORDS, (lines,), generator=generator)]
    for _ in range(LENGTH):
        words.append((5 * words[-1] + torch.randint(3, (lines,), generator=generator)) % WORDS)
    return torch.stack(words, 1)


def train(compress):
    """Gives the loss on text that it has not seen, and the last gradients."""
    with mock.patch.dict(os.environ, ANYCCL_COMPRESS=compress):
        dist.init_process_group(
            "anyccl",
            init_method=f"{RENDEZVOUS}-{compress}",
            rank=RANK,
            world_size=RANKS,
            timeout=timedelta(seconds=120),
        )
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(Transformer())
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        for step in range(STEPS):
            optimizer.zero_grad()
            model(text(BATCH, 1 + step * RANKS + RANK)).backward()
            optimizer.step()
            schedule.step()
        loss = model.module(text(256, 0)).item()
        gradients = torch.cat([it.grad.flatten() for it in model.parameters()])
        del model
        dist.destroy_process_group()
    return loss, gradients


def fit_in(bits, values):
    """Whether no value has more significant bits."""
    return bool((values.view(torch.int32) % (1 << (24 - bits)) == 0).all())


class Compression(unittest.TestCase):
    def test_the_loss_is_within_a_hundredth(self):
        exact, gradients = train("off")
        self.assertLess(exact, 1.3)
        self.assertFalse(fit_in(7, gradients))
        for compress, bits in ("fp8", 4), ("int8", 7):
            loss, gradients = train(compress)
            if RANK == 0:
                print(f"loss {loss:.5f} with {compress}, and {exact:.5f} without")
            self.assertTrue(fit_in(bits, gradients) and not fit_in(bits - 1, gradients))
            self.assertAlmostEqual(loss, exact, delta=exact / 100)

    def test_it_can_be_set_in_code(self):
        own = anyccl.distributed
        with self.assertRaisesRegex(Exception, "off, fp8, int8"):
            own.init_process_group(f"{RENDEZVOUS}-refused", compress="zip")
        own.init_process_group(f"{RENDEZVOUS}-code", compress="fp8")
        self.addCleanup(own.destroy_process_group)
        values = array.array("f", [1.05] * (1 << 16))
        own.all_reduce(values, "avg")
        self.assertEqual(set(values), {1.0})
