"""A plan as the YAML of `llamafactory-cli train`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from planner.model.modules import ALL_LINEAR
from planner.plan.layout import Assignment
from planner.targets.accelerate.export import accelerate_config, environment_of
from planner.targets.frontends import layer
from planner.targets.huggingface.adapters import target_modules
from planner.targets.launch.parts import Assigned, Beside, Export, UserSetting, hub_id_of
from planner.targets.target import Case

DATA_SETTINGS = {
    "dataset": UserSetting("DATASET", "Your data, by its names in dataset_info.json"),
    "dataset_dir": UserSetting("DATASET_DIR", "The folder that holds dataset_info.json", "data", required=False),
    "template": UserSetting("TEMPLATE", "LLaMA-Factory's name for the model's chat template, such as qwen3"),
}
ATTENTION = {"sdpa": "sdpa", "eager": "disabled", "flash_attention_2": "fa2", "flash_attention_3": "fa3"}
_IN_ITS_OWN_WORDS = (
    "gradient_checkpointing",
    "gradient_checkpointing_kwargs",
    "use_liger_kernel",
    "liger_kernel_config",
)


def export(case: Case, assignment: Assignment, trainer: str) -> Export:
    settings = layer.run_settings(case, trainer, "model_name_or_path") | DATA_SETTINGS
    arguments = [(Assigned(key, value),) for key, value in settings.items()]
    program = ("-m", "llamafactory.launcher", Beside(layer.config_file(case.job)))
    made = layer.layered(case, assignment, trainer, config_of(case, trainer), program, arguments)
    if not layer.is_under_fsdp(case, trainer):
        return made
    config = accelerate_config(case)  # it learns of FSDP2 only from the environment
    config["fsdp_config"]["fsdp_activation_checkpointing"] = False
    config.pop("parallelism_config", None)
    return replace(made, environment={**made.environment, **environment_of(config)})


def config_of(case: Case, trainer: str) -> dict[str, Any]:
    layout, job = case.layout, case.job
    config: dict[str, Any] = {
        "model_name_or_path": layer.model_name(case) or layer.UNFILLED,
        "model_revision": hub_id_of(case)[1] or None,
        "stage": job.objective.name,
        "do_train": True,
        "dataset": layer.UNFILLED,
        "output_dir": "outputs",
        "cutoff_len": job.seq_len,
        "neat_packing": True if job.mean_document_len else None,
        "flash_attn": ATTENTION.get(layer.attention_implementation(case) or "", "auto"),
        "learning_rate": layer.learning_rate(job),
        **_tuning(case),
        "pure_bf16": job.is_pure_bf16 or None,
        "enable_liger_kernel": bool(job.liger),
        "disable_gradient_checkpointing": layout.recompute == "none",
        "use_unsloth_gc": layout.offload == "checkpoints" or None,
    }
    if case.model.media:
        config |= {"freeze_vision_tower": job.frozen_tower or job.adapter != "none"}
        config |= {"freeze_multi_modal_projector": job.adapter != "none"}
        config |= {"image_max_pixels": job.image_size and job.image_size**2}
    arguments = layer.trainer_arguments(case, trainer)
    return config | {key: value for key, value in arguments.items() if key not in _IN_ITS_OWN_WORDS}


def _tuning(case: Case) -> dict[str, Any]:
    job = case.job
    if job.frozen_layers:
        return {"finetuning_type": "freeze", "freeze_trainable_layers": case.model.blocks - job.frozen_layers}
    if job.adapter == "none":
        return {"finetuning_type": "full"}
    is_all = job.adapter_targets in ([], [ALL_LINEAR])
    targets = target_modules(case.model, job)
    config = {
        "finetuning_type": "lora",
        "lora_rank": job.adapter_rank,
        "lora_dropout": float(job.adapter_dropout),
        "lora_target": "all" if is_all or isinstance(targets, str) else ",".join(targets),
        "additional_target": ",".join(job.trained) or None,
        "use_dora": job.dora or None,
    }
    if (stored := job.frozen_format) and stored.is_quantised:
        config |= {"quantization_bit": stored.bits, "double_quantization": stored.name != "nf4-single"}
    return config
