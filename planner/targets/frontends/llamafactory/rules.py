"""What LLaMA-Factory's YAML can say."""

from __future__ import annotations

from planner.model.graph import Model
from planner.model.modules import is_pattern
from planner.plan.job import LIGER_KERNELS, Job
from planner.targets.frontends.frontend import Frontend
from planner.targets.target import Release

AFTER_THE_BLOCKS = ["lm_head", "norm"]  # which its `freeze` leaves as they are, with the leading blocks


def _job_objection(model: Model, job: Job, trainer: str) -> str | None:
    is_freeze = job.adapter == "none" and job.frozen_layers and sorted(job.frozen) == AFTER_THE_BLOCKS
    if (job.trained and job.adapter == "none") or ((job.frozen or job.frozen_layers) and not is_freeze):
        return (
            "LLaMA-Factory trains everything, adapters, or the last blocks alone. "
            f"Use job.frozen_layers with job.frozen={','.join(AFTER_THE_BLOCKS)}, or the accelerate target."
        )
    if any(is_pattern(name) for name in (*job.adapter_targets, *job.trained)):
        return "LLaMA-Factory takes modules by name. Write job.adapter_targets and job.trained without a pattern."
    if job.frozen_dtype == "fp32":
        return "LLaMA-Factory loads the model in the job's precision. Leave job.frozen_dtype out."
    if job.liger and set(job.liger) != set(LIGER_KERNELS):
        return "LLaMA-Factory has one switch for all of Liger's kernels. Use job.liger=true or false."
    return None


def _losses(job: Job) -> tuple[str, ...]:
    return ("chunked" if job.liger and job.objective.name == "sft" else "plain",)


LLAMAFACTORY = Frontend(
    "llamafactory",
    "LLaMA-Factory",
    Release("0.9.5"),
    _job_objection,
    _losses,
    shards_over_all=True,
    liger_is_whole=True,
)
