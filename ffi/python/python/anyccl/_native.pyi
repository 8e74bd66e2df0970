from collections.abc import Sequence
from typing import Any, TypedDict, final

from ._batch import Call

VERSION: str

@final
class Stream:
    @property
    def handle(self) -> int: ...
    def synchronize(self) -> None: ...
    def _follow(self, other: Stream) -> None: ...

@final
class SyclQueue:
    def __init__(self, address: int) -> None: ...
    @property
    def device(self) -> int: ...
    @property
    def blocks(self) -> bool: ...

@final
class Memory:
    @property
    def address(self) -> int: ...

@final
class Completions:
    def put(self, token: int) -> None: ...
    def get(self) -> int | None: ...

@final
class Work:
    def cancel(self) -> None: ...
    def attend(self) -> None: ...
    def source(self) -> int | None: ...
    def has_timed_out(self) -> bool: ...
    def is_done(self) -> bool: ...
    def has_failed(self) -> bool: ...
    def wait(self, seconds: float | None) -> bool: ...
    def notify(self, queue: Completions, token: int) -> None: ...

@final
class View:
    @property
    def address(self) -> int: ...
    def capsule(self, device: tuple[int, int], is_versioned: bool) -> object: ...

@final
class Window:
    SLOTS: int
    def put(
        self,
        buffer: tuple[int, int],
        place: tuple[int, int],
        signal: int | None,
        stream: Stream | None,
        owners: object,
        /,
    ) -> None: ...
    def get(
        self,
        buffer: tuple[int, int],
        place: tuple[int, int],
        stream: Stream | None,
        owners: object,
        /,
    ) -> None: ...
    def signal(self, peer: int, slot: int, stream: Stream | None) -> None: ...
    def wait(self, slot: int, at_least: int, stream: Stream | None) -> None: ...
    def barrier(self, stream: Stream | None) -> None: ...
    def signals(self, slot: int) -> int: ...
    def view(self, peer: int) -> View: ...
    def descriptor(self) -> int: ...
    def close(self) -> None: ...

@final
class Communicator:
    rank: int
    size: int
    backend: str
    device: int
    def run(self, calls: Sequence[Call]) -> None: ...
    def start(self, calls: Sequence[Call], stream: Stream | None, owners: object) -> Work: ...
    def post(self, calls: Sequence[Call], owners: object, work: Work) -> None: ...
    def is_matching(self, peer: int) -> bool: ...
    def set_timeout(self, seconds: float) -> None: ...
    def held_failure(self) -> str | None: ...
    def drain(self) -> None: ...
    def split(self, color: int | None, key: int) -> Communicator | None: ...
    def stream(self, handle: int | None) -> Stream: ...
    def sycl_stream(self, address: int) -> Stream: ...
    def allocate(self, bytes: int) -> Memory: ...
    def create_window(self, bytes: int, memory: Memory | None) -> Window: ...
    def report(self) -> str: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...

@final
class ArrayCalls:
    def __init__(self, comm: Communicator, data_types: Sequence[tuple[str, str]]) -> None: ...
    def make(
        self,
        collective: str,
        output: object,
        input: object,
        op: object,
        root: int,
        is_async: bool,
        /,
    ) -> Any: ...

@final
class TensorCalls:
    def __init__(
        self,
        comm: Communicator,
        classes: Sequence[type],
        strided: object,
        data_types: Sequence[tuple[object, str]],
    ) -> None: ...
    def make(
        self,
        collective: str,
        output: object,
        input: object,
        op: object,
        root: int,
        tag: int,
        is_async: bool,
        stream: Stream | None,
        /,
    ) -> Any: ...

@final
class Proved:
    name: str
    steps: int
    rounds: int
    ranks_fold_alike: bool
    @staticmethod
    def _draft(
        heading: tuple[str, int, bool, int],
        goal: tuple[object, object, object],
        sizes: tuple[int, int],
        transfers: Sequence[object],
    ) -> Proved: ...
    @staticmethod
    def from_xml(contents: bytes) -> Proved: ...
    def to_xml(self) -> str: ...

class _Description(TypedDict):
    address: int
    code: int
    bits: int
    lanes: int
    shape: list[int]
    strides: list[int] | None
    writable: bool

def address_of(view: memoryview) -> int: ...
def read_dlpack(capsule: object) -> _Description: ...
def xpu_uuids() -> list[bytes]: ...
def connect(
    *,
    place: tuple[int, int] | None = None,
    url: str | None = None,
    store: object = None,
    backend: str | None = None,
    device: int | None = None,
    seconds: float | None = None,
    plans: Sequence[Proved] = (),
    job_rank: int | None = None,
    subgroup: bool = False,
    failure: str | None = None,
    release_on_failure: bool | None = None,
    compress: str | None = None,
    encrypt: str | None = None,
) -> Communicator: ...
