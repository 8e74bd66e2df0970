"""An all-reduce that skips `torch.distributed`, for callers that count microseconds."""

import torch
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed import ProcessGroup

from .._elements import Op
from ._group import backend_of

_is_compiling = torch.compiler.is_compiling


def all_reduce(tensor: Tensor, op: Op = "sum", group: ProcessGroup | None = None) -> Tensor:
    """Reduces `tensor` in place, and returns it. On CUDA it goes on the current stream.

    It matches `torch.distributed.all_reduce` on other ranks, and traces under `torch.compile`.
    """
    if _is_compiling():
        torch.ops.anyccl.all_reduce_(tensor, op, "" if group is None else group.group_name)
    else:
        backend_of(group).reduce_in_place(tensor, op)
    return tensor


def _all_reduce_by_name(tensor: Tensor, op: Op, group: str) -> None:
    backend_of(_resolve_process_group(group) if group else None).reduce_in_place(tensor, op)  # type: ignore[arg-type]


_LIBRARY = torch.library.Library("anyccl", "DEF")
_LIBRARY.define("all_reduce_(Tensor(a!) tensor, str op, str group) -> ()")
_LIBRARY.impl("all_reduce_", _all_reduce_by_name, "CompositeExplicitAutograd")
_LIBRARY.impl("all_reduce_", lambda tensor, op, group: None, "Meta")
