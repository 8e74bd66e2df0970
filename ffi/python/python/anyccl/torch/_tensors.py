"""Finding the memory of tensors."""

import functools

import torch
from torch import Tensor

from .._batch import Access, Batch, Buffer
from .._elements import Element, element
from .._native import Communicator, TensorCalls
from ._devices import backend_for, kind_of
from ._xpu import torch_index

_PLAIN = (Tensor, torch.nn.Parameter)


@functools.cache
def _element(dtype: torch.dtype) -> Element:
    return element(str(dtype).removeprefix("torch."), dtype.itemsize)


def plain_calls(comm: Communicator) -> TensorCalls:
    # The others need their operators or their counts translated.
    dtypes = {it for it in vars(torch).values() if isinstance(it, torch.dtype)} - {torch.bool}
    known = [(it, _element(it)) for it in sorted(dtypes, key=lambda it: not it.is_floating_point)]
    pairs = [(dtype, it.wire) for dtype, it in known if it.operators and it.lanes == 1]
    return TensorCalls(comm, _PLAIN, torch.strided, pairs)


class TensorBatch(Batch[Tensor]):
    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        # The tensors that the calls' future holds.
        self.results: list[Tensor] = []
        # The GPU of any tensor that is on one.
        self.device: torch.device | None = None
        self.has_host_tensors = self.has_meta_tensors = False
        self.copied_to: set[torch.device] = set()
        # Why a coalesced batch is not to be run.
        self.refusal: Exception | None = None

    def buffer(self, array: Tensor, name: str, access: Access) -> Buffer:
        tensor = array if type(array) in _PLAIN else _unwrapped(array, name)
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise TypeError(f"{name} is sparse, nested or quantized; expected a dense tensor")
        kind = _element(tensor.dtype)
        if tensor.is_meta:
            self.has_meta_tensors = True
            return Buffer(name, 0, tensor.numel() * kind.lanes, kind, tensor.shape, "meta")
        # As with Gloo, a CPU rank takes a GPU's tensors through a copy.
        is_out_of_reach = not tensor.is_cpu and self.comm.backend == "host"
        on_device = not (tensor.is_cpu or is_out_of_reach)
        if on_device:
            self.device = self._checked(tensor.device, name)
        else:
            self.has_host_tensors = True
        self.owners.append(tensor)
        if is_out_of_reach or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            tensor = self._staged(tensor, access, tensor.device if on_device else "cpu")
            self.owners.append(tensor)
        address = tensor.data_ptr()
        place = "the device" if on_device else "the host"
        if not on_device and self.comm.backend != "host" and tensor.is_pinned():
            place = "pinned memory"
        return Buffer(name, address, tensor.numel() * kind.lanes, kind, tensor.shape, place)

    def factor(self, value: float, like: Buffer) -> bytes:
        factor = torch.as_tensor(value, dtype=getattr(value, "dtype", torch.float64)).cpu()
        dtype = getattr(torch, like.element.name).to_real()
        if factor.numel() != 1 or not (dtype.is_floating_point or factor == factor.to(dtype)):
            raise TypeError(f"op's factor {value!r} cannot be one {like.element.name}")
        return bytes(factor.detach().to(dtype).reshape(1).view(torch.uint8).tolist())

    def _checked(self, device: torch.device, name: str) -> torch.device:
        backend = self.comm.backend
        if {needed := backend_for(device.type), backend} == {"cuda", "rocm"}:
            raise ValueError(
                f"{name} is on {device}, and this PyTorch drives {needed} GPUs, but this rank has "
                f"joined on {backend}; unset ANYCCL_BACKEND"
            )
        index = torch_index(backend, self.comm.device)
        if (needed, device.index) != (backend, index):
            own = f"{kind_of(backend) or backend}:{index}"
            raise ValueError(
                f"{name} is on {device}, but this rank has joined on {own}; "
                "give init_process_group a device_id"
            )
        return device

    def _staged(self, tensor: Tensor, access: Access, device: torch.device | str) -> Tensor:
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        if access != "write":
            _copy(staged, tensor)
        if access != "read":
            self.copies.append(lambda: _copy(tensor, staged))
            self.copied_to.add(tensor.device)
        return staged


def _unwrapped(tensor: Tensor, name: str) -> Tensor:
    # The result of a functional collective.
    if hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()
    if not isinstance(tensor, Tensor) or hasattr(tensor, "__tensor_flatten__"):
        raise TypeError(f"{name} is a {type(tensor).__name__}, which has no memory of its own")
    return tensor


def _copy(target: Tensor, source: Tensor) -> None:
    # Any thread may do this, whatever mode the tensors were made in.
    with torch.inference_mode():
        target.data.copy_(source)
