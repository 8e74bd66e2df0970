"""Finding the memory of a NumPy array, or of anything with DLPack or the buffer protocol."""

import functools
import math
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _native
from ._batch import Access, Batch, Buffer
from ._elements import Element, element

_DLPACK_PLACES = {1: "the host", 3: "pinned memory", 11: "pinned memory"}
# The kinds of device whose producers take a stream, with the backend whose streams those are.
_DLPACK_BACKENDS = {2: "cuda", 13: "cuda", 10: "rocm"}
_DLPACK_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_TYPES = {
    6: "bool",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
}
_NULL_STREAM, _LEGACY_STREAM, _PER_THREAD_STREAM = range(3)
_STRUCT_FAMILIES = {"bhilqn": "int", "BHILQN": "uint", "efd": "float"}
_STRUCT_CODES = {"f16": "e", "f32": "f", "f64": "d", "bf16": "f"}


class _Export(NamedTuple):
    owner: object
    address: int
    element: Element
    shape: Sequence[int]
    is_contiguous: bool
    is_writable: bool
    place: str = "the host"


# NumPy takes longer to name a type than the library takes for a small call.
@functools.lru_cache
def _numpy_element(dtype: Any) -> Element:
    if dtype.hasobject:
        raise TypeError("it holds Python objects")
    return element(dtype.name if dtype.isnative and not dtype.names else dtype.str, dtype.itemsize)


def _from_numpy(array: Any) -> _Export:
    kind, flags = _numpy_element(array.dtype), array.flags
    address = array.__array_interface__["data"][0]
    return _Export(array, address, kind, array.shape, flags.c_contiguous, flags.writeable)


def _dlpack_stream(backend: str, handle: int) -> int:
    """Both runtimes have two handles for the default stream, and DLPack allows each only one."""
    if handle in (_NULL_STREAM, _LEGACY_STREAM):
        return _LEGACY_STREAM if backend == "cuda" else _NULL_STREAM
    if handle == _PER_THREAD_STREAM and backend == "rocm":
        raise ValueError("DLPack has no number for HIP's per-thread stream")
    return handle


def _from_dlpack(array: Any, backend: str, stream: _native.Stream | None) -> _Export:
    device, index = array.__dlpack_device__()
    # The producer puts its own work ahead of ours on that stream. Another vendor's would crash it.
    options = {}
    if stream and _DLPACK_BACKENDS.get(device) == backend:
        options["stream"] = _dlpack_stream(backend, stream.handle)
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        capsule = array.__dlpack__(**options)
    it = _native.read_dlpack(capsule)
    code, bits, shape, strides = it["code"], it["bits"], it["shape"], it["strides"]
    name = _DLPACK_TYPES.get(code) or f"{_DLPACK_FAMILIES.get(code, f'type {code} of ')}{bits}"
    # A vector is no number of its whole width.
    if (lanes := it["lanes"]) != 1:
        name, bits = f"{name}x{lanes}", bits * lanes
    if bits % 8:
        raise TypeError(f"its elements have {bits} bits")
    is_contiguous = 0 in shape or all(
        shape[axis] == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, stride in enumerate(strides or [])
    )
    kind, place = element(name, bits // 8), _DLPACK_PLACES.get(device, f"device {index}")
    owner = (array, capsule)
    return _Export(owner, it["address"], kind, shape, is_contiguous, it["writable"], place)


def _from_buffer(array: Any) -> _Export:
    try:
        view = memoryview(array)
    except TypeError:
        raise TypeError(f"a {type(array).__name__} has no DLPack and no buffer") from None
    code = view.format.lstrip("@=<")
    name = "bool" if code == "?" else view.format
    if code == "O":
        raise TypeError("it holds Python objects")
    for codes, family in _STRUCT_FAMILIES.items():
        if len(code) == 1 and code in codes:
            name = f"{family}{8 * view.itemsize}"
    address, kind = _native.address_of(view), element(name, view.itemsize)
    return _Export(view, address, kind, view.shape or (), view.c_contiguous, not view.readonly)


def plain_calls(comm: _native.Communicator) -> _native.ArrayCalls:
    pairs = [
        (code, element(f"{family}{8 * struct.calcsize(code)}", struct.calcsize(code)).wire)
        for codes, family in reversed(_STRUCT_FAMILIES.items())
        for code in codes
    ]
    return _native.ArrayCalls(comm, pairs)


def is_numpy(array: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(array, numpy.ndarray)


class ArrayBatch(Batch[Any]):
    def __init__(self, comm: _native.Communicator, stream: _native.Stream | None = None) -> None:
        super().__init__(comm)
        self.stream = stream

    def buffer(self, array: Any, name: str, access: Access) -> Buffer:
        try:
            if is_numpy(array):
                it = _from_numpy(array)
            elif hasattr(array, "__dlpack__"):
                it = _from_dlpack(array, self.comm.backend, self.stream)
            else:
                it = _from_buffer(array)
        except (TypeError, ValueError, BufferError) as error:
            raise TypeError(f"{name} cannot be used: {error}") from error
        if access != "read" and not it.is_writable:
            raise ValueError(f"{name} is read-only")
        if not it.is_contiguous:
            # A copy made now would miss what the stream has yet to write.
            if self.stream or not is_numpy(array):
                raise ValueError(f"{name} is not contiguous")
            staged = array.copy(order="C")
            if access != "read":
                self.copies.append(lambda: array.__setitem__(..., staged))
            it = _from_numpy(staged)
        self.owners.append(it.owner)
        length = math.prod(it.shape) * it.element.lanes
        return Buffer(name, it.address, length, it.element, it.shape, it.place)

    def factor(self, value: float, like: Buffer) -> bytes:
        wire, width = like.element.wire, like.element.width
        try:
            if wire[0] in "iu" and value == int(value):
                return int(value).to_bytes(width, "little", signed=wire[0] == "i")
            packed = struct.pack("<" + _STRUCT_CODES[wire], value)
        except (KeyError, OverflowError, TypeError, ValueError, struct.error):
            raise TypeError(f"op's factor {value!r} cannot be a {like.element.name}") from None
        if wire != "bf16":
            return packed
        bits = int.from_bytes(packed, "little")
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to_bytes(2, "little")
