"""The groups of `anyccl.distributed`, which plain numbers name."""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from types import NotImplementedType
from typing import Any, NamedTuple, Protocol, cast

from . import _native
from ._arrays import ArrayBatch, plain_calls
from ._errors import MismatchError
from ._work import Work, seconds_of
from .plan import Plan, Proved

WORLD = 0
_HOW = {"async_op", "stream"}


class Store(Protocol):
    """A key-value store that all ranks reach. PyTorch's stores serve too."""

    def set(self, key: str, value: bytes, /) -> object: ...

    def get(self, key: str, /) -> bytes | None:
        """`None` if the key has no value yet."""


class _DpctlQueue(Protocol):
    def addressof_ref(self) -> int: ...


class _TorchStream(Protocol):
    @property
    def sycl_queue(self) -> int: ...


SyclQueue = _DpctlQueue | _TorchStream


class Group(NamedTuple):
    # `None` on a rank that is not in it.
    comm: _native.Communicator | None
    ranks: list[int]
    make_plain: Callable[..., Any] | None


_groups: list[Group] = []


def _add_group(comm: _native.Communicator | None, ranks: list[int]) -> None:
    _groups.append(Group(comm, ranks, plain_calls(comm).make if comm else None))


def init_process_group(
    init_method: str | None = None,
    *,
    store: Store | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    timeout: float | timedelta | None = None,
    backend: str | None = None,
    device: int | SyclQueue | None = None,
    plans: Iterable[Plan | Proved] = (),
    release_on_failure: bool | None = None,
    compress: str | None = None,
    encrypt: bool | str | None = None,
) -> None:
    """Joins the other ranks at `tcp://host:port`, `file://path` or `env://`, or through a store.

    `backend` is `cuda`, `rocm`, `xpu`, `host` or a plug-in. The environment gives what is left out.
    `device` may be a `dpctl.SyclQueue` or a `torch.xpu.Stream`, whose device and context are taken.
    `plans` are algorithms of your own, which run the calls that they fit.
    `release_on_failure` declares that the program checks a call's `Work` or stream after each wait
    through its GPU vendor's API, so that the stream may go on at once behind a failed call.
    `compress` is `off`, `fp8` or `int8`, for large sums of floats between hosts and vendors.
    `encrypt` is `"auto"` for TCP between hosts, `True` for every TCP connection, or `False`.
    """
    if _groups:
        raise ValueError("init_process_group has been called already")
    if store is not None and init_method is not None:
        raise ValueError("give init_method or store, not both")
    if (rank is None) != (world_size is None):
        raise ValueError("give both rank and world_size, or neither")
    _refuse_negative(rank=rank, world_size=world_size)
    connect = functools.partial(
        _native.connect,
        place=None if rank is None or world_size is None else (rank, world_size),
        url=None if init_method == "env://" else init_method,
        store=store,
        release_on_failure=release_on_failure,
        compress=compress,
        encrypt=str(int(encrypt)) if isinstance(encrypt, int) else encrypt,
    )
    try:
        if (address := _sycl_address(device)) is not None:
            if backend not in (None, "xpu"):
                raise ValueError(f"device is a SYCL queue, but backend is {backend!r}")
            backend, device = "xpu", _native.SyclQueue(address).device
        index = cast(int | None, device)
        _refuse_negative(device=index)
        proved = [plan.verify() if isinstance(plan, Plan) else plan for plan in plans]
    except Exception as error:
        # The other ranks would wait for this one.
        with contextlib.suppress(Exception):
            connect(failure=str(error))
        raise
    comm = connect(backend=backend, device=index, seconds=seconds_of(timeout), plans=proved)
    _add_group(comm, list(range(comm.size)))


def is_initialized() -> bool:
    return bool(_groups)


def new_group(ranks: Iterable[int]) -> int:
    """Makes a group of these ranks, in rising order. All ranks pass the same, and get one id."""
    world, ranks = communicator(WORLD), sorted(ranks)
    if not ranks or len(set(ranks)) < len(ranks) or not set(ranks) <= set(range(world.size)):
        raise ValueError(f"ranks is {ranks}; expected different ones from 0 to {world.size - 1}")
    _require_same_list(world, ranks)
    is_member = world.rank in ranks
    comm = world.split(0, ranks.index(world.rank)) if is_member else world.split(None, 0)
    _add_group(comm, ranks)
    return len(_groups) - 1


def _require_same_list(world: _native.Communicator, ranks: list[int]) -> None:
    """A split would make one group of all the ranks that are on their own lists."""
    own = hashlib.sha256(str([int(rank) for rank in ranks]).encode()).digest()
    digests, batch = bytearray(own * world.size), ArrayBatch(world)
    batch.all_gather_single(digests, own)
    batch.run()
    for rank in range(world.size):
        if not digests.startswith(own, rank * len(own)):
            raise MismatchError(
                f"new_group got {ranks} on rank {world.rank}, but other ranks on rank {rank}; "
                "every rank must make every group, in the same order"
            )


def get_world_size(group: int = WORLD) -> int:
    return len(_find(group).ranks)


def get_rank(group: int = WORLD) -> int:
    """This rank's number in the group, or -1 if it is not in it."""
    comm = _find(group).comm
    return comm.rank if comm else -1


def new_stream(handle: int | SyclQueue | None = None) -> _native.Stream:
    """Makes a stream on this rank's device, or wraps the vendor's, which must outlive it.

    With a `dpctl.SyclQueue` or a `torch.xpu.Stream`, calls on the stream are in that queue's order.
    """
    if (address := _sycl_address(handle)) is not None:
        return communicator(WORLD).sycl_stream(address)
    return communicator(WORLD).stream(cast(int | None, handle))


def _sycl_address(queue: object) -> int | None:
    """That of the `sycl::queue` behind it, if there is one."""
    # dpctl's other objects have an `addressof_ref` too.
    is_dpctls = isinstance(queue, getattr(sys.modules.get("dpctl"), "SyclQueue", ()))
    address = (
        cast(_DpctlQueue, queue).addressof_ref()
        if is_dpctls
        else getattr(queue, "sycl_queue", None)
    )
    return address if isinstance(address, int) else None


def allocate(nbytes: int) -> _native.Memory:
    """Allocates that many bytes on this rank's device, for a runtime with no allocator there."""
    return communicator(WORLD).allocate(nbytes)


def report(group: int = WORLD) -> str:
    """This rank's last calls, and after a failure where every rank was."""
    return communicator(group).report()


def abort_process_group(group: int = WORLD) -> None:
    """Ends this rank's calls on the group, from any thread, and fails those that need it."""
    communicator(group).abort()


def destroy_process_group(group: int = WORLD) -> None:
    """Leaves a group. Leaving the world leaves them all. Calls that are under way still run."""
    chosen = [_find(group)]
    if group == WORLD:
        chosen, _groups[:] = _groups[:], []
    for comm, *_ in chosen:
        if comm:
            comm.close()


def communicator(group: int) -> _native.Communicator:
    comm, ranks, _ = _find(group)
    if not comm:
        raise ValueError(f"group {group} has the ranks {ranks}, and not this one")
    return comm


def try_plain(
    group: int,
    collective: str,
    output: object,
    input: object,
    op: object,
    root: int,
    how: Mapping[str, object],
) -> Work | NotImplementedType | None:
    """Makes a call in one step if it can take the arrays as they are, or gives `NotImplemented`."""
    make = _find(group).make_plain
    if not make or (how and (how.get("stream") or not how.keys() <= _HOW)):
        return NotImplemented  # type: ignore[no-any-return]
    made = make(collective, output, input, op, root, bool(how and how.get("async_op")))
    if made is None or made is NotImplemented:
        return made
    return Work(made, [])


def rank_in(group: int, rank: int, name: str) -> int:
    """The group's own number for a rank of the world."""
    ranks = _find(group).ranks
    if rank not in ranks:
        raise ValueError(f"{name} is {rank!r}, which is none of the group's {len(ranks)} ranks")
    return ranks.index(rank)


def _refuse_negative(**numbers: int | None) -> None:
    for name, number in numbers.items():
        if number is not None and number < 0:
            raise ValueError(f"{name} is {number}, which is negative")


def _find(group: int) -> Group:
    if not _groups:
        raise ValueError("init_process_group has not been called")
    if not isinstance(group, int) or not 0 <= group < len(_groups):
        raise ValueError(f"group is {group!r}, which new_group has not given")
    return _groups[group]


# A child cannot use its parent's, and may make its own.
os.register_at_fork(after_in_child=_groups.clear)
