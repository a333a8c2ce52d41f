"""A job's adapters, and its lists of trained and frozen modules, applied to a PyTorch module."""

from __future__ import annotations

from importlib import import_module

import torch
from torch import nn

from planner.model.graph import Model
from planner.model.modules import lies_in
from planner.model.record import model_of
from planner.plan.document import Plan
from planner.plan.job import Job
from planner.runtime import require
from planner.targets.huggingface.adapters import lora_config
from planner.targets.shared_rules import is_decoder


def adapt(model: nn.Module, plan: Plan) -> nn.Module:
    """Adds the plan's adapters to `model` and freezes what it leaves untrained, in place. Call it before `parallelize`.

    Returns what has `save_pretrained` for the result: PEFT's wrapper, or else the model itself.
    """
    return tuned(model, model_of(plan.model), plan.job)


def tuned(model: nn.Module, graph: Model, job: Job) -> nn.Module:
    wrapper = _adapted(model, graph, job) if job.adapter != "none" else model
    named = list(model.named_parameters(remove_duplicate=False))
    trained = {id(each) for name, each in named if lies_in(name, job.trained)}
    frozen = {id(each) for name, each in named if lies_in(name, job.frozen)}
    for parameter in model.parameters():
        is_left_out = job.adapter == "none" and job.trained and id(parameter) not in trained
        if is_left_out or id(parameter) in frozen:
            parameter.requires_grad_(False)
    return wrapper


def _adapted(model: nn.Module, graph: Model, job: Job) -> nn.Module:
    """The frozen weights need no fp32 copy, and the trained ones keep theirs."""
    require("A plan with adapters", "peft")
    peft = import_module("peft")

    task = "CAUSAL_LM" if graph.config and is_decoder(graph) and hasattr(model, "generate") else None
    wrapper: nn.Module = peft.get_peft_model(model, peft.LoraConfig(task_type=task, **lora_config(graph, job)))
    narrow = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(job.precision or "", torch.float32)
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.requires_grad:
            parameter.data = parameter.data.to(narrow)
    return wrapper
