"""The front ends by name, and the rules by which the one in `job.target` narrows the trainers under it."""

from __future__ import annotations

from planner.cluster.spec import Cluster
from planner.model.graph import Model
from planner.plan.job import Job
from planner.plan.layout import TWO_LEVEL
from planner.targets.frontends.axolotl.rules import AXOLOTL
from planner.targets.frontends.llamafactory.rules import LLAMAFACTORY
from planner.targets.frontends.trl.rules import TRL
from planner.targets.shared_rules import either, is_decoder
from planner.targets.target import Case, JobRule, reads

FRONTENDS = {frontend.name: frontend for frontend in (TRL, AXOLOTL, LLAMAFACTORY)}


def can_say_the_job(trainer: str) -> JobRule:
    def rule(model: Model, cluster: Cluster, job: Job) -> str | None:
        if not (frontend := FRONTENDS.get(job.target)):
            return None
        if not (model.config and is_decoder(model)) or model.factory:
            return f"{frontend.title} trains Hugging Face decoders, unlike {model.name}. Use the accelerate target."
        if job.objective.name not in ("sft", "dpo"):
            return f"{frontend.title} is exported for sft and dpo. Use one as --task, or the accelerate target."
        if job.objective.name == "dpo" and job.mean_document_len:
            return f"{frontend.title} does not pack preference pairs. Leave job.mean_document_len out."
        if job.optimizer == "muon":
            return f"{frontend.title} is not exported with Muon. Use job.optimizer=adamw."
        return frontend.job_objection(model, job, trainer)

    return rule


@reads("tp", "pp", "cp", "ep")
def _can_say_the_mesh(case: Case) -> str | None:
    frontend, layout = FRONTENDS.get(case.job.target), case.layout
    if frontend and (layout.tp > 1 or (layout.cp > 1 and not frontend.has_cp) or layout.pp > 1 or layout.ep > 1):
        axes = "tp, pp and ep" if frontend.has_cp else "tp, pp, cp and ep"
        return f"{frontend.title} is exported with {axes} at 1. Use those, or the accelerate or deepspeed target."
    return None


@reads("compression", "all_reduce")
def _has_no_hooks(case: Case) -> str | None:
    layout = case.layout
    if case.job.target in FRONTENDS and (layout.compression != "none" or layout.all_reduce == TWO_LEVEL):
        title = FRONTENDS[case.job.target].title
        return f"{title}'s config gives DDP no hook. Use compression=none, and another all_reduce than {TWO_LEVEL}."
    return None


@reads("recompute")
def _recomputes_all_or_none(case: Case) -> str | None:
    if case.job.target in FRONTENDS and case.layout.recompute == "mixed":
        return f"{FRONTENDS[case.job.target].title} recomputes all blocks or none. Use recompute=full."
    return None


@reads("loss")
def _has_the_loss(case: Case) -> str | None:
    frontend = FRONTENDS.get(case.job.target)
    if frontend and case.layout.loss not in (losses := frontend.losses(case.job)):
        switch = " (job.liger switches it)" * frontend.liger_is_whole
        return f"{frontend.title}'s loss for this job is {either(losses)}{switch}. Use loss={losses[0]}."
    return None


@reads("dp", "cp", "zero", "shard_size")
def _can_say_the_shards(case: Case) -> str | None:
    frontend, layout = FRONTENDS.get(case.job.target), case.layout
    if frontend and frontend.shards_over_all and layout.zero and layout.shard_size != layout.replicas:
        return f"{frontend.title} is exported with shards over all ranks. Use shard_size={layout.replicas}."
    return None


RULES = (_can_say_the_mesh, _has_no_hooks, _recomputes_all_or_none, _has_the_loss, _can_say_the_shards)
