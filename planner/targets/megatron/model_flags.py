"""A model's architecture as Megatron's flags."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby

from planner.model.dimensions import Architecture, Experts
from planner.model.graph import Model
from planner.model.keys import Keys
from planner.targets.moe_routing import routing_of
from planner.targets.shared_rules import rope_scaling

Flag = tuple[object, ...]  # a flag and its values
VOCABULARY_MULTIPLE = 128
LLAMA3_FACTOR = 8  # pretrain_gpt.py does not pass --rope-scaling-factor on to the model


def _pattern(values: Iterable[object]) -> str:
    """One 0 or 1 per block, in the list notation that Megatron evaluates."""
    bits = [int(bool(value)) for value in values]
    if len(bits) > 2 and bits == bits[:2] * (len(bits) // 2) and bits[0] != bits[1]:
        return f"([{bits[0]},{bits[1]}]*{len(bits) // 2})"
    return "(" + "+".join(f"[{bit}]*{len(list(run))}" for bit, run in groupby(bits)) + ")"


def model_flags(model: Model, shape: Architecture, seq_len: int, tp: int) -> Iterator[Flag]:
    if shape.kind == "encoder-decoder":
        yield "--encoder-num-layers", shape.layers, "--decoder-num-layers", shape.decoder_layers
        yield "--encoder-seq-length", seq_len, "--decoder-seq-length", seq_len
        yield "--vocab-extra-ids", 100
    else:
        yield "--num-layers", shape.layers
        yield "--seq-length", seq_len
    yield "--hidden-size", shape.hidden
    yield "--ffn-hidden-size", shape.ffn
    yield "--num-attention-heads", shape.heads
    yield "--max-position-embeddings", max(shape.max_positions, seq_len)
    # Without the padded size, Megatron would take the tokenizer's, which is often smaller than the model's.
    multiple = VOCABULARY_MULTIPLE * tp
    yield "--vocab-size", shape.vocab, "--padded-vocab-size", -(-shape.vocab // multiple) * multiple
    yield "--normalization", "RMSNorm" if shape.norm == "rms_norm" else "LayerNorm", "--norm-epsilon", shape.norm_eps
    yield "--attention-dropout", shape.attention_dropout, "--hidden-dropout", shape.residual_dropout
    if shape.family == "gpt_oss":
        yield "--quick-geglu", "--glu-linear-offset", 1.0, "--activation-func-clamp-value", 7.0
    elif shape.gated:
        yield ("--swiglu",)
    if not shape.out_bias:
        yield ("--disable-bias-linear", "--add-qkv-bias") if shape.qkv_bias else ("--disable-bias-linear",)
    if not shape.tied:
        yield ("--untie-embeddings-and-output-weights",)
    if shape.family == "bert" and shape.head != "pretraining":
        yield ("--bert-no-binary-head",)
    yield from _attention_flags(shape, seq_len)
    yield from _position_flags(model, shape)
    if shape.experts:
        yield from _expert_flags(model, shape.experts)


def _attention_flags(shape: Architecture, seq_len: int) -> Iterator[Flag]:
    if latent := shape.latent:
        yield "--multi-latent-attention", "--qk-layernorm", "--kv-lora-rank", latent.kv_rank
        if latent.q_rank:
            yield "--q-lora-rank", latent.q_rank
        yield "--qk-head-dim", shape.head_dim - latent.rope_dim, "--qk-pos-emb-head-dim", latent.rope_dim
        yield "--v-head-dim", latent.value_dim, "--kv-channels", latent.value_dim
        return
    yield "--kv-channels", shape.head_dim
    if shape.kv_heads != shape.heads:
        yield "--group-query-attention", "--num-query-groups", shape.kv_heads
    if shape.qk_norm == "head":
        yield ("--qk-layernorm",)
    if shape.sinks:
        yield "--softmax-type", "learnable"
    if (window := max((size or 0 for size in shape.windows), default=0)) and window < seq_len:
        yield "--window-size", f"{window - 1},0"  # keys to the left of the query's own, and to its right
        if not all(shape.windows):
            yield "--window-attn-skip-freq", _pattern(shape.windows)


def _position_flags(model: Model, shape: Architecture) -> Iterator[Flag]:
    if shape.position != "rope":
        yield "--position-embedding-type", "relative" if shape.position == "relative" else "learned_absolute"
        return
    yield "--position-embedding-type", "rope", "--rotary-base", round(shape.rope_theta)
    if shape.rotary_fraction != 1:
        yield "--rotary-percent", shape.rotary_fraction
    scaling = rope_scaling(model)
    keys = Keys(scaling, f"{model.name}, rope_scaling")
    if shape.latent and scaling.get("type") == "yarn":
        yield "--rope-type", "yarn", "--rotary-scaling-factor", keys.number("factor", 1)
        yield "--mscale", keys.number("mscale", 1), "--mscale-all-dim", keys.number("mscale_all_dim", 0)
    elif shape.latent:
        yield "--rope-type", "rope", "--no-rope-fusion"
    elif scaling.get("type") == "llama3":
        yield "--use-rope-scaling", "--rope-scaling-factor", keys.number("factor", LLAMA3_FACTOR)


def _expert_flags(model: Model, experts: Experts) -> Iterator[Flag]:
    routing = routing_of(model)
    yield "--num-experts", experts.count, "--moe-router-topk", experts.top_k, "--moe-ffn-hidden-size", experts.ffn
    if not all(experts.layers):
        yield "--moe-layer-freq", _pattern(experts.layers)
    if experts.shared_ffn:
        yield "--moe-shared-expert-intermediate-size", experts.shared_ffn
        if experts.shared_gate:
            yield ("--moe-shared-expert-gate",)
    yield "--moe-router-score-function", routing.score, "--moe-router-dtype", "fp32"
    if routing.score == "sigmoid":
        yield ("--moe-router-enable-expert-bias",)
    elif not routing.normalised or experts.top_k == 1:
        yield ("--moe-router-pre-softmax",)
    if routing.scale != 1:
        yield "--moe-router-topk-scaling-factor", routing.scale
    if routing.groups > 1:
        yield "--moe-router-num-groups", routing.groups, "--moe-router-group-topk", routing.top_groups
    yield "--moe-router-load-balancing-type", "aux_loss", "--moe-aux-loss-coeff", routing.balance_loss


def model_notes(model: Model, shape: Architecture) -> Iterator[str]:
    """Where the model that Megatron builds computes something else, at the same cost."""
    scaling = rope_scaling(model)
    if scaling.get("type") == "llama3" and scaling.get("factor") != LLAMA3_FACTOR:
        yield f"pretrain_gpt.py scales rope by {LLAMA3_FACTOR} whatever the flag says: pass the factor to GPTModel."
    elif scaling and scaling["type"] != ("yarn" if shape.latent else "llama3"):
        yield f"Megatron has no flag for this model's {scaling['type']} rope scaling, so it is left out."
    if shape.kind != "decoder":
        yield (
            f"Megatron's {shape.family.upper()} has the same sizes as {model.name}, but its own activation and norm "
            "placement. It suits pre-training, and cannot load this model's Hugging Face weights."
        )
