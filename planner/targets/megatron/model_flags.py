"""A model's architecture as Megatron's flags."""

from __future__ import annotations

from collections.abc import Iterator

from planner.model.dimensions import Architecture, Experts
from planner.model.graph import Model
from planner.model.keys import Keys
from planner.targets.megatron.mixer_flags import Flag, bit_pattern, block_symbols, mixer_differences, mixer_flags
from planner.targets.megatron.releases import MegatronRelease
from planner.targets.moe_routing import group_differences, routing_of
from planner.targets.rope import RopeScaling, left_out, rope_scaling_of
from planner.targets.shared_rules import decoder_keys, decoder_type

VOCABULARY_MULTIPLE = 128
LATENT_EPSILON = 1e-6  # of the norms inside latent attention, whatever the config says of the others
OFFSET_NORMS = ("nemotron", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")  # they multiply by 1 + weight
# What Megatron takes where it has no flag, by the names of RopeScaling.
FIXED_LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_positions": 8192}
FIXED_LATENT_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
FIXED_BEFORE_0_21 = {"llama3": {"factor": 8}, "yarn": {"original_positions": 4096}}


def model_flags(model: Model, shape: Architecture, seq_len: int, tp: int, release: MegatronRelease) -> Iterator[Flag]:
    if shape.kind == "encoder-decoder":
        yield "--encoder-num-layers", shape.layers, "--decoder-num-layers", shape.decoder_layers
        yield "--encoder-seq-length", seq_len, "--decoder-seq-length", seq_len
        yield "--vocab-extra-ids", 100
    else:
        yield "--num-layers", len("".join(block_symbols(shape))) or shape.layers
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
        yield (
            "--quick-geglu",
            "--glu-linear-offset",
            1.0,
            "--activation-func-clamp-value",
            routing_of(model).swiglu_limit,
        )
    elif shape.gated:
        yield ("--swiglu",)
        if shape.experts and (limit := routing_of(model).swiglu_limit):
            yield "--activation-func-clamp-value", limit
    elif shape.activation == "relu2":
        yield "--squared-relu", *["--use-fused-weighted-squared-relu"] * bool(shape.experts)
    if decoder_type(model) in OFFSET_NORMS:
        yield ("--apply-layernorm-1p",)
    if not shape.out_bias:
        yield ("--disable-bias-linear", "--add-qkv-bias") if shape.qkv_bias else ("--disable-bias-linear",)
    if not shape.tied:
        yield ("--untie-embeddings-and-output-weights",)
    if shape.family == "bert" and shape.head != "pretraining":
        yield ("--bert-no-binary-head",)
    if not shape.compressed:
        yield from _attention_flags(shape, seq_len)
    yield from mixer_flags(shape, decoder_keys(model))
    yield from _position_flags(shape, _exported_scaling(model, shape, release), release)
    if decoder_type(model) == "llama4_text":
        yield ("--rotary-interleaved",)
    if shape.experts:
        yield from _expert_flags(model, shape, shape.experts)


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
    elif shape.qk_norm == "unscaled":
        yield ("--qk-l2-norm",)
    if shape.attention_gate:
        yield ("--attention-output-gate",)
    if shape.sinks:
        yield "--softmax-type", "learnable"
    if (window := max((size or 0 for size in shape.windows), default=0)) and window < seq_len:
        yield "--window-size", f"{window - 1},0"  # keys to the left of the query's own, and to its right
        if not all(shape.windows):
            yield "--window-attn-skip-freq", bit_pattern(shape.windows)


def _exported_scaling(model: Model, shape: Architecture, release: MegatronRelease) -> RopeScaling | None:
    """The model's rope scaling, if the release has its kind."""
    scaling = rope_scaling_of(model)
    if scaling is None:
        return None
    if shape.latent or shape.compressed:
        return scaling if scaling.kind == "yarn" else None
    has_kind = {"llama3": True, "yarn": release.scales_rope_as_told, "linear": float(scaling.factor).is_integer()}
    return scaling if has_kind.get(scaling.kind) else None


def _position_flags(shape: Architecture, scaling: RopeScaling | None, release: MegatronRelease) -> Iterator[Flag]:
    if shape.position != "rope":
        yield "--position-embedding-type", "learned_absolute" if shape.position == "learned" else shape.position
        return
    is_latent = shape.latent or shape.compressed
    plain_yarn = scaling and scaling.kind == "yarn" and not is_latent
    yield "--position-embedding-type", "yarn" if plain_yarn else "rope", "--rotary-base", round(shape.rope_theta)
    if shape.rotary_fraction != 1 and not is_latent:
        yield "--rotary-percent", shape.rotary_fraction
    if any(unrotated := [block.position == "none" for block in shape.variants]):
        yield "--no-rope-freq", bit_pattern(unrotated)
    if shape.latent and (scaling is None or shape.indexer):
        yield ("--no-rope-fusion",)
    if scaling is None:
        if is_latent:
            yield "--rope-type", "rope", *["--rotary-scaling-factor", 1] * bool(shape.compressed)
    elif scaling.kind == "llama3":
        yield "--use-rope-scaling", "--rope-scaling-factor", scaling.factor
    elif scaling.kind == "linear":
        yield "--rotary-seq-len-interpolation-factor", round(scaling.factor)
    elif is_latent:
        yield "--rope-type", "yarn", "--rotary-scaling-factor", scaling.factor
        yield "--mscale", _yarn_mscale(scaling, scaling.mscale_all_dim), "--mscale-all-dim", scaling.mscale_all_dim
        if release.scales_rope_as_told:
            yield "--original-max-position-embeddings", scaling.original_positions
    else:
        yield "--rotary-scaling-factor", scaling.factor, "--mscale", _yarn_mscale(scaling, 0), "--mscale-all-dim", 0
        yield "--yarn-original-max-position-embeddings", scaling.original_positions
        yield "--yarn-beta-fast", scaling.beta_fast, "--yarn-beta-slow", scaling.beta_slow
        if not scaling.truncate:
            yield ("--no-yarn-correction-range-round-to-int",)


def _yarn_mscale(scaling: RopeScaling, mscale_all_dim: float) -> float:
    """The --mscale at which Megatron's factor, gain(mscale) / gain(mscale_all_dim), is the config's."""
    gain = scaling.attention_factor * scaling.yarn_gain(mscale_all_dim)
    return round((gain - 1) / (scaling.yarn_gain() - 1), 9) if scaling.factor > 1 else 1.0


def _expert_flags(model: Model, shape: Architecture, experts: Experts) -> Iterator[Flag]:
    routing = routing_of(model)
    yield "--num-experts", experts.count, "--moe-router-topk", experts.top_k, "--moe-ffn-hidden-size", experts.ffn
    if not all(experts.layers) and not block_symbols(shape):
        yield "--moe-layer-freq", bit_pattern(experts.layers)
    if experts.shared_ffn:
        yield "--moe-shared-expert-intermediate-size", experts.shared_ffn
        if experts.shared_gate:
            yield ("--moe-shared-expert-gate",)
    yield "--moe-router-score-function", routing.score, "--moe-router-dtype", "fp32"
    if routing.selection_bias:
        yield ("--moe-router-enable-expert-bias",)
    elif not routing.normalised or experts.top_k == 1:
        yield ("--moe-router-pre-softmax",)
    if routing.weights_inputs:
        yield ("--moe-apply-probs-on-input",)
    if experts.latent:
        yield "--moe-latent-size", experts.latent
    if routing.scale != 1:
        yield "--moe-router-topk-scaling-factor", routing.scale
    if routing.groups > 1:
        yield "--moe-router-num-groups", routing.groups, "--moe-router-group-topk", routing.top_groups
    balancing = "seq_aux_loss" if routing.balances_each_sequence else "aux_loss"
    yield "--moe-router-load-balancing-type", balancing, "--moe-aux-loss-coeff", routing.balance_loss


def model_differences(model: Model, shape: Architecture, seq_len: int, release: MegatronRelease) -> Iterator[str]:
    """Where the model that Megatron builds computes something else than the config's, at the same cost."""
    if scaling := _exported_scaling(model, shape, release):
        fixed: dict[str, float] = {}
        if scaling.kind == "llama3" or shape.latent or shape.compressed:
            fixed |= FIXED_LLAMA3 if scaling.kind == "llama3" else FIXED_LATENT_YARN
        if not release.scales_rope_as_told:
            fixed |= FIXED_BEFORE_0_21.get(scaling.kind, {})
        if scaling.scales_late_queries and seq_len > scaling.original_positions:
            yield f"Queries past {scaling.original_positions:,} tokens are not scaled by their position."
        for name, value in fixed.items():
            if getattr(scaling, name) != value:
                yield f"Its rope scaling has {name}={value}, and not {getattr(scaling, name)}."
    elif stated := rope_scaling_of(model):
        yield left_out(stated)
    if shape.latent and shape.norm_eps != LATENT_EPSILON:  # only DeepSeek-V4 reads --attention-latent-norm-epsilon
        yield f"The norms inside its attention have an epsilon of {shape.norm_eps}, and not {LATENT_EPSILON}."
    if shape.latent and not shape.latent.q_rank and release.norms_whole_queries:
        yield f"Megatron {release.version} puts one more norm before the queries' projection, which 0.16.1 does not."
    if shape.experts:
        routing = routing_of(model)
        yield from group_differences(routing, shape.experts.top_k // routing.top_groups)
        if routing.top_groups < routing.groups and routing.normalised and routing.score == "softmax":
            yield "The router scores a group by its experts' logits, and not by their probabilities."
        if shape.experts.top_k == 1 and routing.normalised and routing.score == "softmax":
            yield "The one chosen expert is weighted by its probability, and not by 1."
    yield from mixer_differences(shape)
    if decoder_type(model) == "llama4_text":
        yield from _llama4_differences(shape, decoder_keys(model), seq_len)
    if shape.kind != "decoder":
        yield f"Megatron's {shape.family.upper()} has its own activation and norms, and cannot load these weights."


def _llama4_differences(shape: Architecture, keys: Keys, seq_len: int) -> Iterator[str]:
    if any(block.position == "none" for block in shape.variants):
        if shape.qk_norm == "unscaled":
            yield "Queries and keys are normalised in every block, and not only in those with rotary positions."
        if keys.flag("attn_temperature_tuning", True) and seq_len >= (first := keys.count("floor_scale", 8192)):
            yield f"Queries from token {first:,} on are not scaled by their position."
