"""What the front ends' exports share: the engine's files and settings, under a config of their own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from planner.files import to_json
from planner.plan.job import Job
from planner.plan.layout import Assignment
from planner.targets.accelerate.export import accelerate_config
from planner.targets.deepspeed.export import CONFIG_FILE, PACKAGE, deepspeed_config
from planner.targets.frontends.registry import FRONTENDS
from planner.targets.huggingface import export as huggingface
from planner.targets.launch import parts
from planner.targets.launch.parts import Beside, Export, Requirement, UserSetting, Word
from planner.targets.launch.scripts import MARK
from planner.targets.target import Case
from planner.yaml_text import to_yaml

UNFILLED = "FILL_IN"  # in a config, for what launch.sh takes from settings.sh
MODEL = UserSetting("MODEL", "The model to start from: its folder or Hugging Face id")


def config_file(job: Job) -> str:
    return f"{job.target}.yaml"


def model_name(case: Case) -> str:
    """The hub's id, or the folder of the model's config.json; empty if neither is known."""
    path = Path(case.model.source.path) if case.model.source else Path()
    return parts.hub_id_of(case)[0] or (str(path.absolute().parent) if path.name == "config.json" else "")


def learning_rate(job: Job) -> float:
    """A usual one to start from: adapters take ten times the rate of whole weights, and DPO a far smaller one."""
    whole = 1e-6 if job.objective.name == "dpo" else 2e-5
    return whole if job.adapter == "none" else float(f"{10 * whole:g}")


def run_settings(case: Case, trainer: str, model_key: str) -> dict[str, UserSetting | Beside]:
    """The config's keys that launch.sh sets from settings.sh."""
    return {
        model_key: replace(MODEL, planned=model_name(case)),
        "learning_rate": replace(parts.LEARNING_RATE, planned=f"{learning_rate(case.job):.1e}"),
        "max_steps": parts.TRAIN_STEPS,
        "save_steps": parts.CHECKPOINT_STEPS,
        "output_dir": parts.OUTPUT_DIR,
        **({"deepspeed": Beside(CONFIG_FILE)} if trainer == "deepspeed" else {}),
    }


def is_under_fsdp(case: Case, trainer: str) -> bool:
    return trainer == "accelerate" and case.layout.zero > 0


def fsdp_config(case: Case) -> dict[str, Any]:
    """Accelerate's FSDP2 settings without their prefix. The front end's own switch recomputes the blocks."""
    config = {key.removeprefix("fsdp_"): value for key, value in accelerate_config(case)["fsdp_config"].items()}
    del config["activation_checkpointing"]
    return config


def trainer_arguments(case: Case, trainer: str) -> dict[str, Any]:
    """Hugging Face Trainer's arguments, with the engine's."""
    layout = case.layout
    arguments = huggingface.training_arguments(case, under_fsdp=is_under_fsdp(case, trainer))
    if trainer == "deepspeed":
        return arguments | {"deepspeed": CONFIG_FILE}
    if not layout.zero:
        return arguments | ({"ddp_bucket_cap_mb": max(1, round(layout.bucket_mib))} if layout.bucket_mib else {})
    config = fsdp_config(case)
    strategy = ("full_shard" if layout.zero == 3 else "shard_grad_op") + " offload" * config.pop("offload_params")
    return arguments | {"fsdp": f"{strategy} auto_wrap", "fsdp_config": config}


def attention_implementation(case: Case) -> str | None:
    """Of the fused kernels, only FlashAttention skips the pairs of tokens that lie in different documents."""
    name = huggingface.attention_implementation(case, "accelerate")
    return "flash_attention_2" if name == "sdpa" and case.job.mean_document_len else name


def layered(
    case: Case,
    assignment: Assignment,
    trainer: str,
    config: Mapping[str, Any],
    program: Sequence[Word],
    arguments: Sequence[Sequence[Word]],
) -> Export:
    """The export of a front end with this config and command line."""
    frontend = FRONTENDS[case.job.target]
    header = f"# {MARK}, for {frontend.title} {frontend.release.version}. launch.sh adds the values of settings.sh.\n"
    files = {
        config_file(case.job): header + to_yaml({key: value for key, value in config.items() if value is not None})
    }
    needs = list(huggingface.requirements(case, trainer, config.get("optim") or config.get("optimizer")))
    if attention_implementation(case) == "flash_attention_2":
        needs.append(Requirement("flash-attn", "flash_attn"))
    if trainer == "deepspeed":
        files[CONFIG_FILE] = to_json(deepspeed_config(case, assignment))
        needs.append(PACKAGE)
    return Export(
        files=files,
        program=program,
        arguments=arguments,
        environment={"CUDA_DEVICE_MAX_CONNECTIONS": None},
        trainer=Requirement(frontend.name, frontend.name),
        version=frontend.release.version,
        requirements=[each for each in dict.fromkeys(needs) if each.package != frontend.name],
        differences=list(huggingface.differences(case, trainer)),
        notes=list(_notes(case)),
    )


def _notes(case: Case) -> Iterator[str]:
    yield f"Add other settings to {config_file(case.job)}, or after launch.sh; resume_from_checkpoint resumes a run."
    if case.job.adapter != "none" and case.model.experts:
        yield huggingface.EXPERTS_NOTE
