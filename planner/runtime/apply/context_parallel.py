"""Context parallelism for a transformers decoder, by PyTorch's ring attention."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh

from planner.errors import PlannerError

IGNORED = -100  # transformers' label for a position without a loss


@contextmanager
def ring_attention(mesh: DeviceMesh, inputs: Any, micro_batch: int) -> Iterator[dict[str, Any]]:
    """Yields this rank's share of each sequence. Labels are shifted first, as neighbours end up on other ranks."""
    from torch.distributed.tensor.experimental import context_parallel
    from torch.distributed.tensor.experimental._attention import set_rotate_method

    if not isinstance(inputs, Mapping) or set(inputs) != {"input_ids", "labels"}:
        message = "Context parallelism takes a dict of input_ids and labels, and no mask."
        raise PlannerError("bad_inputs", message, "Pack the sequences, or pad them on the right with labels of -100.")
    tokens = inputs["input_ids"].clone()
    labels = F.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORED)
    positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
    counted = (labels != IGNORED).view(len(tokens) // micro_batch, -1).sum(1) / mesh.size()
    set_rotate_method("alltoall")
    buffers = [tokens, labels, positions]
    with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[1, 1, 1], no_restore_buffers=set(buffers)):
        yield {
            "input_ids": tokens,
            "labels": labels,
            "shift_labels": labels,
            "position_ids": positions,
            "attention_mask": torch.ones_like(tokens),  # or the jump in positions would be read as a new document
            "num_items_in_batch": counted.repeat_interleave(micro_batch),
        }
