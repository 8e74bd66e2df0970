"""PyTorch's numbers for Intel's GPUs, as one rank under ci/emulate with three devices."""

import unittest
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

import anyccl.torch  # noqa: F401
from anyccl import _native
from anyccl.torch._group import ProcessGroupAnyccl


class Numbering(unittest.TestCase):
    def test_a_group_joins_on_the_device_with_pytorchs_uuid(self):
        # No PyTorch runs on the emulated driver. This stands for one that sees one device.
        last = SimpleNamespace(uuid=SimpleNamespace(bytes=list(_native.xpu_uuids()[2])))
        self.enterContext(mock.patch.object(torch.xpu, "device_count", lambda: 1))
        self.enterContext(mock.patch.object(torch.xpu, "get_device_properties", lambda _: last))
        stream = SimpleNamespace(sycl_queue=0)
        self.enterContext(mock.patch.object(torch.xpu, "current_stream", lambda _: stream))

        def join(index):
            place = "xpu", index
            return ProcessGroupAnyccl(
                dist.HashStore(), 0, [0], False, place, dist.default_pg_timeout
            )

        # The process has no SYCL runtime that anyccl knows.
        with self.assertWarnsRegex(UserWarning, "will block the host: .*libsycl"):
            group = join(0)
        self.assertEqual((group._comm.device, group.place), (2, ("xpu", 0)))
        with self.assertRaisesRegex(ValueError, "xpu:1 is not one of"):
            join(1)
        with self.assertRaisesRegex(ValueError, "which PyTorch cannot see"):
            join(None)
