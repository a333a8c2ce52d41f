"""Plain PyTorch: what `planner.runtime.parallelize` can apply to the user's own model, and nothing more."""

from __future__ import annotations

from functools import lru_cache
from math import gcd

from planner.model.architecture import architecture_of
from planner.model.graph import Model
from planner.plan.layout import DEFAULT_RANK_ORDER
from planner.targets import lossy_rules, shared_rules
from planner.targets.target import Case, Release, Target, reads


@lru_cache(maxsize=16)
def _split_widths(model: Model) -> list[int]:
    bodies = {id(layer.body): layer.body for layer in model.layers if layer.role == "block"}.values()
    return sorted({op.width_in for body in bodies for op in body.ops if op.split == "row" and op.kind == "matmul"})


@reads("tp")
def _tp_has_matmuls_to_split(case: Case) -> str | None:
    model, tp = case.model, case.layout.tp
    if tp == 1:
        return None
    if not (widths := _split_widths(model)):
        return f"{model.name} has no pair of matmuls that tensor parallelism can split. Use tp=1."
    if model.attentions and (reason := shared_rules.tp_divides_heads(case) or shared_rules.tp_divides_kv_heads(case)):
        return reason
    if odd := [width for width in widths if width % tp]:
        return f"tp={tp} does not divide the {odd[0]} features of a split matmul. Use tp={gcd(tp, *widths)}."
    return None


@reads("tp")
def _tp_suits_the_code(case: Case) -> str | None:
    """A trace has run each region that it marks as split. For a config, this is what transformers' code allows."""
    if case.layout.tp == 1:
        return None
    shape = None if case.model.traced else architecture_of(case.model)
    obstacles = {
        "stacked experts": case.model.experts,
        "recurrent layers": case.model.scans,
        "towers": case.model.media,
        "fused projections": shape and (shape.fused_gate_up or (shape.fused_qkv and shape.family != "gpt_neox")),
        "norm over all heads": shape and shape.qk_norm == "full",
        "table of position biases": shape and shape.position == "relative",
    }
    if obstacle := next((name for name, found in obstacles.items() if found), None):
        return f"PyTorch's tensor parallelism cannot split the {obstacle} of {case.model.name}'s code. Use tp=1."
    return None


@reads("pp")
def _pp_needs_a_chain(case: Case) -> str | None:
    if case.layout.pp > 1 and not case.model.chained:
        return f"A stage takes one tensor from the one before, and {case.model.name}'s blocks need more. Use pp=1."
    if case.layout.pp > 1 and case.model.media:
        return f"Every stage runs the code before the blocks, and so would run {case.model.name}'s towers. Use pp=1."
    return None


@reads("cp")
def _cp_needs_transformers(case: Case) -> str | None:
    if case.layout.cp > 1 and not case.model.config:
        return "Context parallelism passes positions and shifted labels as transformers' decoders take them. Use cp=1."
    return None


@reads("pp")
def _fine_tuning_saves_a_whole_model(case: Case) -> str | None:
    if case.job.task == "sft" and case.model.config and case.layout.pp > 1:
        return "A pipeline's stages are not joined into a model that from_pretrained opens. Use pp=1."
    return None


@reads("tp")
def _adapters_need_whole_matmuls(case: Case) -> str | None:
    if case.job.adapter != "none" and case.layout.tp > 1:
        return "Tensor parallelism does not split adapters. Use tp=1."
    return None


@reads("tp", "zero")
def _sharding_suits_the_job(case: Case) -> str | None:
    layout, job = case.layout, case.job
    if (layout.zero or layout.tp > 1) and job.optimizer in ("muon", "adafactor"):
        return f"PyTorch's {job.optimizer} needs whole matrices. Use zero=0 and tp=1."
    return None


PYTORCH = Target(
    name="pytorch",
    releases=(Release("2.13"),),
    software="pytorch",
    needs_code=lambda layout: True,
    offers={
        "zero": (3, 2, 0),
        "recompute": ("none", "selective", "full"),
        "schedule": ("1f1b", "interleaved", "zero-bubble", "gpipe"),
        "rank_order": (DEFAULT_RANK_ORDER, "tp-cp-pp-dp"),
        "in_network": ("none", "shards", "replicas"),
        "compression": ("none", "bf16", "fp16", "powersgd"),  # its 8-bit hook raises IndexError on gloo
        "sync": ("synchronous", "local-sgd", "diloco"),
    },
    accepts={"priority_streams": (True,)},
    per_layer="free",
    hooks_ddp=True,
    uneven_stages=True,
    empty_end_stages=lambda layout: False,
    job_rules=(
        shared_rules.job_takes("parallelize", "precision", "bf16", "fp16", "fp32"),
        shared_rules.job_takes("parallelize", "mtp_layers", 0),
        shared_rules.job_takes("parallelize", "adapter", "none", "lora"),
        shared_rules.job_takes("parallelize", "optimizer", "adamw", "adamw-8bit", "adafactor", "sgd", "muon"),
        shared_rules.job_lacks("parallelize", *shared_rules.TRAINER_KEYS),
        shared_rules.trains_one_model("parallelize"),
    ),
    rules=(
        shared_rules.no_expert_parallelism,
        _tp_has_matmuls_to_split,
        _tp_suits_the_code,
        _pp_needs_a_chain,
        _cp_needs_transformers,
        _adapters_need_whole_matmuls,
        _fine_tuning_saves_a_whole_model,
        shared_rules.cp_needs_a_decoder,
        shared_rules.cp_needs_attention_alone,
        shared_rules.cp_needs_plain_attention,
        shared_rules.cp_needs_fused_attention,
        shared_rules.cp_divides_the_sequence,
        shared_rules.interleaving_takes_whole_groups,
        shared_rules.one_f_one_b_fills_the_pipeline,
        _sharding_suits_the_job,
        shared_rules.zero_bubble_keeps_activations,
        shared_rules.fsdp_shards_over_cp,
        shared_rules.buckets_belong_to_ddp,
        lossy_rules.hooks_belong_to_ddp,
        lossy_rules.two_levels_are_a_ddp_hook,
        lossy_rules.listed_buckets_belong_to_ddp,
        lossy_rules.copies_train_apart,
        shared_rules.process_wide_in_network,
    ),
)
