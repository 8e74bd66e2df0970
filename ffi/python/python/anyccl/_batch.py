"""Turning calls on any kind of array into the library's, which take addresses."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

from ._elements import OPERATORS, Element, Op, PreMulSum
from ._native import Communicator

Array = TypeVar("Array")
Access = Literal["read", "write", "update"]
Parts = tuple[list[int], list[int]]


class Call(NamedTuple):
    collective: str
    data_type: str
    length: int
    send: int = 0
    recv: int = 0
    # Bytes are the factor of a pre-multiplied sum.
    op: str | bytes = "sum"
    # `None` receives from any rank.
    root: int | None = 0
    send_parts: Parts | None = None
    recv_parts: Parts | None = None
    tag: int = 0


class Buffer(NamedTuple):
    """Contiguous memory, for the argument `name`. Its length counts the element's lanes."""

    name: str
    address: int
    length: int
    element: Element
    shape: Sequence[int]
    # The library takes all of a list to be where its ends are.
    place: str


class Batch(Generic[Array]):
    """Calls that are made together. The names in its errors are `torch.distributed`'s."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.calls: list[Call] = []
        # What must live until the calls have ended.
        self.owners: list[object] = []
        # To run then: each copies a result to an array that is not contiguous.
        self.copies: list[Callable[[], object]] = []

    def buffer(self, array: Array, name: str, access: Access) -> Buffer:
        raise NotImplementedError

    def factor(self, value: float, like: Buffer) -> bytes:
        raise NotImplementedError

    def run(self) -> None:
        self.comm.run(self.calls)
        for copy in self.copies:
            copy()

    def barrier(self) -> None:
        self.calls.append(Call("barrier", "u8", 0))

    def send(self, array: Array, dst: int, tag: int = 0) -> None:
        self._message("send", self._rank(dst, "dst"), self.buffer(array, "tensor", "read"), tag)

    def recv(self, array: Array, src: int, tag: int = 0) -> None:
        self._message("recv", self._rank(src, "src"), self.buffer(array, "tensor", "write"), tag)

    def recv_from_any_rank(self, array: Array, tag: int) -> None:
        self._message("recv", None, self.buffer(array, "tensor", "write"), tag)

    def _message(self, collective: str, peer: int | None, it: Buffer, tag: int) -> None:
        if not 0 <= tag < 2**31:
            raise ValueError(f"tag is {tag}; expected 0 to 2**31 - 1")
        wire, address = it.element.wire, it.address
        self.calls.append(Call(collective, wire, it.length, address, address, root=peer, tag=tag))

    def broadcast(self, array: Array, src: int) -> None:
        src = self._rank(src, "src")
        it = self.buffer(array, "tensor", "read" if src == self.comm.rank else "write")
        self._add("broadcast", it.length, it, it, root=src)

    def all_reduce(self, array: Array, op: Op | PreMulSum, output: Array | None = None) -> None:
        if output is None:
            source = result = self.buffer(array, "tensor", "update")
        else:
            source = self.buffer(array, "tensor", "read")
            result = _like(source, self.buffer(output, "output", "write"), source.length)
        self._add("all_reduce", source.length, source, result, self._operator(op, source))

    def reduce(self, array: Array, dst: int, op: Op | PreMulSum) -> None:
        dst = self._rank(dst, "dst")
        it = self.buffer(array, "tensor", "update" if dst == self.comm.rank else "read")
        self._add("reduce", it.length, it, it, self._operator(op, it), dst)

    def all_gather_single(self, output: Array, array: Array) -> None:
        own = self.buffer(array, "input_tensor", "read")
        whole = self._whole(own, output, "output_tensor", "write")
        self._add("all_gather", own.length, own, whole)

    def gather_single(self, output: Array, array: Array, dst: int) -> None:
        dst, own = self._rank(dst, "dst"), self.buffer(array, "tensor", "read")
        whole = self._whole(own, output, "gather_tensor", "write") if dst == self.comm.rank else own
        self._add("gather", own.length, own, whole, root=dst)

    def reduce_scatter_single(self, output: Array, array: Array, op: Op | PreMulSum) -> None:
        own = self.buffer(output, "output", "write")
        whole = self._whole(own, array, "input", "read")
        self._add("reduce_scatter", own.length, whole, own, self._operator(op, own))

    def all_to_all_single(
        self,
        output: Array,
        array: Array,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
    ) -> None:
        source = self.buffer(array, "input", "read")
        result = _like(source, self.buffer(output, "output", "write"))
        sends = self._rows(source, input_splits, "input_split_sizes")
        receives = self._rows(result, output_splits, "output_split_sizes")
        # Always the uneven form, since a peer may have given splits where this rank has none.
        self._add("all_to_all_v", 0, source, result, send_parts=sends, recv_parts=receives)

    def all_gather(self, outputs: Sequence[Array], array: Array) -> None:
        own = self.buffer(array, "tensor", "read")
        first, parts = self._list(outputs, "tensor_list", "write", own)
        self._add("all_gather_v", own.length, own, first, recv_parts=parts)

    def gather(self, outputs: Sequence[Array], array: Array, dst: int) -> None:
        dst, own = self._rank(dst, "dst"), self.buffer(array, "tensor", "read")
        is_root = dst == self.comm.rank
        first, parts = self._list(outputs, "gather_list", "write", own) if is_root else (own, None)
        self._add("gather_v", own.length, own, first, root=dst, recv_parts=parts)

    def scatter(self, output: Array, arrays: Sequence[Array], src: int) -> None:
        src, own = self._rank(src, "src"), self.buffer(output, "tensor", "write")
        is_root = src == self.comm.rank
        first, parts = self._list(arrays, "scatter_list", "read", own) if is_root else (own, None)
        self._add("scatter_v", own.length, first, own, root=src, send_parts=parts)

    def reduce_scatter(self, output: Array, arrays: Sequence[Array], op: Op | PreMulSum) -> None:
        own = self.buffer(output, "output", "write")
        first, parts = self._list(arrays, "input_list", "read", own)
        code = self._operator(op, own)
        self._add("reduce_scatter_v", own.length, first, own, code, send_parts=parts)

    def all_to_all(self, outputs: Sequence[Array], arrays: Sequence[Array]) -> None:
        source, sends = self._list(arrays, "input_tensor_list", "read", None)
        result, receives = self._list(outputs, "output_tensor_list", "write", None)
        _like(source, result)
        self._add("all_to_all_v", 0, source, result, send_parts=sends, recv_parts=receives)

    def _add(
        self,
        collective: str,
        length: int,
        source: Buffer,
        result: Buffer,
        op: str | bytes = "sum",
        root: int = 0,
        send_parts: Parts | None = None,
        recv_parts: Parts | None = None,
    ) -> None:
        wire, send, recv = source.element.wire, source.address, result.address
        call = Call(collective, wire, length, send, recv, op, root, send_parts, recv_parts)
        self.calls.append(call)

    def _rank(self, rank: int, name: str) -> int:
        if not hasattr(rank, "__index__"):
            raise TypeError(f"{name} is {rank!r}; expected a rank")
        if not 0 <= rank < self.comm.size:
            raise ValueError(f"{name} is {rank}, but the group has {self.comm.size} ranks")
        return operator.index(rank)

    def _operator(self, op: Op | PreMulSum, like: Buffer) -> str | bytes:
        name = "premul_sum" if isinstance(op, PreMulSum) else op
        if name not in like.element.operators:
            if name not in OPERATORS:
                raise ValueError(f"op is {op!r}; expected one of {', '.join(OPERATORS)}")
            raise TypeError(f"op {name} is not defined on {like.element.name}, as {like.name} is")
        if isinstance(op, PreMulSum):
            return self.factor(op.factor, like)
        if name == "premul_sum":
            raise ValueError("op premul_sum needs a factor: pass PreMulSum(factor)")
        return like.element.operators[name]

    def _whole(self, part: Buffer, array: Array, name: str, access: Access) -> Buffer:
        return _like(part, self.buffer(array, name, access), part.length * self.comm.size)

    def _rows(self, buffer: Buffer, splits: Sequence[int], name: str) -> Parts:
        ranks, rows = self.comm.size, buffer.shape[0] if buffer.shape else 1
        if not len(splits):
            if rows % ranks:
                raise ValueError(
                    f"{buffer.name} has {rows} rows, which {ranks} ranks cannot share equally; "
                    f"give {name}"
                )
            splits = [rows // ranks] * ranks
        if len(splits) != ranks:
            raise ValueError(f"{name} has {len(splits)} entries for {ranks} ranks")
        if sum(splits) != rows or min(splits) < 0:
            raise ValueError(f"{name} is {list(splits)}, but {buffer.name} has {rows} rows")
        counts = [split * (buffer.length // max(rows, 1)) for split in splits]
        return counts, [0, *itertools.accumulate(counts[:-1])]

    def _list(
        self, arrays: Sequence[Array], name: str, access: Access, own: Buffer | None
    ) -> tuple[Buffer, Parts]:
        """The arrays as parts of a buffer that starts at the lowest, so that none is copied."""
        if len(arrays) != self.comm.size:
            raise ValueError(f"{name} has {len(arrays)} entries for {self.comm.size} ranks")
        parts = [self.buffer(it, f"{name}[{rank}]", access) for rank, it in enumerate(arrays)]
        if own:
            _like(own, parts[self.comm.rank], own.length)
        first = min(parts, key=lambda part: (part.length == 0, part.address))
        starts = []
        for part in parts:
            _like(first, part)
            start, odd = divmod(part.address - first.address, first.element.width)
            if part.length and part.place != first.place:
                raise ValueError(
                    f"{part.name} is on {part.place}, but {first.name} on {first.place}"
                )
            if part.length and odd:
                raise ValueError(f"{part.name} or {first.name} is not aligned to its elements")
            starts.append(start if part.length else 0)
        return first, ([part.length for part in parts], starts)


def _like(model: Buffer, it: Buffer, length: int | None = None) -> Buffer:
    if it.element.name != model.element.name:
        raise TypeError(f"{it.name} is {it.element.name}, but {model.name} is {model.element.name}")
    if length is not None and it.length != length:
        found, needed = (count // it.element.lanes for count in (it.length, length))
        raise ValueError(f"{it.name} has {found} elements, but needs {needed} for {model.name}")
    return it
