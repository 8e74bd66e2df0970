"""Frameworks reach Gloo's weights, with only the variable set. `TEST_COMMAND` is `anyccl`."""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import torch

SCRIPT = Path(__file__).with_name("frameworks.py")


class Frameworks(unittest.TestCase):
    def train(self, name, replaced):
        variables = {
            "ANYCCL_TORCH_REPLACE": replaced,
            "HF_HUB_OFFLINE": "1",
            "DS_ACCELERATOR": "cpu",
        }
        # DeepSpeed compiles an extension, with the ninja that is there.
        variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder) / "result"
            ended = subprocess.run(
                [os.environ["TEST_COMMAND"], "run", "-n", "2", SCRIPT, name, result],
                env=os.environ | variables,
                cwd=folder,
                capture_output=True,
                text=True,
                timeout=600,
            )
            self.assertEqual(ended.returncode, 0, ended.stderr)
            return torch.load(result)

    def test_each(self):
        for name in "trainer", "accelerate", "lightning", "zero3", "tensor_parallel":
            with self.subTest(name):
                (theirs, expected), (ours, actual) = (self.train(name, it) for it in ("", "gloo"))
                self.assertIn("gloo", theirs)
                self.assertEqual(ours, "anyccl")
                torch.testing.assert_close(actual, expected, rtol=0, atol=0)
