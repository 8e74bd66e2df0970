"""Importing this makes `anyccl` a backend of `torch.distributed`."""

import torch.distributed

from .._windows import Window
from ._group import ProcessGroupAnyccl
from ._group import create as _create

__all__ = ["ProcessGroupAnyccl", "create_window", "register"]


def create_window(nbytes: int, group: torch.distributed.ProcessGroup | None = None) -> Window:
    """Makes a window of `nbytes` zero bytes on each rank's device. The whole group calls it."""
    group = torch.distributed.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroupAnyccl):
        raise ValueError(f"group is {group!r}, which is no process group of anyccl's")
    return Window(group._comm, nbytes)


def register() -> None:
    devices = ["cpu", "cuda", "xpu"]
    torch.distributed.Backend.register_backend(
        "anyccl", _create, extended_api=True, devices=devices
    )


register()
