"""Accelerate under Hugging Face Trainer: DDP, FSDP2 and its N-dimensional parallelism."""

from __future__ import annotations

from planner.plan.optimizers import OPTIMIZERS
from planner.targets import lossy_rules, shared_rules
from planner.targets.frontends import registry as frontends
from planner.targets.huggingface import rules as huggingface
from planner.targets.target import Case, Release, Target, reads


@reads("pp")
def _has_no_pipeline(case: Case) -> str | None:
    return "Accelerate trains without a pipeline. Use pp=1." if case.layout.pp > 1 else None


@reads("tp", "cp")
def _cp_goes_through_sdpa(case: Case) -> str | None:
    layout = case.layout
    if layout.cp > 1 and (layout.tp > 1 or not case.model.config or case.job.attention == "flash3"):
        return "Accelerate's context parallelism needs a Hugging Face model on PyTorch's own attention, and tp=1."
    return None


@reads("dp", "cp", "shard_size")
def _cp_excludes_bare_replicas(case: Case) -> str | None:
    layout = case.layout
    if layout.cp > 1 and layout.dp > 1 and layout.shard_size == layout.cp:
        return f"Accelerate refuses cp beside unsharded replicas. Use shard_size={layout.replicas}."
    return None


@reads("dp", "tp", "zero", "shard_size", "offload")
def _tp_is_applied_at_load(case: Case) -> str | None:
    """transformers splits the model as it loads it, and then applies FSDP2 itself, in one way."""
    layout = case.layout
    if layout.tp == 1:
        return None
    if layout.dp > 1 and (layout.zero != 3 or layout.shard_size == 1):
        return "With tp, transformers shards the replicas too, and always frees the gathered weights. Use zero=3."
    if (
        case.job.precision == "fp16"
        or case.job.optimizer != "adamw"
        or (layout.dp == 1 and layout.offload == "parameters")
    ):
        return "With tp, transformers trains with AdamW in bf16 or fp32, and offloads only with dp above 1. Use tp=1."
    return None


@reads("dp", "cp", "zero", "shard_size", "offload")
def _fsdp_has_ranks_to_shard_over(case: Case) -> str | None:
    layout = case.layout
    if layout.zero and layout.shard_size == 1 and layout.replicas > 1:
        return "Accelerate refuses FSDP2 with nothing to shard over. Use zero=0, or a shard_size above 1."
    if layout.offload == "parameters" and not layout.zero:
        return "Accelerate offloads only through FSDP2. Use zero=2 or 3, or offload=none."
    return None


@reads("zero", "offload")
def _sharding_suits_the_optimizer(case: Case) -> str | None:
    layout, job = case.layout, case.job
    if job.optimizer == "adafactor" and layout.zero:
        return "The Adafactor of transformers keeps plain tensors, and cannot update FSDP2's shards. Use zero=0."
    if job.updater.is_paged and layout.zero:
        return "The paged optimizers of bitsandbytes cannot update FSDP2's shards. Use zero=0."
    if job.target == "axolotl" and job.objective.name == "dpo" and job.has_quantised_base and layout.zero:
        return "Axolotl refuses DPO of a quantised base under FSDP2. Use zero=0, or DeepSpeed."
    if job.frozen_dtype == "int8" and layout.zero:
        return "FSDP2 shards only floating types, in which 8-bit weights cannot be stored. Use zero=0."
    if layout.offload == "parameters" and job.updater.package:
        return "Quantised optimizer states are not offloaded. Use offload=none."
    return None


@reads("zero", "recompute")
def _someone_recomputes(case: Case) -> str | None:
    layout = case.layout
    if layout.recompute != "none" and not layout.zero and not huggingface.can_checkpoint_itself(case.model):
        return f"Without FSDP2, recomputation is left to the model, and {case.model.name} has no switch. Use zero=2."
    if layout.recompute == "mixed" and not huggingface.can_checkpoint_itself(case.model):
        return "planned.py finds the blocks to recompute only in a Hugging Face transformer. Use recompute=full."
    return None


ACCELERATE = Target(
    name="accelerate",
    releases=(Release("1.16.0"),),
    software="accelerate",
    needs_code=lambda layout: False,
    offers={
        "zero": (3, 2, 0),
        "recompute": ("none", "full"),
        "offload": ("none", "parameters", "checkpoints"),
        "loss": ("plain", "chunked"),
        "in_network": ("none", "shards", "replicas"),
        "compression": ("none", "bf16", "fp16", "powersgd"),
    },
    per_layer="recompute",
    hooks_ddp=True,
    uneven_stages=False,
    empty_end_stages=lambda layout: False,
    job_rules=(
        shared_rules.job_takes("Hugging Face Trainer", "precision", "bf16", "fp16", "fp32"),
        shared_rules.job_takes("Hugging Face Trainer", "optimizer", *(name for name in OPTIMIZERS if name != "muon")),
        shared_rules.job_takes("Hugging Face Trainer", "mtp_layers", 0),
        huggingface.adapters_suit_the_model,
        huggingface.liger_knows_the_model,
        frontends.can_say_the_job("accelerate"),
    ),
    rules=(
        *frontends.RULES,
        _has_no_pipeline,
        shared_rules.no_expert_parallelism,
        shared_rules.tp_divides_heads,
        shared_rules.tp_divides_kv_heads,
        huggingface.tp_has_a_plan,
        huggingface.adapters_need_whole_matmuls,
        shared_rules.cp_needs_a_decoder,
        shared_rules.cp_needs_attention_alone,
        shared_rules.cp_needs_plain_attention,
        shared_rules.cp_needs_fused_attention,
        shared_rules.cp_divides_the_sequence,
        _cp_goes_through_sdpa,
        lossy_rules.no_listed_buckets,
        shared_rules.fsdp_shards_over_cp,
        _cp_excludes_bare_replicas,
        _tp_is_applied_at_load,
        _fsdp_has_ranks_to_shard_over,
        _sharding_suits_the_optimizer,
        _someone_recomputes,
        huggingface.loss_has_a_kernel,
        huggingface.companion_needs_whole_samples,
        huggingface.checkpoints_belong_to_transformers,
        shared_rules.buckets_belong_to_ddp,
        lossy_rules.hooks_belong_to_ddp,
        lossy_rules.two_levels_are_a_ddp_hook,
        shared_rules.process_wide_in_network,
    ),
)
