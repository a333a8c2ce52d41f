"""What a plan does to one block: split it, recompute it and shard it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from planner.model.graph import Layer
from planner.plan.activations import Recompute
from planner.runtime.apply.find_modules import split_modules
from planner.runtime.trace.tp_regions import local_head_counts

MAX_PADDING = 0.002  # of a weight, before another of its dimensions is sharded at the price of a copy
_KEPT = (
    "mm", "addmm", "convolution", "_grouped_mm", "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
)  # fmt: skip


def split(block: nn.Module, layer: Layer, mesh: DeviceMesh) -> None:
    styles: dict[str, ParallelStyle] = {}
    for name, kind in split_modules(block, layer):
        if kind == "local":  # its weight is whole on every rank, so its gradient is a sum over the ranks' heads
            styles[name] = SequenceParallel(sequence_dim=0, use_local_output=True)
        else:
            styles[name] = ColwiseParallel() if kind == "column" else RowwiseParallel()
    parents = [name.rpartition(".")[0] for name, style in styles.items() if isinstance(style, ColwiseParallel)]
    for parent in {each for each in parents if parents.count(each) >= 3}:  # of queries, keys and values
        attention = block.get_submodule(parent)
        vars(attention).update(local_head_counts(attention, mesh.size()))
    parallelize_module(block, mesh, styles, src_data_rank=None)
    for name in (name for name, style in styles.items() if isinstance(style, ColwiseParallel)):
        block.get_submodule(name).register_forward_pre_hook(_cast_early, prepend=True)


def _cast_early(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Left to autocast, the input's gradient would be summed over the ranks in fp32: twice the bytes."""
    device = args[0].device.type
    return (args[0].to(torch.get_autocast_dtype(device)), *args[1:]) if torch.is_autocast_enabled(device) else args


def recompute(block: nn.Module, kind: Recompute) -> None:
    """Selective recomputation keeps the outputs of matmuls, of attention and of the sums over tensor ranks."""
    if kind == "none":
        return
    options: dict[str, Any] = {}
    if kind == "selective":  # a kept output must not be changed in place, as by ReLU(inplace=True) or experts' biases
        for module in (each for each in block.modules() if vars(each).get("inplace")):
            vars(module)["inplace"] = False
        biased = any(name.endswith("proj_bias") for name, _ in block.named_parameters())
        kept = [getattr(torch.ops.aten, name).default for name in _KEPT if not (biased and name == "_grouped_mm")]
        kept.append(torch.ops._c10d_functional.all_reduce.default)
        options["context_fn"] = partial(create_selective_checkpoint_contexts, kept)
    block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)


def shard(module: nn.Module, mesh: DeviceMesh, dtype: torch.dtype | None, *, reshard: bool, is_root: bool) -> None:
    """fp32 shards, which are gathered and reduced in `dtype`."""
    policy = MixedPrecisionPolicy(param_dtype=dtype, cast_forward_inputs=not is_root)
    placement = partial(_even_shards, mesh.size(-1))
    fully_shard(module, mesh=mesh, reshard_after_forward=reshard, mp_policy=policy, shard_placement_fn=placement)


def _even_shards(ranks: int, parameter: nn.Parameter) -> Shard:
    """FSDP pads the first dimension to a multiple of the ranks: on 64, a stack of 8 experts would grow eightfold."""
    shape = parameter.to_local().shape if isinstance(parameter, DTensor) else parameter.shape
    if -shape[0] % ranks <= MAX_PADDING * shape[0]:
        return Shard(0)
    return Shard(next((dimension for dimension, size in enumerate(shape) if size % ranks == 0), 0))
