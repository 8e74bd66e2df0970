"""PyTorch's kinds of GPU, and the backends that drive them."""

import torch

GPUS = "cuda", "xpu"


def backend_for(kind: str) -> str:
    """A build for ROCm calls AMD's GPUs `cuda`, and cannot use NVIDIA's."""
    return "rocm" if kind == "cuda" and torch.version.hip else kind


def kind_of(backend: str) -> str | None:
    """`None` unless this PyTorch has a name for the backend's GPUs."""
    return next((kind for kind in GPUS if backend_for(kind) == backend), None)
