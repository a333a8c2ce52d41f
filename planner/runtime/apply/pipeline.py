"""One chunk of a pipeline, made from a model whose code knows nothing of pipelines.

The model's own `forward` runs on every stage, so that masks and positions are built as usual. Other stages' blocks
are skipped, and their other weights read as zeros that take no memory.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
)

from planner.plan.schedules import ScheduleName


class _Reached(Exception):
    """The forward pass has come to the next stage's first block, with this input."""


class _Skipped(nn.Module):
    def __init__(self, block: nn.Module, stop: bool, first_input: list[Tensor]) -> None:
        super().__init__()
        vars(self).update(_block=block, _stop=stop, _first_input=first_input)

    def __getattr__(self, name: str) -> Any:
        """The caller may read a block's settings, such as its attention's type. The rest are PyTorch's own marks."""
        return super().__getattr__(name) if name.startswith("_") else getattr(vars(self)["_block"], name)

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        if self._stop:
            raise _Reached(hidden)
        # The caller may take item 0 of a block's result, so each skipped block starts again from the first's input.
        first_input: list[Tensor] = vars(self)["_first_input"]
        first_input[:] = first_input or [hidden]
        return first_input[0]


class _AbsentTable(nn.Module):
    """A lookup would make a whole table of the zeros that stand for it."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[0].expand(*ids.shape, -1)


class ChunkModule(nn.Module):
    """`model` is a copy of the model's frame around the chunk's own blocks and weights, under their usual names."""

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        own: range,
        weights: list[nn.Parameter],
        zero: Tensor,
        run: Callable[[nn.Module, dict[str, Any]], Tensor],
    ) -> None:
        super().__init__()
        self._run, self._received, self._first_input = run, list[Tensor](), list[Tensor]()
        kept: dict[int, Any] = {id(each): zero.expand(each.shape) for each in model.parameters()}
        kept |= {id(each): each for each in (*weights, *model.buffers())}
        for each in model.modules():
            is_plain_table = type(each) is nn.Embedding or type(each).__name__.endswith("WordEmbedding")
            if is_plain_table and kept[id(each.weight)] is not each.weight:
                kept[id(each)] = _AbsentTable(kept[id(each.weight)])
        for index, block in enumerate(blocks):
            kept[id(block)] = block if index in own else _Skipped(block, index >= own.stop, self._first_input)
        self.model = deepcopy(model, kept)
        for module in self.model.modules():
            for name, absent in list(module._parameters.items()):
                if absent is not None and not isinstance(absent, nn.Parameter):
                    vars(module)[name] = module._parameters.pop(name)
        blocks[own.start].register_forward_pre_hook(
            lambda _, args: (*self._received, *args[len(self._received) :]), prepend=True
        )

    def forward(self, *received: Tensor, **inputs: Any) -> Tensor:
        """The next stage's input, or on the last stage the loss."""
        self._received[:] = received
        try:
            return self._run(self.model, inputs).reshape(1).clone()  # FSDP warns of a view
        except _Reached as reached:
            hidden: Tensor = reached.args[0].contiguous()
            hidden = hidden.clone() if hidden._is_view() else hidden
            return hidden if hidden.requires_grad else hidden.detach().requires_grad_()  # a frozen stage
        finally:
            self._received.clear()
            self._first_input.clear()


def schedule_of(name: ScheduleName, stages: list[PipelineStage], micro_batches: int) -> Any:
    """It averages the micro-batches' gradients."""

    def loss(output: Tensor, target: Tensor) -> Tensor:
        return torch.sum(output)

    if name == "zero-bubble":
        return ScheduleInterleavedZeroBubble(list(stages), micro_batches, loss)
    if name == "interleaved" or len(stages) > 1:
        return ScheduleInterleaved1F1B(list(stages), micro_batches, loss)
    return (ScheduleGPipe if name == "gpipe" else Schedule1F1B)(stages[0], micro_batches, loss)
