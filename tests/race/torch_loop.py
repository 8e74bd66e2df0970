"""Times all-reduces of PyTorch tensors, on each library in turn in the same processes.

Usage, under `anyccl run`: torch_loop.py FILE gloo|direct|interfaces ROUNDS BYTES...

It prints rows as shared.c does. Only `interfaces` times the exchange, which RACE_EXCHANGE holds.
"""

import contextlib
import ctypes
import functools
import importlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import anyccl.distributed
import anyccl.torch

BATCH_SECONDS = 0.03
Call = Callable[[Any], Any]
# For each row's name, its type, and each library's call.
Contest = dict[str, tuple[torch.dtype, dict[str, Call]]]


def beside_gloo() -> Contest:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    groups = {name: dist.new_group(backend=name.lower()) for name in ("anyccl", "Gloo", "fake")}

    def blocking(group: Any) -> Call:
        return lambda data: dist.all_reduce(data, group=group)

    def started(group: Any) -> Call:
        return lambda data: dist.all_reduce(data, group=group, async_op=True).wait()

    def pure(group: Any) -> Call:
        return lambda data: functional.wait_tensor(functional.all_reduce(data, "sum", group))

    forms = {"all_reduce": blocking, "async": started, "functional": pure}
    return {
        form: (torch.float32, {name: call(group) for name, group in groups.items()})
        for form, call in forms.items()
    }


def interfaces() -> Contest:
    anyccl.distributed.init_process_group()
    reductions: dict[str, Any] = {
        "Python": anyccl.distributed.all_reduce,
        "PyTorch": dist.all_reduce,
    }

    def started(reduce: Any) -> Call:
        return lambda data: reduce(data, async_op=True).wait()

    waits = {name: started(it) for name, it in reductions.items()}
    forms = {"all_reduce,in_place": reductions, "all_reduce,in_place,async": waits}
    return {form: (torch.float32, calls) for form, calls in forms.items()}


def beside_deepspeed() -> Contest:
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=os.environ["WORLD_SIZE"])
    with contextlib.redirect_stdout(sys.stderr):
        builders = importlib.import_module("deepspeed.ops.op_builder.cpu")
        module = builders.ShareMemCommBuilder().load(verbose=False)
    module.initialize(dist.get_world_size(), dist.get_rank())
    calls: dict[str, Call] = {
        "anyccl": anyccl.torch.all_reduce,
        "DeepSpeed": torch.ops.deepspeed.inference_all_reduce_,
    }
    return {"bf16": (torch.bfloat16, calls), "f32": (torch.float32, calls)}


def time_batch(call: Call, data: Any, calls: int) -> float:
    """Seconds for a call, on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call(data)
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() / calls


def checked_batch(library: str, call: Call, data: torch.Tensor) -> Callable[[], float]:
    data.fill_(dist.get_rank() + 1)
    # The package's own API gets the same memory, as a NumPy array.
    argument = data.numpy() if library == "Python" else data
    ranks, result = dist.get_world_size(), call(argument)
    result = result if isinstance(result, torch.Tensor) else data
    assert library == "fake" or (result == ranks * (ranks + 1) / 2).all()
    data.zero_()
    calls = 1 + int(BATCH_SECONDS / time_batch(call, argument, 5))
    return functools.partial(time_batch, call, argument, calls)


def main() -> None:
    rounds, *sizes = map(int, sys.argv[3:])
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    rendezvous = os.environ["ANYCCL_RENDEZVOUS"] + "-torch"
    dist.init_process_group("anyccl", rendezvous, rank=rank, world_size=ranks)
    contests = {"gloo": beside_gloo, "direct": beside_deepspeed, "interfaces": interfaces}
    contest, exchange = contests[sys.argv[2]](), ctypes.CDLL(os.environ["RACE_EXCHANGE"]).exchange
    exchange.restype, page = ctypes.c_double, sys.argv[1] if sys.argv[2] == "interfaces" else "-"
    for name, (dtype, calls) in contest.items():
        for size in sizes:
            data = torch.empty(size // dtype.itemsize, dtype=dtype)
            batches = {it: checked_batch(it, call, data) for it, call in calls.items()}
            for library, batch in [*batches.items()] * rounds:
                before = exchange(page.encode(), rank)
                seconds = batch()
                after = exchange(page.encode(), rank)
                if rank == 0:
                    print(library, name, size, seconds * 1e6, before, after)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
