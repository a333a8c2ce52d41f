"""A plan as the YAML of `trl sft` or `trl dpo`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from planner.plan.layout import Assignment
from planner.targets.accelerate.export import CONFIG_FILE, accelerate_config, environment_of
from planner.targets.frontends import layer
from planner.targets.huggingface import export as huggingface
from planner.targets.huggingface.adapters import target_modules
from planner.targets.launch.parts import Beside, Export, UserSetting, hub_id_of
from planner.targets.launch.scripts import MARK
from planner.targets.target import Case
from planner.yaml_text import to_yaml

DATASET = UserSetting("DATASET", "Your data: a Hugging Face id, or a folder with a train.jsonl in one of TRL's formats")


def export(case: Case, assignment: Assignment, trainer: str) -> Export:
    layout, job = case.layout, case.job
    settings = layer.run_settings(case, trainer, "model_name_or_path") | {"dataset_name": DATASET}
    arguments = [(f"--{key}", value) for key, value in settings.items()]
    program = ("-m", f"trl.scripts.{job.objective.name}", "--config", Beside(layer.config_file(job)))
    made = layer.layered(case, assignment, trainer, config_of(case, trainer), program, arguments)
    if not layer.is_under_fsdp(case, trainer):
        return made
    # The mesh is Accelerate's to set, and so is the loading of the weights on one rank.
    config = accelerate_config(case)
    config["fsdp_config"]["fsdp_activation_checkpointing"] = False
    files = dict(made.files)
    if layout.cp > 1 or layout.shard_size < layout.replicas:
        files[CONFIG_FILE] = f"# {MARK}, for `trl --accelerate_config`. launch.sh sets the same.\n{to_yaml(config)}"
    else:
        config.pop("parallelism_config", None)
    return replace(made, files=files, environment={**made.environment, **environment_of(config)})


def config_of(case: Case, trainer: str) -> dict[str, Any]:
    job = case.job
    is_cast = trainer == "deepspeed" or (layer.is_under_fsdp(case, trainer) and job.precision == "bf16")
    dtype = huggingface.loaded_dtype(case, is_cast=is_cast)
    config: dict[str, Any] = {
        "model_name_or_path": layer.model_name(case) or layer.UNFILLED,
        "model_revision": hub_id_of(case)[1] or None,
        "dtype": dtype,
        "attn_implementation": layer.attention_implementation(case),
        "max_length": job.seq_len,
        "beta": 0.1 if job.objective.name == "dpo" else None,  # TRL's default, and what tells this from SFT's config
        "packing": True if job.mean_document_len else None,
        "pad_to_multiple_of": 2 * case.layout.cp if case.layout.cp > 1 else None,
        "learning_rate": layer.learning_rate(job),
    }
    if job.adapter != "none":
        config |= {
            "use_peft": True,
            "lora_r": job.adapter_rank,
            "lora_alpha": 2 * job.adapter_rank,
            "lora_dropout": float(job.adapter_dropout),
            "lora_target_modules": target_modules(case.model, job),
            "lora_modules_to_save": job.trained or None,
            "use_dora": job.dora or None,
        }
    if job.frozen_dtype == "int8":
        config["load_in_8bit"] = True
    elif job.has_quantised_base:  # sharding needs one floating type throughout
        is_nested = job.frozen_dtype != "nf4-single"
        config |= {"load_in_4bit": True, "use_bnb_nested_quant": is_nested, "bnb_4bit_quant_storage": dtype}
    return config | layer.trainer_arguments(case, trainer)
