"""PyTorch's name for AMD's GPUs, as one rank under ci/emulate."""

import unittest
from unittest import mock

import torch
import torch.distributed as dist

import anyccl.torch  # noqa: F401
from anyccl.torch import _join
from anyccl.torch._group import ProcessGroupAnyccl
from anyccl.torch._tensors import TensorBatch

SECOND = torch.device("cuda", 1)


def join(place):
    return ProcessGroupAnyccl(dist.HashStore(), 0, [0], False, place, dist.default_pg_timeout)


class Naming(unittest.TestCase):
    def build_for(self, backend):
        # No PyTorch runs on the emulated drivers. This stands for one that has chosen a GPU.
        hip = "7.2" if backend == "rocm" else None
        self.enterContext(mock.patch.object(torch.version, "hip", hip))
        for name, answer in ("is_available", True), ("is_initialized", True), ("current_device", 1):
            self.enterContext(mock.patch.object(torch.cuda, name, return_value=answer))
        return self.enterContext(mock.patch.object(torch.cuda, "current_stream"))

    def test_cuda_means_the_gpus_that_pytorch_was_built_for(self):
        for backend in "rocm", "cuda":
            current_stream = self.build_for(backend)
            for bound in None, SECOND:
                self.assertEqual(_join._place(bound, {"cpu", "cuda"}, None), (backend, 1))
            group = join((backend, 1))
            self.assertEqual((group._comm.backend, group._comm.device), (backend, 1))
            batch = TensorBatch(group._comm)
            self.assertEqual(batch._checked(SECOND, "tensor"), SECOND)
            self.assertTrue(group._launcher._is_on_cuda)
            group.barrier().wait()
            current_stream.assert_called_once_with(1)

    def test_the_other_vendors_tensors_are_refused(self):
        for built_for, backend in ("rocm", "cuda"), ("cuda", "rocm"):
            self.build_for(built_for)
            group = join((backend, 1))
            self.assertFalse(group._launcher._is_on_cuda)
            with self.assertRaisesRegex(ValueError, f"drives {built_for} GPUs.* on {backend}"):
                TensorBatch(group._comm)._checked(SECOND, "tensor")
