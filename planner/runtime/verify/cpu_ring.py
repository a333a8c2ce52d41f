"""Ring attention on the CPU, for checking a plan: PyTorch has the ring only for its GPU kernels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

aten = torch.ops.aten


def _forward(
    query: Tensor, key: Tensor, value: Tensor, p: float = 0, causal: bool = False, *_: Any, **scale: Any
) -> Any:
    output, sums = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, p, causal, **scale)
    unused = torch.zeros(()), torch.zeros(()), torch.empty(0)  # the seed and offset of dropout, and a mask
    return output, sums.contiguous(), None, None, query.shape[2], key.shape[2], *unused


def _backward(*args: Any, **scale: Any) -> Any:
    tensors, settings = args[:6], args[10:12]
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, *settings, **scale)


@contextmanager
def cpu_ring_kernel() -> Iterator[None]:
    """The GPU's flash operator gets the CPU's kernel, and attention over a split sequence is sent to it."""
    original = F.scaled_dot_product_attention

    def scaled_dot_product_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(query, DTensor):
            return original(query, key, value, *args, **kwargs)
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, 0.0, kwargs.get("is_causal", False), scale=kwargs.get("scale"))[0]

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch.object(F, "scaled_dot_product_attention", scaled_dot_product_attention),
    ):
        library.impl("_scaled_dot_product_flash_attention", _forward, "CPU")
        library.impl("_scaled_dot_product_flash_attention_backward", _backward, "CPU")
        yield
