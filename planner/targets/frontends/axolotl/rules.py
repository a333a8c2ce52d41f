"""What Axolotl's YAML can say."""

from __future__ import annotations

from planner.model.graph import Model
from planner.plan.job import Job
from planner.targets.frontends.frontend import Frontend
from planner.targets.target import Release


def _job_objection(model: Model, job: Job, trainer: str) -> str | None:
    trains_weights = job.adapter == "none" or job.trained
    if trainer == "accelerate" and trains_weights and job.master_weights and job.precision != "fp32":
        return "Without DeepSpeed, Axolotl keeps no fp32 master weights. Use job.master_weights=false."
    if job.adapter != "none" and (job.frozen or job.frozen_layers):
        return "Axolotl is exported with adapters on every block. Use job.adapter_targets, or the accelerate target."
    if job.frozen_dtype == "fp32":
        return "Axolotl loads the model in the job's precision. Leave job.frozen_dtype out."
    return None


def _losses(job: Job) -> tuple[str, ...]:
    return ("plain",) if job.objective.name == "dpo" else ("plain", "chunked")


AXOLOTL = Frontend("axolotl", "Axolotl", Release("0.19.0"), _job_objection, _losses)
