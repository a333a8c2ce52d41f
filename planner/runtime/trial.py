"""A few steps of a plan on one real rank, beside the same steps in a single process."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from planner.model.graph import Model
from planner.runtime import pretrained
from planner.runtime.anatomy import blocks_of, end_parameters
from planner.runtime.parallel import Parallel, Recipe
from planner.runtime.subjects import FactoryFile, Inputs, any_loss, at_length, batch_of, call, seq_len_of
from planner.runtime.traffic import CountingTraffic, Traffic

STEPS = 3  # DDP and the pipeline schedules send extra messages while they set up, in the first two
LEARNING_RATE = 0.01
MAX_NORM = 1.0
SMALL_GRADIENT = 1e-3  # of the whole norm: below it, as for a key's bias, a gradient may be all rounding


@dataclass(frozen=True)
class Outcome:
    stage: int
    losses: list[float]  # per step; empty before the last stage
    expected_losses: list[float]
    gradient_error: float  # the worst over parameters and steps, relative to the gradient's norm
    worst_parameter: str
    traffic: Traffic  # of the last step


def subject_of(graph: Model, seq_len: int | None, batch: int, seed: int = 0) -> tuple[nn.Module, Inputs]:
    """The plan's model in fp32, the same on every rank, with a batch of distinct samples."""
    torch.manual_seed(seed)
    if graph.factory:
        module, inputs = FactoryFile.named(graph.factory).load()()
        inputs = at_length(inputs, seq_len) if seq_len and seq_len != seq_len_of(inputs) else inputs
        return module.float(), _varied(inputs, batch)
    module = pretrained.build(graph.config or {})
    has_images = graph.default_seq_len is None or graph.layers[0].body.ops[0].saved_bytes is not None
    return module, pretrained.example_inputs(module, batch, seq_len, images=has_images)


def _varied(inputs: Inputs, batch: int) -> Inputs:
    picks = torch.arange(batch) % batch_of(inputs)

    def varied(tensor: Tensor) -> Tensor:
        if not tensor.dim():
            return tensor
        if tensor.is_floating_point():
            return tensor[picks].float() + 0.1 * torch.randn(batch, *tensor.shape[1:])
        return torch.stack([row.roll(index, 0) if row.dim() == 1 else row for index, row in enumerate(tensor[picks])])

    result: Inputs = tree_map_only(Tensor, varied, inputs)
    return result


def samples(inputs: Inputs, start: int, count: int, device: torch.device) -> Inputs:
    result: Inputs = tree_map_only(Tensor, lambda x: (x[start : start + count] if x.dim() else x).to(device), inputs)
    return result


def run_trial(recipe: Recipe, device: torch.device) -> Outcome:
    """In evaluation mode, since dropout and batch statistics differ between any two layouts."""
    layout, batch = recipe.assignment.layout, recipe.job.global_batch or 0
    torch.backends.cudnn.allow_tf32 = False
    module, inputs = subject_of(recipe.graph, recipe.job.seq_len, batch)
    single = deepcopy(module.eval()).to(device)
    _freeze(single, recipe)
    parallel = Parallel(module, recipe, device, any_loss)
    own = samples(inputs, parallel.data_rank * parallel.local_batch, parallel.local_batch, device)
    optimizers = [torch.optim.SGD(groups, LEARNING_RATE) for groups in (parallel.parameter_groups(), single.parameters())]  # type: ignore[arg-type]
    losses, expected_losses, errors = [], [], [(0.0, "")]
    for _ in range(STEPS):
        with CountingTraffic() as counter:
            loss = parallel.step(own)
        losses += [] if loss is None else [float(loss)]
        expected_losses.append(0.0)
        for start in range(0, batch, layout.micro_batch):
            share = any_loss(call(single, samples(inputs, start, layout.micro_batch, device))) * layout.micro_batch / batch
            share.backward()  # type: ignore[no-untyped-call]
            expected_losses[-1] += float(share.detach())
        norm = float(parallel.clip_gradients(MAX_NORM))
        expected_norm = float(nn.utils.clip_grad_norm_(single.parameters(), MAX_NORM))
        errors.append((abs(norm - expected_norm) / max(expected_norm, 1e-30), "the gradient's norm"))
        floor = SMALL_GRADIENT * min(expected_norm, MAX_NORM)
        errors += [(_error(each, single.get_parameter(name), floor), name) for name, each in parallel.named_parameters()]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    worst = max((error if error == error else float("inf"), name) for error, name in errors)
    return Outcome(parallel.mesh.get_local_rank("pp"), losses, expected_losses, *worst, counter.traffic)


def _freeze(module: nn.Module, recipe: Recipe) -> None:
    if count := recipe.job.frozen_layers:
        blocks = [block for _, block in blocks_of(module, recipe.graph)]
        first, last = end_parameters(module, recipe.graph, blocks)
        for parameter in (*first, *(each for block in blocks[:count] for each in block.parameters())):
            parameter.requires_grad_(any(parameter is each for each in last))


def _error(parameter: Tensor, expected: Tensor, floor: float) -> float:
    gradient = parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad
    actual, wanted = (torch.zeros_like(expected) if each is None else each for each in (gradient, expected.grad))
    return float((actual - wanted).norm()) / max(float(wanted.norm()), floor, 1e-30)
