"""The same batches as PyTorch tensors. Nothing else in the package imports PyTorch."""

from pipeline.base.errors import import_extra

import_extra("torch", "torch", "pipeline.torch")

from pipeline.torch.loader import Loader  # noqa: E402

__all__ = ["Loader"]
