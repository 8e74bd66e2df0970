"""Choosing a rank's device, and joining its group."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch._C._distributed_c10d import Backend

from ._devices import GPUS, backend_for
from ._group import BUILT_IN, ProcessGroupAnyccl, backend_of
from ._replace import Replaced
from ._versions import Setting


class Devices(Sequence[str]):
    """The kinds that this machine has. Looking for them any earlier would spoil a later fork."""

    def _kinds(self) -> list[str]:
        return ["cpu", *(kind for kind in GPUS if getattr(torch, kind).is_available())]

    def __getitem__(self, index: Any) -> Any:
        return self._kinds()[index]

    def __len__(self) -> int:
        return len(self._kinds())


def create(options: Any, pg_options: object, setting: Setting) -> ProcessGroupAnyccl:
    # Those of PyTorch's own backends only tune them.
    if not isinstance(pg_options, Replaced | Backend.Options | None):
        raise TypeError(f"pg_options is {pg_options!r}; expected the options of a backend")
    kinds = {kind for kind, name in setting.backends.items() if name == "anyccl"}
    asked = pg_options.backend if isinstance(pg_options, Replaced) else None
    group = ProcessGroupAnyccl(
        options.store,
        options.group_rank,
        list(options.global_ranks_in_group or range(options.group_size)),
        bool(options.global_ranks_in_group),
        _place(setting.group.bound_device_id, kinds, asked),
        options.timeout,
    )
    group.names = options.group_id, getattr(options, "group_desc", "")
    group.replaces_only_nccl = _is_only_nccl(asked)
    return group


def _is_only_nccl(asked: str | None) -> bool:
    # A later group that names no backend asks for the first one's, which by now is anyccl.
    with contextlib.suppress(ValueError):
        if asked is None:
            return backend_of(None).replaces_only_nccl
    return asked in ("nccl", "cuda:nccl")


def _place(
    bound: torch.device | None, kinds: set[str], asked: str | None
) -> tuple[str | None, int | None]:
    """The backend and the device. `None` leaves either to the environment."""
    if asked == "gloo" or kinds == {"cpu"} and len(Devices()) > 1:
        return "host", None
    if bound:
        return ("host", None) if bound.type == "cpu" else (backend_for(bound.type), bound.index)
    # A later group has the first one's, whatever is current by then.
    with contextlib.suppress(ValueError):
        backend, device = backend_of(None).place
        if backend != "host" or (asked is None and "cpu" in kinds):
            return backend if backend in BUILT_IN else None, device
    if os.environ.get("ANYCCL_BACKEND", "").strip().lower() not in ("", "auto"):
        return None, None
    # A GPU that this build of PyTorch cannot use is of no use to the rank.
    kind = next((kind for kind in Devices()[1:] if kind in kinds), None)
    if kind is None:
        return "host", None
    # Device 0 is also what a script has that is yet to choose.
    module = getattr(torch, kind)
    may_choose = module.is_initialized() and not os.environ.get("ANYCCL_DEVICE")
    return backend_for(kind), module.current_device() or None if may_choose else None
