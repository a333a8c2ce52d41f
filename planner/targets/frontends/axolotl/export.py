"""A plan as the YAML of `axolotl train`."""

from __future__ import annotations

from typing import Any

from planner.cost.layer.layer_types import layer_types_of
from planner.model.modules import ALL_LINEAR, lies_in, modules_of
from planner.plan.layout import Assignment
from planner.targets.frontends import layer
from planner.targets.huggingface.adapters import target_modules
from planner.targets.launch.parts import Assigned, Beside, Export, UserSetting, hub_id_of
from planner.targets.target import Case

DATASETS = UserSetting(
    "DATASETS", 'Axolotl\'s datasets in JSON, as \'[{"path": "chats.jsonl", "type": "chat_template"}]\''
)
LIGER_PLUGIN = "axolotl.integrations.liger.LigerPlugin"
LIGER_KEYS = {"rms_norm": "liger_rms_norm", "rope": "liger_rope", "glu": "liger_glu_activation"}
LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel")
_AS_TRAINERS = (
    "gradient_accumulation_steps", "gradient_checkpointing", "torch_compile", "optim_args", "accelerator_config",
    "dataloader_drop_last", "ddp_find_unused_parameters", "ddp_bucket_cap_mb", "deepspeed",
)  # fmt: skip


def export(case: Case, assignment: Assignment, trainer: str) -> Export:
    settings = layer.run_settings(case, trainer, "base_model") | {"datasets": DATASETS}
    arguments = [(Assigned(f"--{key}", value),) for key, value in settings.items()]
    program = ("-m", "axolotl.cli.train", Beside(layer.config_file(case.job)))
    return layer.layered(case, assignment, trainer, config_of(case, trainer), program, arguments)


def config_of(case: Case, trainer: str) -> dict[str, Any]:
    layout, job = case.layout, case.job
    arguments = layer.trainer_arguments(case, trainer)
    is_dpo = job.objective.name == "dpo"
    config: dict[str, Any] = {
        "base_model": layer.model_name(case) or layer.UNFILLED,
        "revision_of_model": hub_id_of(case)[1] or None,
        "rl": "dpo" if is_dpo else None,
        "datasets": [{"path": layer.UNFILLED, "type": "chat_template.default" if is_dpo else "chat_template"}],
        "sequence_len": job.seq_len,
        "sample_packing": bool(job.mean_document_len),
        "attn_implementation": layer.attention_implementation(case),
        "learning_rate": layer.learning_rate(job),
        "optimizer": arguments["optim"],
        "bf16": job.precision == "bf16",
        "fp16": job.precision == "fp16",
        **_tuning(case),
        "micro_batch_size": layout.micro_batch,
        **{key: arguments.get(key) for key in _AS_TRAINERS},
    }
    if layout.offload == "checkpoints":
        config |= {"activation_offloading": "hidden_states", "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    if job.liger or layout.loss == "chunked":
        config |= {"plugins": [LIGER_PLUGIN], "liger_fused_linear_cross_entropy": layout.loss == "chunked"}
        config |= {key: kernel in job.liger for kernel, key in LIGER_KEYS.items()}
    if layer.is_under_fsdp(case, trainer):
        sharding = layer.fsdp_config(case)
        config |= {"fsdp_version": sharding.pop("version"), "fsdp_config": sharding}
        if layout.shard_size < layout.replicas:
            config |= {"dp_shard_size": layout.shard_size, "dp_replicate_size": layout.replicas // layout.shard_size}
    return config


def _tuning(case: Case) -> dict[str, Any]:
    job = case.job
    if job.adapter == "none":
        return {"unfrozen_parameters": _trained_modules(case) if job.is_partly_trained or job.frozen_tower else None}
    targets = target_modules(case.model, job)
    config: dict[str, Any] = {
        "adapter": "qlora" if job.has_quantised_base and job.frozen_dtype != "int8" else "lora",
        "lora_r": job.adapter_rank,
        "lora_alpha": 2 * job.adapter_rank,
        "lora_dropout": float(job.adapter_dropout),
        **({"lora_target_linear": True} if targets == ALL_LINEAR else {"lora_target_modules": targets}),
        "lora_modules_to_save": job.trained or None,
        "peft_use_dora": job.dora or None,
        **dict.fromkeys(LORA_KERNELS, False),  # the plan prices PEFT's own code
    }
    if (stored := job.frozen_format) and stored.is_quantised:
        config[f"load_in_{stored.bits}bit"] = True
    if job.frozen_dtype == "nf4-single":
        config["bnb_config_kwargs"] = {"bnb_4bit_use_double_quant": False}
    return config


def _trained_modules(case: Case) -> list[str]:
    """Patterns for the modules that are trained. Axolotl matches a parameter's name from its start, dots as dots."""
    model, job = case.model, case.job
    patterns = []
    for each, layer_type in zip(model.layers, layer_types_of(model, job), strict=True):
        weighted = (op for op in each.body.ops if op.parameters or op.tied_parameters)
        paths = [module.path for op in weighted for module in modules_of(model, each, op)]
        trained = [
            path
            for path in paths
            if layer_type.training != "frozen"
            and not lies_in(path, job.frozen)
            and (not job.trained or lies_in(path, job.trained))
        ]
        patterns += [f"^{path}." for path in ([each.module] if each.module and trained == paths else trained)]
    return patterns
