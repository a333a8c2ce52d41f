"""From a layout to the files that launch it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module

from planner.cost.network.tuner import tuner_rules
from planner.cost.pricing import Pricing
from planner.cost.software import software_named
from planner.cost.step import price
from planner.plan.document import Budget
from planner.plan.job import Job
from planner.plan.layout import TWO_LEVEL, Assignment
from planner.targets.frontends.registry import FRONTENDS
from planner.targets.launch import nccl_env, preflight, scripts
from planner.targets.launch.parts import CHECKPOINT_STEPS, TRAIN_STEPS, Beside, Export, Exporter, UserSetting, render
from planner.targets.network_rules import tuned_calls
from planner.targets.target import Case, Target

SETTINGS_FILE, ENVIRONMENT_FILE, LAUNCH_FILE, SLURM_FILE = "settings.sh", "nccl.sh", "launch.sh", "slurm.sh"
TUNER_FILE = "nccl_tuner.c"


@dataclass(frozen=True)
class LaunchFiles:
    files: dict[str, str]  # name → text
    settings: list[UserSetting]
    requirements: list[str]
    differences: list[str]  # where the model that the trainer builds is not the config's
    notes: list[str]


def exporter_of(target: Target, job: Job) -> Exporter:
    """The trainer's own, or that of the front end that the job names."""
    if job.target in FRONTENDS:
        return partial(import_module(f"planner.targets.frontends.{job.target}.export").export, trainer=target.name)
    exporter: Exporter = import_module(f"planner.targets.{target.name}.export").export
    return exporter


def launch_files(
    target: Target,
    case: Case,
    assignment: Assignment,
    *,
    only_nccl: bool = False,
    budget: Budget | None = None,
    other_releases: Mapping[str, str | None] | None = None,
) -> LaunchFiles:
    """Everything for a layout that the target has no objection to. `only_nccl` is for the user's own training code.

    `other_releases` has, for each version besides the job's, why it cannot run the plan, or None if it can.
    """
    export = _export_of(target, case, assignment)
    environment: dict[str, str | Beside | None] = {**nccl_env.environment(case), **export.environment}
    if target.name == "megatron" and not only_nccl and case.layout.in_network != "none":
        del environment["NCCL_COLLNET_ENABLE"]  # Megatron sets it for the one group that is to have it
    communication = {name: value for name, value in environment.items() if nccl_env.is_for_communication(name)}
    version = export.version or target.release(case.job).version
    title = f"{case.job.target if export.version else target.name} {version}"
    if only_nccl:
        hook = "The plan needs DDP's two-level hook: call register() of planner/runtime/apply/two_level.py."
        export = Export(notes=[hook] if case.layout.all_reduce == TWO_LEVEL else [])
        title = "your own training code"
    settings = _with_budget(scripts.settings_of(export), budget)
    files = {
        **export.files,
        **scripts.host_files(case.cluster),
        ENVIRONMENT_FILE: scripts.environment_script(communication, TUNER_FILE if nccl_env.is_tuned(case) else None),
        SETTINGS_FILE: scripts.settings_script(settings),
        LAUNCH_FILE: scripts.launch_script(case, export, title, checked_version=version if export.trainer else None),
        SLURM_FILE: scripts.slurm_script(case, export),
    }
    if nccl_env.is_tuned(case):
        files[TUNER_FILE] = _tuner_source(target, case, assignment)
    if export.trainer:
        releases: dict[str, Export | str] = {version: export}
        for other, obstacle in (other_releases or {}).items():
            if obstacle:
                releases[other] = obstacle
                continue
            moved = replace(case, job=case.job.model_copy(update={"trainer_version": other}))
            releases[other] = second = _with_own_names(_export_of(target, moved, assignment), other)
            files |= second.files
            files[f"launch-{other}.sh"] = scripts.launch_script(moved, second, f"{target.name} {other}")
        files[preflight.FILE] = preflight.script(export.trainer, releases)
    requirements = [f"{export.trainer.package}=={version}", *map(str, export.requirements)] if export.trainer else []
    notes = [*export.notes, *nccl_env.notes(case), *_host_notes(case, files)]
    return LaunchFiles(files, settings, requirements, list(export.differences), notes)


def _tuner_source(target: Target, case: Case, assignment: Assignment) -> str:
    pricing = Pricing(case.model, case.cluster, case.job, software_named(target.software_for(case.job)))
    rules = tuner_rules(tuned_calls(price(pricing, assignment)))
    assert rules is not None, "network_objections refuses such a layout"
    return render("launch/nccl_tuner.c.j2", mark=scripts.MARK, rules=rules)


def _export_of(target: Target, case: Case, assignment: Assignment) -> Export:
    """The trainer's export, with the differences that hold for every trainer."""
    export = exporter_of(target, case.job)(case, assignment)
    stated = (case.model.config or {}).get("num_nextn_predict_layers")
    if isinstance(stated, int) and stated > case.job.mtp_layers:
        lack = (
            f"It trains {case.job.mtp_layers} of the config's {stated} multi-token prediction layers (job.mtp_layers)."
        )
        return replace(export, differences=[*export.differences, lack])
    return export


def _with_own_names(export: Export, version: str) -> Export:
    """The export with its Python modules renamed, so that they can lie beside those of the plan's own release."""
    suffix = "_" + version.replace(".", "_")
    modules = {name.removesuffix(".py") for name in export.files}
    arguments = [[f"{word}{suffix}" if word in modules else word for word in line] for line in export.arguments]
    files = {name.replace(".py", f"{suffix}.py"): text for name, text in export.files.items()}
    return replace(export, files=files, arguments=arguments)


def _with_budget(settings: list[UserSetting], budget: Budget | None) -> list[UserSetting]:
    planned = {TRAIN_STEPS: str(budget.steps), CHECKPOINT_STEPS: str(budget.checkpoint_steps)} if budget else {}
    return [replace(each, planned=planned.get(each, each.planned)) for each in settings]


def _host_notes(case: Case, files: Mapping[str, str]) -> Iterator[str]:
    if segment := case.layout.segment:
        yield f"Take {segment} hosts of each NVLink domain, and number them together. Slurm does so with --segment."
    if case.cluster.groups and "hosts.txt" not in files:
        order = ", then ".join(f"{group.nodes} {group.name or 'nodes'}" for group in case.cluster.groups)
        yield f"Number the nodes in the plan's order: {order}. With --hosts, launch.sh does so itself."
