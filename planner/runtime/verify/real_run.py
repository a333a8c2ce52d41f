"""A few steps of a plan on one real rank, beside the same steps in a single process."""

from __future__ import annotations

import logging
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from planner.runtime.apply.find_modules import blocks_of, end_parameters
from planner.runtime.apply.mesh import mesh_of
from planner.runtime.apply.parallel import Parallel, Recipe
from planner.runtime.examples import preload, samples, subject_of
from planner.runtime.user_module import any_loss, call
from planner.runtime.verify.count_collectives import CountingTraffic, Traffic, padding_of
from planner.runtime.verify.cpu_ring import cpu_ring_kernel
from planner.runtime.verify.launch import run_on_ranks

STEPS = 3  # DDP and the pipeline schedules send extra messages while they set up, in the first two
LEARNING_RATE = 0.01
MAX_NORM = 1.0
SMALL_GRADIENT = 1e-3  # of the whole norm: below it, as for a key's bias, a gradient may be all rounding


@dataclass(frozen=True)
class RankOutcome:
    stage: int
    backend: str
    losses: list[float]  # per step; empty before the last stage
    expected_losses: list[float]
    gradient_error: float  # the worst over parameters and steps, relative to the gradient's norm
    worst_parameter: str
    traffic: Traffic  # of the last step
    padding: float


def try_on_ranks(recipe: Recipe, timeout_s: float) -> list[RankOutcome]:
    preload(recipe.graph)
    return run_on_ranks(partial(run_trial, recipe), recipe.assignment.layout.devices, timeout_s)


def run_trial(recipe: Recipe, device: torch.device) -> RankOutcome:
    with cpu_ring_kernel() if recipe.assignment.layout.cp > 1 and device.type == "cpu" else nullcontext():
        return _steps(recipe, device)


def _steps(recipe: Recipe, device: torch.device) -> RankOutcome:
    """In evaluation mode, since dropout and batch statistics differ between any two layouts."""
    layout, batch = recipe.assignment.layout, recipe.job.global_batch or 0
    torch.backends.cudnn.allow_tf32 = False
    logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)  # it finds the comparison's gathers slow
    module, inputs = subject_of(recipe.graph, recipe.job, batch)
    single = deepcopy(module.eval()).to(device)
    _freeze(single, recipe)
    parallel = Parallel(module, recipe, mesh_of(layout, device), any_loss)
    own = samples(inputs, parallel.data_rank * parallel.local_batch, parallel.local_batch, device)
    optimizers = [
        torch.optim.SGD(groups, LEARNING_RATE) for groups in (parallel.parameter_groups(), single.parameters())
    ]
    losses, expected_losses, errors = [], [], [(0.0, "")]
    counter = CountingTraffic()
    for step in range(1, STEPS + 1):
        with counter if step == STEPS else nullcontext():
            loss = parallel.step(own)
        losses += [] if loss is None else [float(loss)]
        expected_losses.append(0.0)
        for start in range(0, batch, layout.micro_batch):
            share = (
                any_loss(call(single, samples(inputs, start, layout.micro_batch, device))) * layout.micro_batch / batch
            )
            share.backward()  # type: ignore[no-untyped-call]
            expected_losses[-1] += float(share.detach())
        norm = float(parallel.clip_gradients(MAX_NORM))
        expected_norm = float(nn.utils.clip_grad_norm_(single.parameters(), MAX_NORM))
        errors.append((abs(norm - expected_norm) / max(expected_norm, 1e-30), "the gradient's norm"))
        floor = SMALL_GRADIENT * min(expected_norm, MAX_NORM)
        errors += [
            (_error(each, single.get_parameter(name), floor), name) for name, each in parallel.named_parameters()
        ]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    worst = max((error if error == error else float("inf"), name) for error, name in errors)
    padding = padding_of(each for _, each in parallel.named_parameters())
    return RankOutcome(
        parallel.mesh.get_local_rank("pp"),
        str(dist.get_backend()),
        losses,
        expected_losses,
        *worst,
        counter.traffic,
        padding,
    )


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
