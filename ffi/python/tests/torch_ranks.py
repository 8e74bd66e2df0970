"""What the tests that run as PyTorch's ranks share. `TEST_DEVICES` deals devices to the ranks."""

import atexit
import functools
import os
import unittest
from datetime import timedelta

import torch
import torch.distributed as dist

import anyccl.torch  # noqa: F401

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
KINDS = os.environ.get("TEST_DEVICES", "cpu").split(",")
DEVICE = torch.device(KINDS[RANK % len(KINDS)])
TIMEOUT = timedelta(seconds=120)

torch.set_num_threads(1)
if DEVICE.type == "cpu":
    # Not every PyTorch takes the CPU as a device_id.
    os.environ["ANYCCL_BACKEND"] = "host"
    os.environ.pop("ANYCCL_DEVICE", None)
else:
    DEVICE = torch.device(DEVICE.type, 0)
    torch.accelerator.set_device_index(0)
dist.init_process_group(
    "anyccl",
    init_method=os.environ["ANYCCL_RENDEZVOUS"] + "-torch",
    rank=RANK,
    world_size=RANKS,
    timeout=TIMEOUT,
    device_id=DEVICE if len(KINDS) > 1 and DEVICE.type != "cpu" else None,
)
atexit.register(dist.destroy_process_group)
GLOO = dist.new_group(backend="gloo", timeout=TIMEOUT)
EVERYONE, LAST = range(RANKS), RANKS - 1
NEXT, PREVIOUS = (RANK + 1) % RANKS, (RANK - 1) % RANKS


def values(rank, *shape, dtype=torch.float32, salt=0):
    """Any rank's data, so small that every order of folding gives the same result."""
    generator = torch.Generator().manual_seed(1000 * salt + rank)
    low, high = (0, 2) if dtype == torch.bool else (1, 4)
    real, imaginary = torch.randint(low, high, (2, *shape), generator=generator)
    return (real + 1j * imaginary if dtype.is_complex else real).to(dtype)


def own(*shape, **options):
    return values(RANK, *shape, **options).to(DEVICE)


def total(*shape, fold=torch.add, **options):
    return functools.reduce(fold, (values(rank, *shape, **options) for rank in EVERYONE))


def strided(tensor):
    """The same values, in memory that is not contiguous."""
    wide = torch.empty(*tensor.shape, 2, dtype=tensor.dtype, device=tensor.device)
    return wide[..., 0].copy_(tensor)


def blank(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=torch.uint8).to(dtype).to(DEVICE)


class Case(unittest.TestCase):
    def same(self, actual, expected, what=None):
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0, check_device=False, msg=lambda it: f"{what}: {it}"
        )
