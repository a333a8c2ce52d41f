"""From a layout to the files that launch it."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module

from planner.plan.layout import Assignment
from planner.targets.launch import nccl_env, scripts
from planner.targets.launch.parts import Beside, Export, Exporter, UserSetting
from planner.targets.target import Case, Target

SETTINGS_FILE, ENVIRONMENT_FILE, LAUNCH_FILE, SLURM_FILE = "settings.sh", "nccl.sh", "launch.sh", "slurm.sh"


@dataclass(frozen=True)
class LaunchFiles:
    files: dict[str, str]  # name → text
    settings: list[UserSetting]
    notes: list[str]


def exporter_of(target: Target) -> Exporter:
    exporter: Exporter = import_module(f"planner.targets.{target.name}.export").export
    return exporter


def launch_files(target: Target, case: Case, assignment: Assignment, *, only_nccl: bool = False) -> LaunchFiles:
    """Everything for a layout that the target has no objection to. `only_nccl` is for the user's own training code."""
    export = exporter_of(target)(case, assignment)
    environment: dict[str, str | Beside | None] = {**nccl_env.environment(case), **export.environment}
    if target.name == "megatron" and not only_nccl and case.layout.in_network != "none":
        del environment["NCCL_COLLNET_ENABLE"]  # Megatron sets it for the one group that is to have it
    communication = {name: value for name, value in environment.items() if name.startswith(("NCCL_", "CUDA_"))}
    if only_nccl:
        export = Export()
    others = {name: value for name, value in export.environment.items() if name not in communication}
    others["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # the plan's headroom allows little fragmentation
    if case.job.precision == "fp32":
        others["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "1"
    title = "your own training code" if only_nccl else f"{target.name} {target.release(case.job).version}"
    files = {
        **export.files,
        **scripts.host_files(case.cluster),
        ENVIRONMENT_FILE: scripts.environment_script(communication),
        SETTINGS_FILE: scripts.settings_script(export),
        LAUNCH_FILE: scripts.launch_script(case, export, title, others),
        SLURM_FILE: scripts.slurm_script(case, export),
    }
    notes = [*export.notes, *nccl_env.notes(case)]
    if case.cluster.groups and "hosts.txt" not in files:
        order = ", then ".join(f"{group.nodes} {group.name or 'nodes'}" for group in case.cluster.groups)
        notes.append(f"Number the nodes in the plan's order: {order}. With --hosts, launch.sh does so itself.")
    return LaunchFiles(files, scripts.settings_of(export), notes)
