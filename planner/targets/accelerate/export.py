"""A plan as Accelerate's YAML, and as the environment that `accelerate launch` would make of it."""

from __future__ import annotations

from typing import Any

from planner.plan.layout import Assignment
from planner.targets.accelerate.rules import ACCELERATE
from planner.targets.huggingface import export as huggingface
from planner.targets.launch.parts import Export, Requirement
from planner.targets.launch.scripts import MARK
from planner.targets.target import Case
from planner.yaml_text import to_yaml

CONFIG_FILE = "accelerate.yaml"
SIZE_BASED_PARAMETERS = 1_000_000  # the least that FSDP2 wraps in a model whose blocks it does not know


def export(case: Case, assignment: Assignment) -> Export:
    layout, job = case.layout, case.job
    config = accelerate_config(case)
    sharded = "fsdp_config" in config
    arguments = huggingface.training_arguments(case, under_fsdp=sharded)
    if sharded:
        arguments["gradient_checkpointing"] &= not config["fsdp_config"]["fsdp_activation_checkpointing"]
    if layout.bucket_mib:
        arguments["ddp_bucket_cap_mb"] = layout.bucket_mib
    # FSDP2 makes its own fp32 shards of what it trains; DDP and tp train the weights as they were loaded.
    dtype = huggingface.loaded_dtype(case, is_cast=sharded and layout.tp == 1 and job.precision == "bf16")
    engine = "ddp" if not sharded and layout.tp == 1 else "fsdp"
    requirements = list(huggingface.requirements(case, ACCELERATE.software, arguments.get("optim")))
    header = f"# {MARK}, for `accelerate launch --config_file`. launch.sh sets the same without it.\n"
    return Export(
        files={
            CONFIG_FILE: header + to_yaml(config),
            **huggingface.files(case, assignment, ACCELERATE.software, arguments, engine=engine, dtype=dtype),
        },
        settings=huggingface.settings(case),
        environment={"CUDA_DEVICE_MAX_CONNECTIONS": None} | environment_of(config),
        trainer=Requirement("accelerate", "accelerate"),
        requirements=requirements,
        differences=list(huggingface.differences(case, ACCELERATE.software)),
        notes=list(huggingface.notes(case)),
    )


def accelerate_config(case: Case) -> dict[str, Any]:
    layout, cluster, job = case.layout, case.cluster, case.job
    sharded = layout.zero > 0 and (layout.replicas > 1 or layout.tp == 1)
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP" if sharded else "MULTI_GPU" if layout.devices > 1 else "NO",
        "mixed_precision": "no" if job.precision == "fp32" or job.is_pure_bf16 else job.precision,
        "num_machines": cluster.nodes,
        "num_processes": layout.devices,
        "machine_rank": 0,
        "rdzv_backend": "static",
        "same_network": True,
        "use_cpu": False,
    }
    if not sharded:
        return config
    has_blocks = bool(case.model.config and case.model.attentions)
    wraps_all = layout.recompute == "full" and not huggingface.recomputes_in_code(case)
    wraps_all &= layout.offload != "checkpoints"  # only Trainer's own switch offloads
    loads_on_one_rank = not (job.has_quantised_base or job.objective.companion)  # nothing would fill a second model
    config["fsdp_config"] = {
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP" if has_blocks else "SIZE_BASED_WRAP",
        **({} if has_blocks else {"fsdp_min_num_params": SIZE_BASED_PARAMETERS}),
        "fsdp_reshard_after_forward": layout.zero == 3,
        # A model that is split as it loads is not wrapped again, so Trainer's own switch recomputes it.
        "fsdp_activation_checkpointing": wraps_all and layout.tp == 1,
        "fsdp_offload_params": layout.offload == "parameters",
        "fsdp_cpu_ram_efficient_loading": has_blocks and layout.tp == 1 and loads_on_one_rank,
        # Only from whole weights does save_model() make a model that from_pretrained opens.
        "fsdp_state_dict_type": "FULL_STATE_DICT" if job.objective.fine_tunes else "SHARDED_STATE_DICT",
    }
    if layout.devices > 1:
        config["parallelism_config"] = {
            "parallelism_config_dp_replicate_size": layout.replicas // layout.shard_size,
            "parallelism_config_dp_shard_size": layout.shard_size // layout.cp,
            "parallelism_config_tp_size": layout.tp,
            "parallelism_config_cp_size": layout.cp,
        }
    if layout.cp > 1:  # its name for passing keys and values round the ring
        config["parallelism_config"]["parallelism_config_cp_comm_strategy"] = "alltoall"
    return config


def environment_of(config: dict[str, Any]) -> dict[str, str | None]:
    variables = {"accelerate_mixed_precision": config["mixed_precision"]}
    if "fsdp_config" in config:
        variables |= {"accelerate_use_fsdp": True, **config["fsdp_config"]}
    if "parallelism_config" in config:
        variables |= {"accelerate_use_parallelism_config": True, **config["parallelism_config"]}
    return {key.upper(): str(value).lower() if isinstance(value, int) else value for key, value in variables.items()}
