"""Checks a saved plan against a trainer once more, and writes the files that launch it."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from planner.errors import PlannerError, suggest
from planner.plan.document import Plan, Prediction
from planner.plan.job import LIGER_KERNELS
from planner.plan.layout import Assignment
from planner.plan.rules import meaning_objections, shape_objections
from planner.plan.split import implied_assignment
from planner.plan.store import assignment_of, load_plan, plan_json, source_files, stage_objections
from planner.targets.frontends.frontend import Frontend
from planner.targets.frontends.registry import FRONTENDS
from planner.targets.huggingface.rules import has_liger_kernels
from planner.targets.launch import nccl_env
from planner.targets.launch.build import SETTINGS_FILE, launch_files
from planner.targets.launch.folder import Written, stale_settings, write_folder
from planner.targets.registry import TARGET_NAMES, TARGETS, assignment_objections, objections, target_named, targets_for
from planner.targets.target import Case, Target
from planner.workflows.inputs.resolve import Inputs, inputs_of, with_settings
from planner.workflows.planning.estimate import priced
from planner.workflows.planning.to_plan import plan_of

NCCL, PLAN_FILE = "nccl", "plan.json"
NOTICEABLE = 0.01  # a change of the predicted step time that is worth a note


@dataclass(frozen=True)
class Exported:
    to: str
    version: str | None
    folder: Path
    nodes: int
    written: Written
    prediction: Prediction  # of what was exported, priced afresh
    requirements: list[str]
    differences: list[str]  # where the trained model is not the config's
    notes: list[str]
    warnings: list[str]


def export_plan(
    path: Path, to: str | None = None, folder: Path | None = None, *, slurm: bool = False, hosts: str | None = None
) -> Exported:
    """Nothing is written unless the trainer can run the whole plan."""
    return exported(load_plan(path), path, to, folder, slurm=slurm, hosts=hosts)


def exported(
    plan: Plan, path: Path, to: str | None, folder: Path | None, *, slurm: bool = False, hosts: str | None = None
) -> Exported:
    """The same for a plan in memory, which messages call `path`."""
    to = (to or (plan.job.target if plan.job.target in FRONTENDS else plan.trainer)).strip().lower()
    if to != NCCL and to not in TARGET_NAMES:
        raise PlannerError("unknown_target", f"There is no target '{to}'.", suggest(to, [*TARGET_NAMES, NCCL]))
    inputs = _on_hosts(inputs_of(plan), hosts, path)
    if to in FRONTENDS:
        inputs = _under_frontend(inputs, plan, FRONTENDS[to])
        target = target_named(plan.trainer) if target_named(plan.trainer) in inputs.targets else inputs.targets[0]
    else:
        target = target_named(plan.trainer if to == NCCL else to)
        if to != NCCL and plan.job.target in FRONTENDS:
            inputs = replace(inputs, job=inputs.job.model_copy(update={"target": to}))
    assignment = _with_own_buckets(target, plan, _with_own_loss(target, inputs, plan))
    if to in FRONTENDS and plan.layout.recompute == "mixed" and not {"recompute", "recompute_layers"} & {*plan.job.fix}:
        assignment = implied_assignment(inputs.model, replace(assignment.layout, recompute="full", recompute_layers=0))
    case = Case(inputs.model, inputs.cluster, inputs.job, assignment.layout)
    if reasons := list(dict.fromkeys(_objections(target, case, assignment, plan))):
        raise _refusal(target, inputs, path, reasons, hosts)
    try:
        fresh = plan_of(inputs, target.name, priced(inputs, target, assignment))
    except PlannerError as error:
        raise _refusal(target, inputs, path, [str(error)], hosts) from None
    prediction = fresh.prediction
    if plan.prediction.fits and not prediction.fits:
        raise _refusal(target, inputs, path, [f"It no longer fits: {_shortfall(prediction)}."], hosts)
    others = _other_releases(target, inputs, assignment, path, hosts, must_fit=bool(prediction.fits))
    launch = launch_files(target, case, assignment, only_nccl=to == NCCL, budget=fresh.budget, other_releases=others)
    folder = folder or Path(f"{path.stem}-{to}")
    if to == "pytorch":  # its training script applies the plan itself
        launch.files[PLAN_FILE] = plan_json(fresh, folder)
    written = write_folder(folder, launch, slurm=slurm, inputs=[path, *source_files(plan)])
    warnings = [] if prediction.fits else [f"The plan is predicted not to fit: {_shortfall(prediction)}."]
    if edited := [name for name in written.kept if name != SETTINGS_FILE and name in launch.files]:
        warnings.append(f"Your edits to {', '.join(edited)} are kept. The prediction does not know of them.")
    return Exported(
        to=to,
        version=None
        if to == NCCL
        else (FRONTENDS[to].release if to in FRONTENDS else target.release(inputs.job)).version,
        folder=folder,
        nodes=inputs.cluster.nodes,
        written=written,
        prediction=prediction,
        requirements=launch.requirements,
        differences=launch.differences,
        notes=[
            *_repricing_notes(plan, target.name if to == NCCL else to, assignment, prediction),
            *launch.notes,
            *stale_settings(folder, launch),
            *_lossy_notes(plan),
        ],
        warnings=warnings,
    )


def _other_releases(
    target: Target, inputs: Inputs, assignment: Assignment, path: Path, hosts: str | None, *, must_fit: bool
) -> dict[str, str | None]:
    """For each other release of the trainer, why it cannot run the plan and how to plan for it; None if it can."""
    found = {}
    for release in target.releases:
        if release == target.release(inputs.job):
            continue
        moved = replace(inputs, job=inputs.job.model_copy(update={"trainer_version": release.version}))
        try:
            fits = priced(moved, target, assignment).fits()
            obstacle = "There it is predicted not to fit." if must_fit and not fits else None
        except PlannerError as error:
            obstacle = error.message
        settings = [f"job.trainer_version={release.version}"]
        if inputs.job.precision in release.precisions_lacked:
            settings.append("job.precision=bf16")
        command = _recommend_command(inputs, path.absolute(), target.name, hosts, settings)
        found[release.version] = obstacle and f"{obstacle}\nPlan for the installed release: {command}"
    return found


def _lossy_notes(plan: Plan) -> list[str]:
    return [f"It switches on {plan.lossy.method}, which is lossy: {plan.lossy.change}."] if plan.lossy else []


def _on_hosts(inputs: Inputs, hosts: str | None, path: Path) -> Inputs:
    moved = with_settings(inputs, {"hosts": hosts})
    if moved.cluster.nodes != inputs.cluster.nodes:
        command = _recommend_command(inputs, path, inputs.job.target, hosts)
        raise PlannerError(
            "bad_hosts",
            f"--hosts names {moved.cluster.nodes} hosts, and {path} is for {inputs.cluster.nodes} nodes.",
            f"Name {inputs.cluster.nodes}, or plan for these hosts: {command}",
        )
    return moved


def _under_frontend(inputs: Inputs, plan: Plan, frontend: Frontend) -> Inputs:
    """A front end fine-tunes. Where one switch has all of Liger's kernels, a chunked loss brings the others along."""
    job = inputs.job
    changes: dict[str, Any] = {
        "target": frontend.name,
        "task": job.task or (None if job.objective.fine_tunes else "sft"),
    }
    is_chunked = plan.layout.loss == "chunked" and job.objective.name != "dpo"
    if frontend.liger_is_whole and is_chunked and has_liger_kernels(inputs.model):
        changes["liger"] = list(LIGER_KERNELS)
    return replace(inputs, job=job.model_copy(update=changes))


def _with_own_loss(target: Target, inputs: Inputs, plan: Plan) -> Assignment:
    """Each trainer has its own loss kernels. Unless the user pinned one, a plan moves to the other's best."""
    assignment, layout = assignment_of(plan), plan.layout
    if (target.name, inputs.job.target) == (plan.trainer, plan.job.target) or "loss" in inputs.job.fix:
        return assignment
    losses: tuple[Any, ...] = (layout.loss, "fused", "chunked", "plain")
    layouts = [replace(layout, loss=loss) for loss in losses if loss in target.values("loss")]
    case = Case(inputs.model, inputs.cluster, inputs.job, layout)
    return replace(
        assignment, layout=min(layouts, key=lambda each: len(objections(target, replace(case, layout=each))))
    )


def _with_own_buckets(target: Target, plan: Plan, assignment: Assignment) -> Assignment:
    """Bucket sizes that the search tuned for one trainer say nothing about another's."""
    if target.name == plan.trainer or {"bucket_mib", "buckets"} & plan.job.fix.keys() or not plan.search:
        return assignment
    return replace(assignment, layout=replace(assignment.layout, bucket_mib=0, buckets=""))


def _objections(target: Target, case: Case, assignment: Assignment, plan: Plan) -> Iterator[str]:
    model, layout = case.model, case.layout
    if shape := list(shape_objections(model, case.cluster.devices, case.job.global_batch or 0, layout)):
        yield from shape  # the other rules take these for granted
        return
    yield from objections(target, case)
    yield from meaning_objections(model, layout)
    yield from nccl_env.objections(case)
    yield from assignment_objections(target, case, assignment)
    yield from stage_objections(plan, model)


def _refusal(target: Target, inputs: Inputs, path: Path, reasons: list[str], hosts: str | None) -> PlannerError:
    """Where no layout can help, as with an architecture that the trainer lacks, the remedy is another trainer."""
    asked = inputs.job.target if inputs.job.target in FRONTENDS else target.name

    def is_able(name: str) -> bool:
        job = inputs.job.model_copy(update={"target": name})
        return any(not any(each.job_objections(inputs.model, inputs.cluster, job)) for each in targets_for(job))

    others = (each.name for each in targets_for(inputs.job.model_copy(update={"target": "any"})))
    name = next(filter(is_able, (asked, *others)), "any")
    listed = f" {reasons[0]}" if len(reasons) == 1 else "".join(f"\n  {reason}" for reason in reasons)
    lead = f"Plan again for {name}" if name == asked else f"No layout of this job suits {asked}. Use {name}"
    remedy = f"{lead}: {_recommend_command(inputs, path, name, hosts)}"
    return PlannerError("not_exportable", f"{path} cannot be exported to {asked}.{listed}", remedy)


def _recommend_command(inputs: Inputs, path: Path, target: str, hosts: str | None, settings: Sequence[str] = ()) -> str:
    """It frees the plan's pinned keys, since one of them may be the obstacle."""
    saved = f"./{path}" if str(path).startswith("-") else str(path)
    words = ["planner", "recommend", saved, "--target", target, *(("--hosts", hosts) if hosts else ())]
    if settings:
        words += ["--set", ",".join(settings)]
    if inputs.job.fix:
        words += ["--fix", ",".join(f"{key}=any" for key in inputs.job.fix)]
    return shlex.join([*words, "-o", f"{saved.removesuffix(path.suffix)}-{target}.json"])


def _shortfall(prediction: Prediction) -> str:
    if prediction.headroom_gib < 0:
        return f"a device needs {prediction.peak_memory_gib:.1f} GiB, {-prediction.headroom_gib:.1f} more than it has"
    return f"each host needs {prediction.host_memory_gib:,.0f} GiB, more than it has"


def _repricing_notes(plan: Plan, name: str, assignment: Assignment, prediction: Prediction) -> Iterator[str]:
    if (loss := assignment.layout.loss) != plan.layout.loss:
        yield f"{name} has no {plan.layout.loss} loss for this job, so its {loss} one is used and priced."
    if assignment.layout.recompute != plan.layout.recompute:
        yield f"{name} recomputes all blocks or none, so all are recomputed."
    saved = plan.prediction
    moves = ((prediction.step_time_s, saved.step_time_s), (prediction.peak_memory_gib, saved.peak_memory_gib))
    if (name in TARGETS and name != plan.trainer) or any(abs(new - old) > NOTICEABLE * old for new, old in moves):
        yield (
            f"As exported, a step takes {prediction.step_time_s:.3g} s and {prediction.peak_memory_gib:.1f} GiB; the "
            f"plan says {saved.step_time_s:.3g} s and {saved.peak_memory_gib:.1f} GiB, with {plan.trainer}."
        )
