"""What TRL's scripts can be told."""

from __future__ import annotations

from planner.model.graph import Model
from planner.model.modules import is_pattern
from planner.plan.job import Job
from planner.targets.frontends.frontend import Frontend
from planner.targets.target import Release


def _job_objection(model: Model, job: Job, trainer: str) -> str | None:
    if job.frozen_layers or job.frozen or (job.trained and job.adapter == "none"):
        return "TRL's scripts freeze nothing but a base under adapters. Use the accelerate or axolotl target."
    if job.frozen_tower and job.adapter == "none":
        return "TRL's scripts cannot freeze a tower. Use the llamafactory or accelerate target."
    if "lm_head" in job.adapter_targets:
        return "TRL's chunked loss refuses an adapter on lm_head. Move it from job.adapter_targets to job.trained."
    if any(map(is_pattern, job.trained)):
        return "TRL takes the modules that are trained in full by name. Write job.trained without a pattern."
    return None


TRL = Frontend("trl", "TRL", Release("1.20.0"), _job_objection, losses=lambda job: ("chunked",), has_cp=True)
