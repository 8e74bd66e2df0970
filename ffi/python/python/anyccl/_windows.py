"""One-sided windows, as DLPack arrays."""

import operator
from typing import Any

from . import _native
from ._arrays import ArrayBatch
from ._batch import Access
from ._errors import UnsupportedError
from ._native import Memory, Stream

_DLPACK_DEVICES = {"host": 1, "cuda": 2, "rocm": 10, "xpu": 14}


def _natural(number: int, name: str) -> int:
    try:
        number = operator.index(number)
    except TypeError:
        raise TypeError(f"{name} is {number!r}, which is no integer") from None
    if not 0 <= number < 2**64:
        raise ValueError(f"{name} is {number}, which is out of range")
    return number


class WindowView:
    """One rank's memory in a window, as a DLPack array of bytes on this rank's device.

    It stays mapped for as long as this, or any array from it, lives.
    """

    def __init__(self, view: _native.View, comm: _native.Communicator) -> None:
        self._view, self._backend, self._device = view, comm.backend, comm.device

    @property
    def address(self) -> int:
        return self._view.address

    def __dlpack_device__(self) -> tuple[int, int]:
        if self._backend not in _DLPACK_DEVICES:
            raise BufferError(f"DLPack has no kind of device for the backend {self._backend}")
        return _DLPACK_DEVICES[self._backend], 0 if self._backend == "host" else self._device

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """It orders nothing on `stream`, since only signals and barriers say when data is there."""
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError("a window is only viewed where it is; use get for a copy")
        return self._view.capsule(device, max_version is not None and max_version[0] >= 1)


class Window:
    """Memory of one size on every rank of a group, which any of them can read and write.

    As an array it is this rank's memory. Peers are ranks of the group, and offsets are in
    bytes. A call blocks, or with `stream` runs in that stream's order. Only `create_window`
    makes one.
    """

    SLOTS = _native.Window.SLOTS

    def __init__(
        self, comm: _native.Communicator, nbytes: int, memory: Memory | None = None
    ) -> None:
        self._window, self._comm = comm.create_window(_natural(nbytes, "nbytes"), memory), comm
        self.rank, self.ranks, self.nbytes = comm.rank, comm.size, nbytes

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.view(self.rank).__dlpack_device__()

    def __dlpack__(self, **options: Any) -> object:
        return self.view(self.rank).__dlpack__(**options)

    def view(self, peer: int) -> WindowView:
        """Raises `UnsupportedError` if this rank's device cannot address the peer's memory."""
        return WindowView(self._window.view(_natural(peer, "peer")), self._comm)

    def addresses(self) -> list[int]:
        """Where a kernel finds each rank's memory, or 0. They are valid until `close`."""

        def address(peer: int) -> int:
            try:
                return self.view(peer).address
            except UnsupportedError:
                return 0

        return [address(peer) for peer in range(self.ranks)]

    def descriptor(self) -> int:
        """The address to pass to a kernel that includes `anyccl_device.h`."""
        return self._window.descriptor()

    def new_stream(self, handle: int | None = None) -> Stream:
        """Makes a stream on this rank's device, or wraps the vendor's, which must outlive it."""
        return self._comm.stream(handle)

    def put(
        self,
        array: Any,
        peer: int,
        offset: int = 0,
        *,
        signal: int | None = None,
        stream: Stream | None = None,
    ) -> None:
        """Copies into the peer's window, and then adds 1 to its slot `signal`."""
        place = _natural(peer, "peer"), _natural(offset, "offset")
        slot = None if signal is None else _natural(signal, "signal")
        batch, buffer = self._buffer(array, "read", stream)
        self._window.put(buffer, place, slot, stream, (batch.owners, stream))

    def get(self, array: Any, peer: int, offset: int = 0, *, stream: Stream | None = None) -> None:
        """Fills the array from the peer's window."""
        place = _natural(peer, "peer"), _natural(offset, "offset")
        batch, buffer = self._buffer(array, "write", stream)
        self._window.get(buffer, place, stream, (batch.owners, stream))
        for copy in batch.copies:
            copy()

    def signal(self, peer: int, slot: int = 0, *, stream: Stream | None = None) -> None:
        """Adds 1 to the peer's slot. Whoever sees that also sees this rank's earlier writes."""
        self._window.signal(_natural(peer, "peer"), _natural(slot, "slot"), stream)

    def wait(self, slot: int, at_least: int, *, stream: Stream | None = None) -> None:
        """Waits until this rank's slot has had so many signals, in all."""
        self._window.wait(_natural(slot, "slot"), _natural(at_least, "at_least"), stream)

    def signals(self, slot: int) -> int:
        return self._window.signals(_natural(slot, "slot"))

    def barrier(self, *, stream: Stream | None = None) -> None:
        """Waits for every rank, and sees all that they wrote before."""
        self._window.barrier(stream)

    def close(self) -> None:
        """Destroys this rank's share, without waiting for its peers."""
        self._window.close()

    def __enter__(self) -> "Window":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _buffer(
        self, array: Any, access: Access, stream: Stream | None
    ) -> tuple[ArrayBatch, tuple[int, int]]:
        batch = ArrayBatch(self._comm, stream)
        it = batch.buffer(array, "array", access)
        return batch, (it.address, it.length * it.element.width)
