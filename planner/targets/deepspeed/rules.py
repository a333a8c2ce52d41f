"""DeepSpeed: ZeRO, AutoTP, AutoEP and Ulysses under Hugging Face Trainer, or its own pipeline engine."""

from __future__ import annotations

from planner.cluster.spec import Cluster
from planner.model.graph import Model
from planner.plan.job import Job
from planner.targets import lossy_rules, shared_rules
from planner.targets.frontends import registry as frontends
from planner.targets.huggingface import rules as huggingface
from planner.targets.target import Case, Release, Target, reads

AUTOEP_FAMILIES = ("deepseek_v2", "deepseek_v3", "mixtral", "qwen2_moe", "qwen3_moe")
# In a pipeline the layers split themselves, as those of Megatron-DeepSpeed do for these families.
PIPELINE_TP_FAMILIES = ("bloom", "gpt2", "gpt_neox", "llama")


@reads("tp", "pp")
def _something_splits_the_layers(case: Case) -> str | None:
    layout = case.layout
    if layout.tp == 1:
        return None
    if case.model.experts:
        return "DeepSpeed is exported without tensor parallelism for a model with experts. Use tp=1, with ep."
    if layout.pp == 1:
        return huggingface.tp_has_a_plan(case)
    if shared_rules.model_type(case.model) not in PIPELINE_TP_FAMILIES:
        return (
            f"AutoTP does not work in a pipeline, and Megatron-DeepSpeed has no split layers for {case.model.name}. "
            "Use tp=1 or pp=1."
        )
    return None


@reads("dp", "tp", "pp", "cp", "ep", "etp")
def _autoep_stands_alone(case: Case) -> str | None:
    layout = case.layout
    if case.model.experts and layout.etp != layout.tp:
        return "DeepSpeed cannot split one expert over several ranks. Use etp=1."
    if layout.ep == 1:
        return None
    if shared_rules.model_type(case.model) not in AUTOEP_FAMILIES:
        return f"DeepSpeed's AutoEP has no preset for {case.model.name}. Use ep=1."
    if layout.pp * layout.cp > 1 or layout.dp % layout.ep:
        return f"AutoEP takes its ranks from dp={layout.dp}, with pp=1 and cp=1. Use those, and an ep that divides dp."
    return None


@reads("tp", "pp", "cp", "cp_kind")
def _ulysses_stands_alone(case: Case) -> str | None:
    layout = case.layout
    if layout.cp == 1:
        return None
    if layout.cp_kind != "all-to-all":
        return "DeepSpeed's context parallelism is Ulysses. Use cp_kind=all-to-all."
    if layout.tp * layout.pp > 1 or not case.model.config or (case.job.seq_len or 0) % layout.cp:
        return "Ulysses needs a Hugging Face model, tp=1, pp=1 and a sequence that cp divides. Use those, or cp=1."
    for each in case.model.attentions:
        if each.heads % layout.cp or (each.kv_heads % layout.cp and layout.cp % each.kv_heads):
            return (
                f"Ulysses deals out {each.heads} query and {each.kv_heads} key-value heads, which cp={layout.cp} "
                "ranks cannot share evenly. Change cp."
            )
        if each.value_dim != each.head_dim or each.sinks:
            return "Ulysses needs keys and values of one width, and no attention sinks. Use cp=1."
    return None


@reads("pp", "zero")
def _pipeline_refuses_zero_2(case: Case) -> str | None:
    layout = case.layout
    if layout.pp > 1 and layout.zero > 1:
        return f"DeepSpeed's pipeline engine refuses ZeRO-{layout.zero}. Use zero=1 (ZeRO-1), or pp=1."
    return None


@reads("tp", "zero")
def _autotp_refuses_zero_3(case: Case) -> str | None:
    if case.layout.tp > 1 and case.layout.zero == 3:
        return "transformers cannot load a model under both AutoTP and ZeRO-3. Use zero=2, or tp=1."
    return None


@reads("dp", "cp", "zero", "shard_size")
def _zero_spans_all_replicas(case: Case) -> str | None:
    layout = case.layout
    if layout.zero and layout.shard_size != layout.replicas:
        return (
            f"DeepSpeed shards over all {layout.replicas} replicas. Use shard_size={layout.replicas}; "
            "local_weights=true keeps a second copy within each node."
        )
    if layout.cp > 1 and not layout.zero:
        return "Ulysses leaves the reduction over cp ranks to ZeRO. Use zero=1, 2 or 3."
    return None


@reads("dp", "pp", "cp", "zero", "overlap_grads")
def _overlap_needs_zero_hooks(case: Case) -> str | None:
    layout = case.layout
    if layout.overlap_grads and layout.replicas > 1 and (layout.pp > 1 or not layout.zero):
        return "At ZeRO-0 and in a pipeline, DeepSpeed reduces after the last backward pass. Use overlap_grads=false."
    return None


@reads("dp", "tp", "pp", "cp", "ep", "zero", "local_weights")
def _local_weights_need_zero_3(case: Case) -> str | None:
    layout, per_node = case.layout, case.cluster.devices_per_node
    if layout.local_weights and (layout.zero < 3 or layout.replicas < layout.devices or layout.devices <= per_node):
        return "local_weights needs zero=3 over several nodes, with tp=1. Use local_weights=false."
    if layout.local_weights and layout.ep > 1:
        return "AutoEP refuses the second copy of the weights. Use local_weights=false."
    return None


@reads("pp", "zero", "offload")
def _offload_suits_the_stage(case: Case) -> str | None:
    layout = case.layout
    if layout.offload == "checkpoints" and layout.pp > 1:
        return "It is Hugging Face Trainer that offloads checkpoints, and it has no pipeline. Use pp=1."
    if layout.offload in ("none", "checkpoints"):
        return None
    if layout.zero < (lowest := 3 if layout.offload == "parameters" else 1):
        return f"offload={layout.offload} needs ZeRO-{lowest}. Use zero={lowest}, or offload=none."
    if case.job.updater.moments != 2 or case.job.has_quantised_base:
        return "DeepSpeed's host optimizer is Adam, for weights that are not quantised. Use offload=none."
    return None


@reads("dp", "tp", "pp", "cp", "ep", "zero")
def _sharding_suits_the_optimizer(case: Case) -> str | None:
    layout, optimizer = case.layout, case.job.optimizer
    if optimizer == "adafactor" and layout.zero:
        return "ZeRO flattens the weights, which leaves Adafactor no rows and columns to factor. Use zero=0."
    if case.job.frozen_dtype == "int8" and layout.zero == 3:
        return "ZeRO-3 shards only floating types, in which 8-bit weights cannot be stored. Use zero=2."
    if optimizer == "muon" and (layout.zero not in (1, 2) or layout.replicas < layout.devices or layout.ep > 1):
        return "DeepSpeed's Muon is exported for zero 1 or 2, with tp=1, pp=1 and ep=1. Use those."
    if optimizer not in ("adamw", "sgd", "muon") and layout.pp * layout.ep > 1:
        return f"{optimizer} comes from Hugging Face Trainer, which has no pipeline or AutoEP. Use pp=1 and ep=1."
    return None


@reads("pp", "recompute")
def _someone_recomputes(case: Case) -> str | None:
    if case.layout.recompute != "none" and case.layout.pp == 1 and not huggingface.can_checkpoint_itself(case.model):
        return f"Outside a pipeline, DeepSpeed leaves recomputation to the model, and {case.model.name} has no switch."
    return None


@reads("zero", "bucket_mib")
def _buckets_belong_to_zero(case: Case) -> str | None:
    if case.layout.bucket_mib and not case.layout.zero:
        return "DeepSpeed takes a bucket size only under ZeRO. Use bucket_mib=0, or zero=1."
    return None


def _keeps_its_own_types(model: Model, cluster: Cluster, job: Job) -> str | None:
    if job.is_pure_bf16:
        return "DeepSpeed always keeps fp32 master weights. Use job.master_weights=true."
    if job.frozen_dtype == "fp32":
        return "DeepSpeed casts the whole model to the job's precision. Leave job.frozen_dtype out."
    return None


DEEPSPEED = Target(
    name="deepspeed",
    releases=(Release("0.20.3"),),
    software="deepspeed",
    needs_code=lambda layout: layout.pp > 1,
    offers={
        "zero": (1, 2, 3, 0),
        "local_weights": (False, True),
        "cp_kind": ("all-to-all",),
        "recompute": ("none", "full"),
        "overlap_grads": (True, False),
        "offload": ("none", "optimizer", "parameters", "checkpoints"),
        "loss": ("plain", "chunked"),
        "in_network": ("none", "shards", "replicas"),
        "compression": ("none", "zero++"),
    },
    per_layer="recompute",
    uneven_stages=True,
    empty_end_stages=lambda layout: True,
    job_rules=(
        shared_rules.job_takes("DeepSpeed", "precision", "bf16", "fp16", "fp32"),
        shared_rules.job_takes("DeepSpeed", "mtp_layers", 0),
        _keeps_its_own_types,
        huggingface.adapters_suit_the_model,
        huggingface.liger_knows_the_model,
        frontends.can_say_the_job("deepspeed"),
    ),
    rules=(
        *frontends.RULES,
        shared_rules.tp_divides_heads,
        shared_rules.tp_divides_kv_heads,
        _something_splits_the_layers,
        _autoep_stands_alone,
        shared_rules.cp_needs_a_decoder,
        shared_rules.cp_needs_attention_alone,
        shared_rules.cp_needs_fused_attention,
        _ulysses_stands_alone,
        huggingface.adapters_need_whole_matmuls,
        lossy_rules.no_listed_buckets,
        _pipeline_refuses_zero_2,
        _autotp_refuses_zero_3,
        _zero_spans_all_replicas,
        _overlap_needs_zero_hooks,
        _local_weights_need_zero_3,
        _offload_suits_the_stage,
        _sharding_suits_the_optimizer,
        _someone_recomputes,
        huggingface.loss_has_a_kernel,
        huggingface.companion_needs_whole_samples,
        huggingface.checkpoints_belong_to_transformers,
        _buckets_belong_to_zero,
        lossy_rules.zeropp_needs_zero_3,
        shared_rules.process_wide_in_network,
    ),
)
