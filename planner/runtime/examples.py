"""A plan's own model as a PyTorch module, with random inputs of the plan's shape."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from planner.errors import PlannerError
from planner.model.graph import Model
from planner.model.load import factory_of
from planner.model.record import model_of
from planner.plan.document import Plan
from planner.plan.job import Job
from planner.runtime import hf_module
from planner.runtime.apply.find_modules import is_traced
from planner.runtime.apply.tuning import tuned
from planner.runtime.user_module import FactoryFile, Inputs, Subject, at_length, batch_of, seq_len_of


def example(plan: Plan) -> Subject:
    """The planned model with random weights, and random inputs for one rank's step.

    A model from a config is on the meta device, so that `parallelize` allocates only this rank's share of it.
    """
    return _built(model_of(plan.model), plan.job, (plan.job.global_batch or 0) // plan.layout.dp, on_meta=True)


def preload(graph: Model) -> None:
    """Import the model's code now: before ranks are forked, or before tensors turn fake."""
    if factory := factory_of(graph):
        FactoryFile.named(factory).load()
    else:
        with torch.device("meta"):
            hf_module.build(_config_of(graph))


def _config_of(graph: Model) -> dict[str, object]:
    if not graph.config:
        message = f"The profile of {graph.name} names no config and no factory, so there is no code to run."
        raise PlannerError("untraceable", message, "Plan from a config or from file.py:factory.")
    return graph.config


def subject_of(graph: Model, job: Job, batch: int) -> Subject:
    """As it was priced: a profile that marks no weight as frozen trains them all."""
    module, inputs = _built(graph, job, batch, on_meta=False)
    is_marked = any(op.is_frozen for body in graph.bodies for op in body.ops)
    for parameter in () if is_marked else module.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    tuned(module, graph, job)
    return module, inputs


def _built(graph: Model, job: Job, batch: int, *, on_meta: bool) -> Subject:
    """The model in fp32, the same on every rank, with a batch of distinct samples."""
    torch.manual_seed(0)
    if factory := factory_of(graph):
        module, inputs = FactoryFile.named(factory).load()()
        if (parameters := sum(each.numel() for each in module.parameters())) != graph.parameters:
            message = f"{factory} now builds {parameters:,} parameters, and the plan is for {graph.parameters:,}."
            raise PlannerError("wrong_model", message, "Plan again.")
        inputs = at_length(inputs, job.seq_len) if job.seq_len and job.seq_len != seq_len_of(inputs) else inputs
        return module.float(), _varied(inputs, batch)
    with torch.device("meta") if on_meta else nullcontext():
        module = hf_module.build(_config_of(graph), eager_attention=job.attention == "unfused")
    has_images = graph.default_seq_len is None or is_traced(graph.layers[0])
    return module, hf_module.example_inputs(module, batch, job.seq_len, images=has_images)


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
