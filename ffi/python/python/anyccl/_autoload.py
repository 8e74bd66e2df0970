"""What `import torch` runs, through an entry point."""

import os


def load() -> None:
    if os.environ.get("ANYCCL_TORCH_REPLACE", "").strip():
        from . import torch  # noqa: F401
