"""Which models Megatron's flags can describe, and the layouts that their recurrent and sparse layers allow."""

from __future__ import annotations

from planner.cluster.spec import Cluster
from planner.model.architecture import architecture_of
from planner.model.dimensions import Architecture
from planner.model.graph import Model
from planner.plan.job import Job
from planner.targets import shared_rules
from planner.targets.megatron.mixer_flags import block_symbols, indexer_sharing
from planner.targets.megatron.releases import RELEASES, release_of
from planner.targets.moe_routing import routing_of
from planner.targets.target import Case, reads

DECODERS = (
    "deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "gpt2",
    "gpt_oss", "llama", "llama4_text", "mamba2", "ministral", "ministral3", "mistral", "mistral4", "mixtral",
    "nemotron", "nemotron_h", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe",
    "qwen3_next", "smollm3",
)  # fmt: skip
FAMILIES = (*DECODERS, "bert", "t5")
UNGATED = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu2")


def _unknown_part(shape: Architecture) -> str:
    """What keeps a family out of FAMILIES."""
    kinds = {block.recurrent.kind for block in shape.variants if block.recurrent}
    parts = {
        "Kimi's low-rank gates": "channel_delta_rule" in kinds,
        "lightning attention": "linear_attention" in kinds,
        "Granite's multipliers of scores and residuals": shape.family.startswith("granite"),
        "norms on the branches' outputs": shape.norm_placement in ("sandwich", "output"),
        "a norm over all heads' queries": shape.qk_norm == "full",
    }
    return next((name for name, found in parts.items() if found), f"the {shape.family} architecture")


def _lack(model: Model, job: Job) -> str | None:
    family = shared_rules.decoder_type(model)
    shape = architecture_of(model)
    if any(attention.softcap for attention in model.attentions):
        return "logit soft-capping"
    if family != "t5" and any(attention.bias for attention in model.attentions):
        return "ALiBi or other attention biases"
    if shape is None:
        return f"the {family} architecture" if family else "a model that was traced from code"
    if family not in FAMILIES:
        return _unknown_part(shape)
    if shape.head not in ("lm", "pretraining") and not (family == "bert" and shape.head == "none"):
        return "a head other than the language model's"
    if family in DECODERS and shape.activation not in (("silu", "swish") if shape.gated else UNGATED):
        return f"the activation {shape.activation} in this MLP"
    if family != "gpt_oss" and shape.out_bias != shape.mlp_bias:
        return "biases on only some of the output matmuls"
    if shape.chunked and (chunk := max(filter(None, shape.windows), default=0)) and chunk < (job.seq_len or 0):
        return f"attention in chunks, which starts past {chunk:,} tokens"
    if shape.experts and routing_of(model).weights_inputs and shape.experts.top_k > 1:
        return "weights on the inputs of several experts"
    mambas = {block.recurrent for block in (shape, *shape.variants) if block.recurrent} if block_symbols(shape) else ()
    if any(each.bias or not each.conv_bias for each in mambas):
        return "Mamba with biases other than its convolution's"
    if shape.indexer and not shape.compressed and (shape.out_bias or indexer_sharing(shape) is None):
        return "sparse attention with biases, or with indexers that are shared at uneven intervals"
    if any(block.compressed and block.compressed.rate not in (0, 4, 128) for block in shape.variants):
        return "compression rates other than 4 and 128"
    return None


def has_the_architecture(model: Model, cluster: Cluster, job: Job) -> str | None:
    lack = _lack(model, job)
    return lack and f"Megatron has no flags for {lack}. Plan {model.name} for deepspeed, accelerate or pytorch."


def job_suits_the_mixers(model: Model, cluster: Cluster, job: Job) -> str | None:
    shape = architecture_of(model)
    if shape is None or not (model.scans or shape.indexer):
        return None
    if not (release := release_of(job)).has_mixer_flags:
        return (
            f"planner exports no recurrent or sparse attention for Megatron {release.version}. "
            f"Use job.trainer_version={RELEASES[0].version}."
        )
    if shape.indexer and (
        not shared_rules.is_recent(cluster) or job.precision in ("fp16", "fp32") or job.attention == "unfused"
    ):
        return "Megatron's kernels for sparse attention need Hopper or Blackwell, and bf16. Use another target."
    return None


@reads("tp", "cp")
def cp_divides_the_scans(case: Case) -> str | None:
    """Its ranks are dealt whole heads. Mamba copies a group's keys where there are too few, and DeltaNet does not."""
    ranks = case.layout.tp * case.layout.cp
    for scan in case.model.scans:
        shape = architecture_of(case.model)
        copies_groups = shape and block_symbols(shape) and ranks % scan.groups == 0
        if scan.heads % ranks or (scan.groups % ranks and not copies_groups):
            return (
                f"tp × cp = {ranks} ranks cannot share the recurrent layers' {scan.heads} heads in {scan.groups} "
                "groups. Change tp or cp."
            )
    return None


@reads("tp", "pp", "cp", "cp_kind")
def sparse_attention_suits_the_mesh(case: Case) -> str | None:
    shape = architecture_of(case.model)
    layout = case.layout
    if shape is None or shape.indexer is None:
        return None
    if shape.compressed and layout.tp * layout.cp > 1:
        return "Megatron's compressed attention has no tp, and cp only for packed sequences. Use tp=1 and cp=1."
    if layout.cp > 1 and layout.cp_kind != "ring":
        return "Under cp, sparse attention gathers all keys. Use cp_kind=ring, which is exported as that."
    if layout.pp > 1 and not case.model.chained:
        return "Blocks that share an indexer must be in one stage, which planner does not ensure. Use pp=1."
    return None


@reads("zero", "offload", "overlap_experts")
def hybrid_stack_is_plain(case: Case) -> str | None:
    """These settings are read by GPT's stack of blocks."""
    shape = architecture_of(case.model)
    layout = case.layout
    if shape is None or not block_symbols(shape):
        return None
    if layout.zero > 1 or layout.offload == "activations" or layout.overlap_experts:
        return "Megatron's hybrid stack is exported with zero 0 or 1, no overlap_experts and activations on the device."
    return None
