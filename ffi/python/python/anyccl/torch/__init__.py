"""Importing this makes `anyccl` a backend of `torch.distributed`."""

import torch.distributed

# First, since it refuses a PyTorch that the rest could not use.
from . import _versions  # isort: split

from .._windows import Window
from . import _join, _replace
from ._direct import all_reduce
from ._group import ProcessGroupAnyccl, backend_of

__all__ = ["ProcessGroupAnyccl", "all_reduce", "create_window", "register"]


def create_window(nbytes: int, group: torch.distributed.ProcessGroup | None = None) -> Window:
    """Makes a window of `nbytes` zero bytes on each rank's device. The whole group calls it."""
    return backend_of(group).create_window(nbytes)


def register() -> None:
    _versions.register("anyccl", _join.create, _join.Devices())


register()
_versions.extend_pytorch(lambda group: backend_of(group).report())
_replace.install()
