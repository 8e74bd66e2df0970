"""PyTorch's Intel GPUs: their context, and their numbers.

It numbers them as SYCL does, which hides some that Level Zero shows.
"""

import functools
import os
import warnings

import torch

from .. import _native
from .._errors import AnycclError


def adopt_context(backend: str | None, index: int | None) -> bool:
    """Has a rank that is about to join work in PyTorch's context, if its device will be Intel's.

    Says whether calls can then go on PyTorch's streams.
    """
    backend = backend or os.environ.get("ANYCCL_BACKEND", "").strip().lower()
    if backend != "xpu" or not torch.xpu.is_available():
        return False
    if index is None:
        # Any device's stream has the context, but asking for one makes queues there.
        local_rank = os.environ.get("LOCAL_RANK", "")
        index = int(local_rank) % torch.xpu.device_count() if local_rank.isdecimal() else 0
    try:
        # Under a watchdog even a call with `async_op` would wait for its peers.
        return not _native.SyclQueue(torch.xpu.current_stream(index).sycl_queue).blocks
    except AnycclError as error:
        warnings.warn(f"anyccl's calls on XPU tensors will block the host: {error}", stacklevel=1)
        return False


@functools.cache
def _uuids_in_torch() -> list[bytes]:
    """Empty if this PyTorch cannot say, and then the two are taken to agree."""
    all_ = [torch.xpu.get_device_properties(it) for it in range(torch.xpu.device_count())]
    return [bytes(it.uuid.bytes) for it in all_ if hasattr(it, "uuid")]


def own_index(backend: str | None, index: int | None) -> int | None:
    """anyccl's index for the device that has this one in PyTorch."""
    if backend != "xpu" or index is None or not (theirs := _uuids_in_torch()):
        return index
    ours = _native.xpu_uuids()
    if index >= len(theirs) or theirs[index] not in ours:
        raise ValueError(f"PyTorch's xpu:{index} is not one of Level Zero's GPUs")
    return ours.index(theirs[index])


@functools.cache
def torch_index(backend: str, index: int) -> int:
    """The inverse of `own_index`."""
    if backend != "xpu" or not (theirs := _uuids_in_torch()):
        return index
    if (uuid := _native.xpu_uuids()[index]) not in theirs:
        raise ValueError(
            f"this rank has joined on anyccl's xpu device {index}, which PyTorch cannot see; "
            "give init_process_group a device_id"
        )
    return theirs.index(uuid)
