"""The process group: PyTorch's methods, by their present names and their earlier ones."""

# PyTorch's overloads cannot all be one Python signature, and it passes their arguments by position.
# mypy: disable-error-code="override, assignment"

import os
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from .. import _native
from .._elements import Op, PreMulSum
from ._launch import Launcher
from ._observer import Reporter
from ._tensors import TensorBatch
from ._work import HostWork

Tensors = list[Tensor]
Add = Callable[[TensorBatch], None]

_OPERATORS: dict[object, Op] = {
    ReduceOp.SUM: "sum",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MAX: "max",
    ReduceOp.MIN: "min",
    ReduceOp.AVG: "avg",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}


def create(options: Any, pg_options: object) -> "ProcessGroupAnyccl":
    if pg_options is not None:
        raise ValueError(f"pg_options is {pg_options!r}, but the backend anyccl takes none")
    bound = getattr(getattr(options, "process_group", None), "bound_device_id", None)
    backend, device = _place(bound)
    members = list(options.global_ranks_in_group or range(options.group_size))
    comm = _native.connect(
        job_rank=members[options.group_rank],
        subgroup=bool(options.global_ranks_in_group),
        place=(options.group_rank, options.group_size),
        store=options.store,
        backend=backend,
        device=device,
        seconds=options.timeout.total_seconds(),
    )
    group = ProcessGroupAnyccl(comm, options.store, members)
    group.bound_device_id = bound
    return group


def _place(bound: torch.device | None) -> tuple[str | None, int | None]:
    """The backend and device. A later group has the first one's, whatever is current by then."""
    if bound:
        return ("host", None) if bound.type == "cpu" else (bound.type, bound.index)
    if isinstance(world := torch.distributed.group.WORLD, ProcessGroupAnyccl):
        is_built_in = world._comm.backend in ("cuda", "xpu", "host")
        return world._comm.backend if is_built_in else None, world._comm.device
    if os.environ.get("ANYCCL_BACKEND", "").strip().lower() not in ("", "auto"):
        return None, None
    # A GPU that this build of PyTorch cannot use is of no use to the rank.
    kinds = (kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_available())
    return next(kinds, "host"), None


def _operator(options: Any) -> Op | PreMulSum:
    """The methods take their options, or else the operator itself."""
    op: Any = ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)
    kind = getattr(op, "op", op)
    if not isinstance(kind, ReduceOp.RedOpType):
        raise TypeError(f"op is {kind!r}, which is no operator")
    return _OPERATORS.get(kind) or PreMulSum(op.__getstate__()[1])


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
    if isinstance(items, Tensor):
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


class ProcessGroupAnyccl(ProcessGroup):
    """What `init_process_group("anyccl")` and `new_group` make."""

    # PyTorch asks these of a device's backend, which the group is itself.
    supports_coalescing = True
    supports_splitting = False

    def __init__(self, comm: _native.Communicator, store: Any, members: Sequence[int]) -> None:
        super().__init__(store, comm.rank, comm.size)
        self._comm, self._launcher = comm, Launcher(comm)
        self._reporter = Reporter(members, comm.rank)
        self._coalesced: TensorBatch | None = None
        self._name = self._description = ""

    def _call(self, opts: Any, results: Tensors, add: Add) -> HostWork:
        batch = self._coalesced or TensorBatch(self._comm)
        batch.results += results
        if batch is not self._coalesced:
            add(batch)
            return self._launch(batch, getattr(opts, "asyncOp", True))
        try:
            add(batch)
        except (TypeError, ValueError) as error:
            # Raised here, it would leave PyTorch's manager swallowing all later calls.
            batch.refusal = batch.refusal or error
        return HostWork(results)

    def _launch(self, batch: TensorBatch, is_async: bool) -> HostWork:
        work = self._launcher.launch(batch, is_async)
        work.request = self._reporter.report(batch.calls, (self._name, self._description), is_async)
        return work

    def start_coalescing(self, device: torch.device) -> None:
        self._coalesced = TensorBatch(self._comm)

    def end_coalescing(self, device: torch.device) -> HostWork:
        batch, self._coalesced = self._coalesced or TensorBatch(self._comm), None
        if batch.refusal:
            raise batch.refusal
        return self._launch(batch, is_async=True)

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> HostWork:
        # As with NCCL, it comes after the work on the current stream.
        kind = self._comm.backend
        if kind in ("cuda", "xpu") and getattr(torch, kind).is_initialized():
            getattr(torch, kind).current_stream(self._comm.device).synchronize()
        timeout = getattr(opts, "timeout", timeout)
        if timeout is None or timeout <= timedelta(0):
            return self._call(opts, [], TensorBatch.barrier)
        work = self._call(None, [], TensorBatch.barrier)
        work.patience = timeout
        return work

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> HostWork:
        return self._call(None, tensors, lambda it: it.send(_only(tensors, "tensors"), dst))

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> HostWork:
        return self._call(None, tensors, lambda it: it.recv(_only(tensors, "tensors"), src))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> HostWork:
        raise ValueError("src is missing: anyccl cannot receive from any source")

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = None) -> HostWork:
        tensor = _only(tensors, "tensors")
        return self._call(opts, [tensor], lambda it: it.broadcast(tensor, _root(opts)))

    def reduce(self, tensors: Tensor | Tensors, opts: Any = None, op: Any = None) -> HostWork:
        tensor, how = _only(tensors, "tensors"), _operator(op if isinstance(opts, int) else opts)
        return self._call(opts, [tensor], lambda it: it.reduce(tensor, _root(opts), how))

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None, op: Any = None) -> HostWork:
        tensor, how = _only(tensors, "tensors"), _operator(opts if op is None else op)
        return self._call(opts, [tensor], lambda it: it.all_reduce(tensor, how))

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

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> HostWork:
        return self._call(opts, [output], lambda it: it.all_gather_single(output, input))

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> HostWork:
        pairs = _paired(outputs, inputs)
        return self._call(opts, outputs, _each(TensorBatch.all_gather_single, pairs))

    def reduce_scatter(self, outputs: Tensor | Tensors, inputs: Any, opts: Any = None) -> HostWork:
        own, parts = _only(outputs, "output_tensors"), _only_list(inputs, "input_tensors")
        return self._call(opts, [own], lambda it: it.reduce_scatter(own, parts, _operator(opts)))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> HostWork:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> HostWork:
        pairs, op = _paired(outputs, inputs), _operator(opts)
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
    ) -> HostWork:
        return self._call(
            opts, [output], lambda it: it.all_to_all_single(output, input, receives, sends)
        )

    def abort(self) -> None:
        self._comm.abort()

    def shutdown(self) -> None:
        self._launcher.drain()
        self._comm.close()

    def set_timeout(self, timeout: timedelta) -> None:
        raise NotImplementedError("a group's timeout is fixed when it is made")

    def report(self) -> str:
        """This rank's last calls, and after a failure where every rank was."""
        return self._comm.report()

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    @property
    def _device_types(self) -> list[torch.device]:
        # While it sets a group up, PyTorch would look for a C++ backend behind each of them.
        if self not in torch.distributed.distributed_c10d._world.pg_map:
            return []
        kinds = {"cpu", self._comm.backend} & {"cpu", "cuda", "xpu"}
        return [torch.device(kind) for kind in sorted(kinds)]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def getBackendName(self) -> str:
        return "anyccl"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
