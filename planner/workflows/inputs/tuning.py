"""What a fine-tuning job's keys must satisfy, whatever its trainer."""

from __future__ import annotations

from planner.cost.companion import teacher_of
from planner.cost.layer.layer_types import layer_types_of
from planner.cost.layer.tuning import adapted_widths, trained_share
from planner.errors import PlannerError, suggest
from planner.model.graph import Model
from planner.model.modules import (
    is_named_in_full,
    names_experts,
    unknown_names,
    weighted_modules,
)
from planner.plan.job import NAME_LISTS, Job
from planner.targets.shared_rules import is_decoder

_OF_ADAPTERS = ("adapter_targets", "adapter_dropout", "dora", "frozen_dtype")


def check_tuning(model: Model, job: Job) -> None:
    _check_task(model, job)
    if job.adapter == "none" and (key := next((key for key in _OF_ADAPTERS if getattr(job, key)), None)):
        raise _refusal(f"job.{key} is for a job with adapters.", "Add --set job.adapter=lora, or leave it out.")
    if job.adapter == "qlora" and job.frozen_format and job.frozen_format.bits != 4:
        raise _refusal(f"QLoRA's base has four bits, unlike {job.frozen_dtype}.", "Use job.adapter=lora.")
    if not job.master_weights and job.adapter == "none" and job.precision != "bf16":
        raise _refusal(f"job.master_weights=false is pure bf16, and not {job.precision}.", "Use --precision bf16.")
    if (job.mean_seq_len or 0) > (job.seq_len or 0):
        message = f"job.mean_seq_len is {job.mean_seq_len}, more than seq_len, which is the longest."
        raise _refusal(message, "Raise --seq-len, or lower the mean.")
    if any(getattr(job, key) for key in NAME_LISTS):
        _check_names(model, job)


def _refusal(message: str, remedy: str) -> PlannerError:
    return PlannerError("bad_value", message, remedy)


def _check_task(model: Model, job: Job) -> None:
    task = job.objective
    if task.companion == "teacher" and not job.teacher:
        raise _refusal("Distillation needs a teacher.", "Add --set job.teacher=MODEL.")
    if task.companion != "teacher" and job.teacher:
        raise _refusal(f"The {task.name} task has no teacher.", "Use --task distill, or leave job.teacher out.")
    if task.companion and not (is_decoder(model) and model.config):
        raise _refusal(f"{task.name} is planned for Hugging Face decoders, unlike {model.name}.", "Use --task sft.")
    if job.teacher and (theirs := _vocabulary(teacher_of(job))) != (ours := _vocabulary(model)):
        message = (
            f"The teacher has {theirs:,} logits, and {model.name} has {ours:,}: the loss compares them one by one."
        )
        raise _refusal(message, "Name a teacher with the same vocabulary.")


def _vocabulary(model: Model) -> int:
    return max((op.width_out for op in model.layers[-1].body.ops if op.kind == "matmul"), default=0)


def _check_names(model: Model, job: Job) -> None:
    """As in PEFT, a list of targets may hold names of other families, so long as one of them is found."""
    for key in NAME_LISTS:
        absent = unknown_names(model, getattr(job, key))
        if absent and (key != "adapter_targets" or absent == getattr(job, key) or not is_named_in_full(model)):
            known = sorted({path.rpartition(".")[2] for _, path in weighted_modules(model)})
            message = f"job.{key} has '{absent[0]:.80}', and planner knows no such module of {model.name}."
            raise _refusal(message, suggest(absent[0], known, f"It knows {', '.join(known)}."))
    if name := next((name for name in job.adapter_targets if names_experts(model, name)), None):
        message = f"PEFT takes '{name:.80}' to mean the stacked experts too, whose adapters are not priced."
        raise _refusal(message, "Name the attention's modules, and a dense one with its parent: mlp.down_proj.")
    ops = ((op, each.training) for each in set(layer_types_of(model, job)) for op in each.body.ops)
    if not any(adapted_widths(op, training) or (op.parameters and trained_share(op, training)) for op, training in ops):
        raise _refusal("The job trains nothing.", "Change job.frozen, job.trained or job.adapter_targets.")
