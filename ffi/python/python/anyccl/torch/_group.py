"""The backend: PyTorch's methods, by their present names."""

# PyTorch's overloads cannot all be one Python signature, and it passes their arguments by position.
# mypy: disable-error-code="override, assignment"

import functools
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, BarrierOptions
from torch.distributed import ProcessGroup, ReduceOp
from torch.distributed.distributed_c10d import _world

from .. import _native
from .._elements import Op, PreMulSum
from .._windows import Window
from . import _monitored, _sparse, _versions
from ._devices import kind_of
from ._launch import MESSAGES, Launcher
from ._observer import OBSERVING, Reporter
from ._order import OUTSTANDING, is_in_callback
from ._replace import REPLACED
from ._tensors import TensorBatch
from ._versions import Base
from ._work import HostWork
from ._xpu import adopt_context, own_index, torch_index

Tensors = list[Tensor]
Add = Callable[[TensorBatch], None]

BUILT_IN = "cuda", "rocm", "xpu", "host"
_UNSET = timedelta(0)
_SUM: object = ReduceOp.SUM
_BLOCKING = AllgatherOptions()
_BLOCKING.asyncOp = False
# By number, since looking up one of PyTorch's enums takes as long as a small call.
_OPERATORS: dict[int, Op] = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MAX.value: "max",
    ReduceOp.MIN.value: "min",
    ReduceOp.AVG.value: "avg",
    ReduceOp.BAND.value: "and",
    ReduceOp.BOR.value: "or",
    ReduceOp.BXOR.value: "xor",
}


def _operator(options: Any) -> Op | PreMulSum:
    """The methods take their options, or else the operator itself."""
    op: Any = ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)
    # Reading its kind takes twice as long.
    if type(op) is ReduceOp and op == _SUM:
        return "sum"
    kind = getattr(op, "op", op)
    if not isinstance(kind, ReduceOp.RedOpType):
        raise TypeError(f"op is {kind!r}, which is no operator")
    return _OPERATORS.get(kind.value) or PreMulSum(op.__getstate__()[1])


def _root(options: Any) -> int:
    root: int = getattr(options, "rootRank", options or 0)
    return root


def _each(method: Callable[..., None], rows: Iterable[Any], *rest: object) -> Add:
    def add(batch: TensorBatch) -> None:
        for row in rows:
            method(batch, *row, *rest)

    return add


def _only(items: Any, name: str) -> Any:
    """Most methods take a list of one, and some also the thing itself."""
    if type(items) is not list and isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"{name} has {len(items)} entries; expected one, since a rank has one GPU")
    return items[0]


def _only_list(lists: Any, name: str) -> Tensors:
    tensors: Tensors = lists if not lists or isinstance(lists[0], Tensor) else _only(lists, name)
    return tensors


def _paired(outputs: Sequence[Any], inputs: Tensors) -> list[tuple[Any, Tensor]]:
    if len(outputs) != len(inputs):
        raise ValueError(f"there are {len(outputs)} outputs for {len(inputs)} inputs")
    return list(zip(outputs, inputs, strict=True))


def _timeout(options: Any) -> timedelta | None:
    timeout: timedelta = getattr(options, "timeout", _UNSET)
    return timeout if timeout > _UNSET else None


def backend_of(group: ProcessGroup | None) -> "ProcessGroupAnyccl":
    """What runs a group's calls, or the world's."""
    group = group or _world._default_pg
    return _BACKENDS.get(group) or _find_backend(group)


def _find_backend(group: ProcessGroup | None) -> "ProcessGroupAnyccl":
    kinds = group._device_types if isinstance(group, ProcessGroup) else []
    for kind in sorted(kinds, key=lambda kind: kind.type == "cpu"):
        assert group
        backend = group._get_backend(kind)
        # `TORCH_DISTRIBUTED_DEBUG=DETAIL` wraps it.
        if isinstance(backend := getattr(backend, "wrapped_pg", backend), ProcessGroupAnyccl):
            if group in _world.pg_map:
                _BACKENDS[group] = backend
            return backend
    raise ValueError(f"group is {group!r}, which is no process group of anyccl's")


class ProcessGroupAnyccl(Base):
    """The backend of the groups that `init_process_group("anyccl")` and `new_group` make."""

    replaces_only_nccl = False

    def __init__(
        self,
        store: Any,
        rank: int,
        members: Sequence[int],
        is_subgroup: bool,
        place: tuple[str | None, int | None],
        timeout: timedelta,
    ) -> None:
        super().__init__(store, rank, len(members))
        index, has_sycl_queues = own_index(*place), adopt_context(*place)
        comm = self._comm = _native.connect(
            job_rank=members[rank],
            subgroup=is_subgroup,
            place=(rank, len(members)),
            store=store,
            backend=place[0],
            device=index,
            seconds=timeout.total_seconds(),
        )
        self.place, self._members = (comm.backend, torch_index(comm.backend, comm.device)), members
        self._launcher = Launcher(comm, timeout, has_sycl_queues)
        self._reporter = Reporter(members, rank)
        self._coalesced: TensorBatch | None = None

    def _plain(
        self, collective: str, output: Any, input: Any, op: object, root: int, opts: Any
    ) -> Any:
        """Gives `NotImplemented` for a call that needs the general path."""
        if self._coalesced or getattr(opts, "timeout", _UNSET) > _UNSET:
            return NotImplemented
        is_async = getattr(opts, "asyncOp", True)
        return self._launcher.try_plain(collective, output, input, op, root, 0, is_async)

    def _call(self, opts: Any, results: Tensors, add: Add, is_message: bool = False) -> HostWork:
        if batch := self._coalesced:
            batch.results += results
            try:
                add(batch)
            except (TypeError, ValueError) as error:
                # Raised here, it would leave PyTorch's manager swallowing all later calls.
                batch.refusal = batch.refusal or error
            return HostWork(self._launcher, results)
        timeout = _timeout(opts)
        is_async = getattr(opts, "asyncOp", True) or timeout is not None
        # First, since a blocking call may read what earlier ones have yet to copy.
        must_wait = not is_message and self._await_turn(is_async)
        batch = TensorBatch(self._comm)
        batch.results += results
        add(batch)
        work = self._launch(batch, is_async, must_wait)
        if timeout and work._work:
            work.patience, launcher = timeout, self._launcher
            launcher.order.finisher.after(work._work._native, launcher.timeouts.extend(timeout))
        return work

    def _await_turn(self, is_async: bool) -> bool:
        """Says whether a collective that does not block has still to wait."""
        order = self._launcher.order
        must_wait = bool(OUTSTANDING) and order.must_wait()
        if must_wait and not is_async:
            order.await_turn()
        return must_wait and is_async

    def _launch(self, batch: TensorBatch, is_async: bool, must_wait: bool) -> HostWork:
        if batch.has_meta_tensors:
            if batch.owners:
                raise ValueError("some of the call's tensors are on meta, and some are not")
            return HostWork(self._launcher, batch.results)
        work = self._launcher.launch(batch, is_async, must_wait)
        if OBSERVING:
            work.request = self._reporter.report(batch.calls, self.names, is_async)
        return work

    def start_coalescing(self, device: torch.device | None = None) -> None:
        self._coalesced = TensorBatch(self._comm)

    def end_coalescing(self, device: torch.device | None = None) -> HostWork:
        batch, self._coalesced = self._coalesced or TensorBatch(self._comm), None
        if batch.refusal:
            raise batch.refusal
        has_collectives = any(call.collective not in MESSAGES for call in batch.calls)
        return self._launch(batch, True, has_collectives and self._await_turn(is_async=True))

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> HostWork | None:
        # As with NCCL, it comes after the work on the current stream.
        backend, device = self.place
        if (kind := kind_of(backend)) and getattr(torch, kind).is_initialized():
            getattr(torch, kind).current_stream(device).synchronize()
        if timeout is not None:
            opts = BarrierOptions()
            opts.timeout = timeout
        if (work := self._plain("barrier", None, None, "sum", 0, opts)) is NotImplemented:
            return self._call(opts, [], TensorBatch.barrier)
        return work  # type: ignore[no-any-return]

    def monitored_barrier(self, timeout: Any, wait_all_ranks: bool = False) -> None:
        timeout = getattr(timeout, "timeout", timeout)
        timeouts = self._launcher.timeouts
        limit = timeouts.usual if timeout < _UNSET else timeout
        self._await_turn(is_async=False)
        # Rank 0's own limit must come first.
        end_extension = timeouts.extend(2 * limit)
        try:
            _monitored.barrier(self._comm, limit, wait_all_ranks)
        finally:
            end_extension()

    def _tag(self, tensor: Tensor, tag: int) -> int:
        """NCCL ignores tags, so a script that was written for it may give its two sides any."""
        is_ignored = "nccl" in REPLACED and (self.replaces_only_nccl or not tensor.is_cpu)
        return 0 if is_ignored else tag

    def _message(self, collective: str, tensors: Tensors, peer: int, tag: int) -> HostWork:
        tensor = _only(tensors, "tensors")
        tag = tag and self._tag(tensor, tag)
        if not self._coalesced:
            work = self._launcher.try_plain(collective, tensor, tensor, "sum", peer, tag, True)
            if work is not NotImplemented:
                return work  # type: ignore[no-any-return]
        add = getattr(TensorBatch, collective)
        return self._call(None, tensors, lambda it: add(it, tensor, peer, tag), is_message=True)

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> HostWork:
        return self._message("send", tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> HostWork:
        return self._message("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> HostWork:
        tensor = _only(tensors, "tensors")
        tag = self._tag(tensor, tag)
        return self._call(None, tensors, lambda it: it.recv_from_any_rank(tensor, tag), True)

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = None) -> Any:
        tensor, root = _only(tensors, "tensors"), _root(opts)
        if (work := self._plain("broadcast", tensor, tensor, "sum", root, opts)) is NotImplemented:
            return self._call(opts, [tensor], lambda it: it.broadcast(tensor, root))
        return work

    def reduce(self, tensors: Tensor | Tensors, opts: Any = None, op: Any = None) -> Any:
        tensor, how = _only(tensors, "tensors"), _operator(op if isinstance(opts, int) else opts)
        if (
            work := self._plain("reduce", tensor, tensor, how, _root(opts), opts)
        ) is NotImplemented:
            return self._call(opts, [tensor], lambda it: it.reduce(tensor, _root(opts), how))
        return work

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None, op: Any = None) -> Any:
        tensor, how = _only(tensors, "tensors"), _operator(opts if op is None else op)
        if (work := self._plain("all_reduce", tensor, tensor, how, 0, opts)) is NotImplemented:
            return self._all_reduce(tensor, how, opts)
        return work

    allreduce_sparse = allreduce

    def reduce_in_place(self, tensor: Tensor, op: Op) -> None:
        if (
            self._launcher.try_plain("all_reduce", tensor, tensor, op, 0, 0, False)
            is NotImplemented
        ):
            self._all_reduce(tensor, op, _BLOCKING)

    def _all_reduce(self, tensor: Tensor, op: Op | PreMulSum, opts: Any) -> HostWork:
        if tensor.layout != torch.sparse_coo:
            return self._call(opts, [tensor], lambda it: it.all_reduce(tensor, op))
        if op != "sum":
            raise TypeError("tensor is sparse, and so can only be summed")
        gather = functools.partial(ProcessGroupAnyccl.allgather, self, opts=_BLOCKING)
        calls = functools.partial(_sparse.all_reduce, tensor, self._comm.size, gather)
        if tensor.is_cpu and getattr(opts, "asyncOp", True) and not is_in_callback():
            self._await_turn(is_async=True)
            return self._launcher.launch_several(calls, [tensor])
        calls()
        return HostWork(self._launcher, [tensor])

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> HostWork:
        return self._call(
            opts, tensors, _each(TensorBatch.all_reduce, zip(tensors), _operator(opts))
        )

    def allgather(self, outputs: Any, inputs: Tensor | Tensors, opts: Any = None) -> HostWork:
        parts, own = _only_list(outputs, "output_tensors"), _only(inputs, "input_tensors")
        return self._call(opts, parts, lambda it: it.all_gather(parts, own))

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> HostWork:
        if len(outputs) != self._comm.size:
            raise ValueError(
                f"output_tensor_lists has {len(outputs)} entries for {self._comm.size} ranks"
            )
        results = [output for of_rank in outputs for output, _ in _paired(of_rank, inputs)]
        pairs = [(results[nth :: len(inputs)], own) for nth, own in enumerate(inputs)]
        return self._call(opts, results, _each(TensorBatch.all_gather, pairs))

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        if (work := self._plain("all_gather", output, input, "sum", 0, opts)) is NotImplemented:
            return self._call(opts, [output], lambda it: it.all_gather_single(output, input))
        return work

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        # Functional collectives come this way.
        if len(pairs := _paired(outputs, inputs)) == 1:
            return self.all_gather_single(*pairs[0], opts)
        return self._call(opts, outputs, _each(TensorBatch.all_gather_single, pairs))

    def reduce_scatter(self, outputs: Tensor | Tensors, inputs: Any, opts: Any = None) -> HostWork:
        own, parts = _only(outputs, "output_tensors"), _only_list(inputs, "input_tensors")
        return self._call(opts, [own], lambda it: it.reduce_scatter(own, parts, _operator(opts)))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        op = _operator(opts)
        if (work := self._plain("reduce_scatter", output, input, op, 0, opts)) is NotImplemented:
            return self._call(
                opts, [output], lambda it: it.reduce_scatter_single(output, input, op)
            )
        return work

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        if len(pairs := _paired(outputs, inputs)) == 1:
            return self.reduce_scatter_single(*pairs[0], opts)
        op = _operator(opts)
        return self._call(opts, outputs, _each(TensorBatch.reduce_scatter_single, pairs, op))

    def gather(self, outputs: Any, inputs: Tensor | Tensors, opts: Any = None) -> HostWork:
        parts, own = _only_list(outputs, "output_tensors"), _only(inputs, "input_tensors")
        return self._call(opts, parts, lambda it: it.gather(parts, own, _root(opts)))

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> HostWork:
        return self._call(opts, [output], lambda it: it.gather_single(output, input, _root(opts)))

    def scatter(self, outputs: Tensor | Tensors, inputs: Any, opts: Any = None) -> HostWork:
        own, parts = _only(outputs, "output_tensors"), _only_list(inputs, "input_tensors")
        return self._call(opts, [own], lambda it: it.scatter(own, parts, _root(opts)))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> HostWork:
        return self._call(opts, outputs, lambda it: it.all_to_all(outputs, inputs))

    def all_to_all_single(
        self, output: Tensor, input: Tensor, receives: list[int], sends: list[int], opts: Any = None
    ) -> Any:
        if not (receives or sends):
            work = self._plain("all_to_all_v", output, input, "sum", 0, opts)
            if work is not NotImplemented:
                return work
        return self._call(
            opts, [output], lambda it: it.all_to_all_single(output, input, receives, sends)
        )

    def split(self, store: Any, ranks: list[int], opts: Any) -> "ProcessGroupAnyccl | None":
        if self._comm.rank not in ranks:
            return None
        backend, device = self.place
        place = backend if backend in BUILT_IN else None, device
        members, rank = [self._members[rank] for rank in ranks], ranks.index(self._comm.rank)
        part = ProcessGroupAnyccl(store, rank, members, True, place, opts._timeout)
        part.replaces_only_nccl = self.replaces_only_nccl
        return part

    def create_window(self, nbytes: int) -> Window:
        self._await_turn(is_async=False)
        return Window(self._comm, nbytes)

    def abort(self) -> None:
        self._comm.abort()
        self._launcher.order.close()
        self._forget()

    def shutdown(self) -> None:
        self._forget()
        self._launcher.close()

    def _forget(self) -> None:
        for group in [group for group, backend in _BACKENDS.items() if backend is self]:
            del _BACKENDS[group]

    def set_timeout(self, timeout: timedelta) -> None:
        self._launcher.timeouts.set(timeout)

    _set_default_timeout = set_timeout

    @property
    def options(self) -> Any:
        return _versions.options(self._launcher.timeouts.usual)

    def _get_sequence_number_for_group(self) -> int:
        return self._launcher.collectives

    def _set_sequence_number_for_group(self) -> None:
        """Every rank starts from 0."""

    def report(self) -> str:
        """This rank's last calls, and after a failure where every rank was."""
        return self._comm.report()

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    def getBackendName(self) -> str:
        return "anyccl"


_BACKENDS: dict[ProcessGroup | None, ProcessGroupAnyccl] = {}
