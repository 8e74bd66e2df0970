"""Summing sparse tensors, by gathering every rank's entries."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._errors import MismatchError


def all_reduce(
    tensor: Tensor, ranks: int, gather: Callable[[list[Tensor], Tensor], object]
) -> None:
    own = tensor.detach().coalesce()
    indices, values = own.indices().t().contiguous(), own.values()
    # Python's hash of integers is the same in every process.
    form = torch.tensor([len(values), hash((own.sparse_dim(), *own.shape))])
    forms = torch.empty(ranks, 2, dtype=torch.int64)
    gather(list(forms), form)
    counts, shapes = forms.t().tolist()
    if odd := [rank for rank, shape in enumerate(shapes) if shape != shapes[0]]:
        raise MismatchError(f"a sparse tensor has another shape on rank {odd[0]} than on rank 0")
    wholes = [part.new_empty(sum(counts), *part.shape[1:]) for part in (indices, values)]
    for whole, part in zip(wholes, (indices, values), strict=True):
        gather(list(whole.split(counts)), part)
    total = torch.sparse_coo_tensor(wholes[0].t(), wholes[1], own.shape, check_invariants=False)
    with torch.no_grad():
        tensor.copy_(total.coalesce())
