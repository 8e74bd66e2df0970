"""All that differs between PyTorch's versions. It is found by probing.

Where Python can subclass `Backend`, calls come through PyTorch's dispatcher and its hooks. Before
that only a `ProcessGroup` can be subclassed, which then does a group's own jobs too.
"""

# mypy: disable-error-code="override, attr-defined, no-untyped-def"

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

if torch.__version__ < "2.8" or not dist.is_available():
    raise ImportError(
        "anyccl supports PyTorch 2.8 and later, with torch.distributed; "
        f"this is PyTorch {torch.__version__}"
    )

from torch._C._distributed_c10d import Backend  # noqa: E402
from torch.distributed import ProcessGroup  # noqa: E402
from torch.distributed import distributed_c10d as c10d  # noqa: E402


def _can_subclass_backend() -> bool:
    """Some versions allow it, but hide its works behind ones that never say that they are done."""

    class Done(dist.Work):
        def is_completed(self) -> bool:
            return True

    class Probe(Backend):
        def barrier(self, opts: object) -> Done:
            return Done()

    try:
        probe = Probe(0, 1)
    except TypeError:
        return False
    return bool(Backend.barrier(probe, dist.BarrierOptions()).is_completed())


HAS_PYTHON_BACKENDS = _can_subclass_backend()
# Each method's name here, and those by which a `ProcessGroup` has known it.
_EARLIER_NAMES = {
    "start_coalescing": "_start_coalescing",
    "end_coalescing": "_end_coalescing",
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}
_CALLS = """allgather allgather_coalesced allreduce allreduce_coalesced alltoall barrier broadcast
gather gather_single monitored_barrier recv recv_anysource reduce reduce_scatter scatter send"""


class Setting(NamedTuple):
    """The group that PyTorch is making, before anyccl is in it."""

    group: ProcessGroup
    backends: dict[str, str]


def _setting() -> Setting:
    # No version tells a backend which devices it is for.
    frame = sys._getframe()
    while frame.f_code.co_name != "_new_process_group_helper":
        assert frame.f_back, "only PyTorch makes its groups"
        frame = frame.f_back
    return Setting(frame.f_locals["pg"], frame.f_locals["backend_config"].get_device_backend_map())


class _AsBackend(Backend):
    supports_coalescing = supports_splitting = True

    def __init__(self, store: object, rank: int, size: int) -> None:
        Backend.__init__(self, rank, size)
        self.names = "", ""

    def take_place_in(self, setting: Setting) -> None:
        pass

    def eager_connect_single_device(self, device: object) -> None:
        pass

    perform_nocolor_split = eager_connect_single_device


class _AsGroup(ProcessGroup):
    # PyTorch asks these of a device's backend, which the group is itself.
    supports_coalescing, supports_splitting = True, False

    def __init_subclass__(cls) -> None:
        for name, earlier in _EARLIER_NAMES.items():
            setattr(cls, earlier, getattr(cls, name))

    def __init__(self, store: Any, rank: int, size: int) -> None:
        ProcessGroup.__init__(self, rank, size)
        self.names, self._store = ("", ""), store
        self.splits = 0
        self._kinds: list[str] = []
        # With the backends that the device map gives to other devices.
        self._rest: ProcessGroup | None = None

    def take_place_in(self, setting: Setting) -> None:
        self.bound_device_id = setting.group.bound_device_id
        self._kinds = [kind for kind, name in setting.backends.items() if name == "anyccl"]
        if len(self._kinds) < len(setting.backends):
            self._rest = setting.group
            for name in *_CALLS.split(), *_EARLIER_NAMES, *_EARLIER_NAMES.values():
                setattr(self, name, functools.partial(self._route, name, getattr(self, name)))
            for name in "abort", "shutdown":
                setattr(self, name, functools.partial(self._do_both, name, getattr(self, name)))

    def _do_both(self, name: str, own: Callable[[], object]) -> None:
        own()
        # Only dropping Gloo joins its threads, and one that outlives the interpreter aborts it.
        rest, self._rest = self._rest, None
        if rest:
            getattr(rest, name)()

    def _route(self, name: str, own: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        if not self._rest or _device_in([*args, *kwargs.values()]).type in self._kinds:
            return own(*args, **kwargs)
        return getattr(self._rest, name)(*args, **kwargs)

    @property
    def _device_types(self) -> list[torch.device]:
        # While it sets a group up, PyTorch would look for a C++ backend behind each of them.
        if self not in c10d._world.pg_map:
            return []
        others = self._rest._device_types if self._rest else []
        return [*map(torch.device, self._kinds), *others]

    def _get_backend(self, device: torch.device) -> Any:
        is_own = not self._rest or torch.device(device).type in self._kinds
        return self if is_own else self._rest._get_backend(device)  # type: ignore[union-attr]

    def get_group_store(self) -> Any:
        return self._store

    def getGroupName(self) -> str:
        return self.names[0]

    def setGroupName(self, name: str) -> None:
        self.names = name, self.names[1]

    def getGroupDesc(self) -> str:
        return self.names[1]

    def setGroupDesc(self, description: str) -> None:
        self.names = self.names[0], description


def _device_in(arguments: Sequence[Any]) -> torch.device:
    """That of a call's first tensor, or else of its options."""
    for it in arguments:
        if isinstance(it, list):
            if it:
                return _device_in(it)
        elif device := it if isinstance(it, torch.device) else getattr(it, "device", None):
            return device
    return torch.device("cpu")


if TYPE_CHECKING:
    Base = _AsGroup
else:
    Base = _AsBackend if HAS_PYTHON_BACKENDS else _AsGroup


def options(timeout: timedelta) -> Any:
    """A backend's options, which earlier versions can only make for their own."""
    made = Backend.Options("anyccl") if HAS_PYTHON_BACKENDS else dist.ProcessGroupGloo._Options()
    made._timeout = timeout
    return made


def register(name: str, create: Callable[[Any, Any, Setting], Base], devices: Any) -> None:
    def create_in_setting(options: Any, pg_options: object) -> Base:
        backend = create(options, pg_options, setting := _setting())
        backend.take_place_in(setting)
        return backend

    dist.Backend.register_backend(name, create_in_setting, extended_api=True, devices=["cpu"])
    dist.Backend.backend_capability[name] = devices


def wrap(name: str, wrapper: Callable[[Callable[..., Any], dict[str, Any]], Any]) -> None:
    """Replaces a function of PyTorch's. The wrapper gets it, and the arguments by name."""
    original = getattr(c10d, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapped(*args: object, **kwargs: object) -> object:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return wrapper(original, bound.arguments)

    for module in c10d, dist, dist.device_mesh:
        if getattr(module, name, None) is original:
            setattr(module, name, wrapped)


def extend_pytorch(report: Callable[[ProcessGroup], str]) -> None:
    if HAS_PYTHON_BACKENDS:
        # The groups are PyTorch's own.
        ProcessGroup.report = report
        return
    # These serve only PyTorch's own backends.
    replacements: list[tuple[str, Callable[..., Any]]] = [
        ("monitored_barrier", _monitored_barrier),
        ("_set_pg_timeout", lambda group, timeout: group.set_timeout(timeout)),
        ("split_group", _split_group),
    ]
    for name, own in replacements:
        wrap(name, functools.partial(_if_ours, own))
    wrap("_new_process_group_helper", _with_anyccl_last)


def _if_ours(own: Callable[..., Any], original: Callable[..., Any], named: dict[str, Any]) -> Any:
    key = "parent_pg" if "parent_pg" in named else "group"
    group = named[key] or dist.group.WORLD
    return own(**named | {key: group}) if isinstance(group, _AsGroup) else original(**named)


def _monitored_barrier(group: _AsGroup, timeout: timedelta | float | None, wait_all_ranks: bool):
    timeout = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
    group.monitored_barrier(timeout or c10d.default_pg_timeout, wait_all_ranks)


def _split_group(parent_pg: _AsGroup, split_ranks: list[list[int]] | None, **options: Any) -> Any:
    if not split_ranks or not all(split_ranks):
        raise ValueError(f"split_ranks is {split_ranks}; expected lists of ranks")
    # PyTorch's own names count a rank's groups, in which ranks differ.
    parent_pg.splits += 1
    if not (own := next((sorted(it) for it in split_ranks if parent_pg.rank() in it), None)):
        return None
    members = [dist.get_global_rank(parent_pg, rank) for rank in own]
    group, _ = c10d._new_process_group_helper(
        len(own),
        own.index(parent_pg.rank()),
        members,
        options.get("backend") or dist.get_backend(parent_pg),
        c10d._get_default_store(),
        f"{parent_pg.group_name}:split:{parent_pg.splits}:{own[0]}",  # type: ignore[arg-type]
        timeout=options["timeout"] or c10d.default_pg_timeout,
        device_id=parent_pg.bound_device_id,
        group_desc=options["group_desc"],
    )
    c10d._world.pg_group_ranks[group] = {it: rank for rank, it in enumerate(members)}
    return group


def _with_anyccl_last(original: Callable[..., Any], named: dict[str, Any]) -> Any:
    """PyTorch makes no further backend once it has been given a whole group."""
    entries = sorted(named["backend"].split(","), key=lambda it: it.endswith(":anyccl"))
    return original(**named | {"backend": ",".join(entries)})
