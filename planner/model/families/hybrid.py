"""Decoders in which some blocks, or all, are recurrent."""

from __future__ import annotations

from dataclasses import replace

from planner.model.dimensions import Architecture, Experts, Recurrent
from planner.model.families.common import FULL, LINEAR, activation, layer_kinds, rotary_fraction
from planner.model.families.latent import DEEPSEEK_LATENT, with_latent
from planner.model.families.llama import Defaults, base, biased
from planner.model.families.moe import fine_grained, grouped, qwen_experts, routed_experts
from planner.model.graph import Scan
from planner.model.keys import Keys

USUAL_POSITIONS = 2048  # Mamba-2 has no limit, and was trained at this length
_NEMOTRON_LETTERS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}


def _mamba(keys: Keys, scan: Scan, conv_kernel: str, conv_bias: str, bias: str) -> Recurrent:
    """A Mamba-2 layer. The last three are the names of its keys."""
    keys.quotient(scan.heads, scan.groups, "the groups must divide Mamba's heads")
    return Recurrent(
        kind="ssd",
        scan=scan,
        conv_kernel=keys.count(conv_kernel, 4),
        conv_bias=keys.flag(conv_bias, True),
        bias=keys.flag(bias),
    )


def _nemotron_kinds(keys: Keys) -> list[str]:
    """The pattern decides how many blocks there are, whatever num_hidden_layers says."""
    keys.optional("num_hidden_layers")
    pattern = keys.text("hybrid_override_pattern", "ME*-")
    if not pattern or set(pattern) - set(_NEMOTRON_LETTERS):
        keys.refuse(f"hybrid_override_pattern is {pattern!r:.60}", "Write one of M, *, - and E for each block.")
    kinds = [_NEMOTRON_LETTERS[letter] for letter in pattern]
    names = "layers_block_type layer_types"
    layers = keys.within_limit(len(keys.items(names, str) or kinds))
    return layer_kinds(keys, layers, kinds.__getitem__, tuple(_NEMOTRON_LETTERS.values()), names)


def _nemotron_h(keys: Keys) -> Architecture:
    """Each block is one layer alone: Mamba, attention, an MLP or experts."""
    kinds = _nemotron_kinds(keys)
    head_dim = keys.optional("attention_head_dim") or 128
    shape = replace(
        base(keys, "nemotron_h", Defaults(131072, 4096, 21504, kv_heads=8, head_dim=head_dim, positions=4096)),
        layers=len(kinds),
        tied=False,  # transformers never ties it
        position="none",
        gated=False,
        activation=activation(keys, "mlp_hidden_act", "relu2"),
        mlp_bias=keys.flag("mlp_bias"),
        norm_eps=keys.number("layer_norm_epsilon", 1e-5),
    )
    if "moe" in kinds:
        experts = replace(
            grouped(keys, routed_experts(keys, shape, 8, 2), 1, 1),
            ffn=keys.count("moe_intermediate_size", 7688),
            shared_ffn=keys.count("moe_shared_expert_intermediate_size", 7688, least=0),
            latent=keys.optional("moe_latent_size"),
            layers=tuple(kind == "moe" for kind in kinds),
        )
        shape = replace(shape, experts=experts)
    scan = Scan(
        heads=keys.count("mamba_num_heads", 128),
        groups=keys.count("mamba_n_groups n_groups", 8),
        key_dim=keys.count("ssm_state_size", 128),
        value_dim=keys.count("mamba_head_dim", 64),
        chunk=keys.count("mamba_chunk_size chunk_size", 128),
    )
    mamba = _mamba(keys, scan, "mamba_d_conv conv_kernel", "mamba_conv_bias use_conv_bias", "use_bias")
    variants = {
        LINEAR: replace(shape, recurrent=mamba, has_mlp=False),
        FULL: replace(shape, has_mlp=False),
        "mlp": replace(shape, has_attention=False),
        "moe": replace(shape, has_attention=False),
    }
    return replace(shape, variants=tuple(variants[kind] for kind in kinds))


def _alternating(shape: Architecture, recurrent: Recurrent, kinds: list[str]) -> Architecture:
    """Every block has its MLP, after attention or after the recurrent layer."""
    linear = replace(shape, recurrent=recurrent)
    return replace(shape, variants=tuple(linear if kind == LINEAR else shape for kind in kinds))


def _mamba2(keys: Keys) -> Architecture:
    shape = base(keys, "mamba2", Defaults(32768, 4096, layers=64, heads=1, positions=USUAL_POSITIONS))
    scan = Scan(
        heads=keys.count("num_heads", 128),
        groups=keys.count("n_groups", 8),
        key_dim=keys.count("state_size", 128),
        value_dim=keys.count("head_dim", 64),
        chunk=keys.count("chunk_size", 256),
    )
    mamba = _mamba(keys, scan, "conv_kernel", "use_conv_bias", "use_bias")
    return replace(shape, position="none", recurrent=mamba, has_mlp=False, block_path="backbone.layers")


def _granite_hybrid(keys: Keys) -> Architecture:
    shape = biased(keys, base(keys, "granitemoehybrid", Defaults()))
    shared_ffn = keys.count("shared_intermediate_size", 1024)
    has_experts = keys.count("num_local_experts", 8, least=0) > 0
    shape = replace(
        shape,
        ffn=shared_ffn,
        fused_gate_up=True,
        position="rope" if keys.text("position_embedding_type", "") == "rope" else "none",
        experts=replace(routed_experts(keys, shape, 8, 2), shared_ffn=shared_ffn) if has_experts else None,
    )
    heads = keys.count("mamba_n_heads", 128)
    scan = Scan(
        heads=heads,
        groups=keys.count("mamba_n_groups", 1),
        key_dim=keys.count("mamba_d_state", 256),
        value_dim=keys.quotient(
            keys.count("mamba_expand", 2) * shape.hidden, heads, "Mamba's heads must divide its width"
        ),
        chunk=keys.count("mamba_chunk_size", 256),
    )
    kinds = layer_kinds(keys, shape.layers, lambda _: LINEAR, (FULL, LINEAR), "layer_types layers_block_type")
    return _alternating(shape, _mamba(keys, scan, "mamba_d_conv", "mamba_conv_bias", "mamba_proj_bias"), kinds)


def _qwen(keys: Keys, shape: Architecture, experts: Experts | None, parts: int) -> Architecture:
    """Three blocks of gated DeltaNet to each one of gated attention."""
    if experts:
        shared_ffn = keys.count("shared_expert_intermediate_size", 512, least=0)
        experts = replace(experts, shared_ffn=shared_ffn, shared_gate=True)
    shape = replace(
        biased(keys, shape),
        qk_norm="head",
        attention_gate=True,
        rotary_fraction=rotary_fraction(keys, 0.25),
        experts=experts,
    )
    scan = Scan(
        heads=keys.count("linear_num_value_heads", 32),
        groups=keys.count("linear_num_key_heads", 16),
        key_dim=keys.count("linear_key_head_dim", 128),
        value_dim=keys.count("linear_value_head_dim", 128),
    )
    keys.quotient(scan.heads, scan.groups, "linear_num_key_heads must divide linear_num_value_heads")
    recurrent = Recurrent(
        kind="delta_rule", scan=scan, conv_kernel=keys.count("linear_conv_kernel_dim", 4), parts=parts
    )
    period = keys.count("full_attention_interval", 4)
    kinds = layer_kinds(keys, shape.layers, lambda index: LINEAR if (index + 1) % period else FULL, (FULL, LINEAR))
    return _alternating(shape, recurrent, kinds)


def _qwen3_next(keys: Keys) -> Architecture:
    shape = base(keys, "qwen3_next", Defaults(151936, 2048, 5632, 48, 16, 2, 256, 32768))
    return _qwen(keys, shape, qwen_experts(keys, shape, 512, 10, 512), parts=2)


def qwen3_5_text(keys: Keys) -> Architecture:
    return _qwen(keys, base(keys, "qwen3_5_text", Defaults(248320, 4096, 12288, 32, 16, 4, 256, 32768)), None, parts=4)


def qwen3_5_moe_text(keys: Keys) -> Architecture:
    shape = base(keys, "qwen3_5_moe_text", Defaults(248320, 2048, 512, 40, 16, 2, 256, 32768))
    experts = replace(routed_experts(keys, shape, 256, 8), ffn=keys.count("moe_intermediate_size", 512))
    return _qwen(keys, shape, experts, parts=4)


def _kimi_linear(keys: Keys) -> Architecture:
    defaults = Defaults(163840, 2304, 9216, 27, 32, head_dim=64, positions=1048576, norm_eps=1e-5)
    shape = replace(base(keys, "kimi_linear", defaults), position="none", tied=False)  # transformers never ties it
    experts = fine_grained(keys, grouped(keys, routed_experts(keys, shape, 256, 8), 1, 1), ffn=1024, shared=1, dense=1)
    shape = with_latent(keys, shape, experts, replace(DEEPSEEK_LATENT, q_rank=None))
    own = keys.part("linear_attn_config")
    heads = own.count("num_heads", keys.count("linear_num_heads", 32))
    width = own.count("head_dim", keys.count("linear_head_dim", 128))
    kernel = own.count("short_conv_kernel_size", keys.count("linear_conv_kernel_dim", 4))
    full = {number - 1 for number in own.items("full_attn_layers", int)} or range(4, shape.layers, 4)
    kinds = layer_kinds(keys, shape.layers, lambda index: FULL if index in full else LINEAR, (FULL, LINEAR))
    recurrent = Recurrent(kind="channel_delta_rule", scan=Scan(heads, heads, width, width), conv_kernel=kernel)
    return _alternating(shape, recurrent, kinds)


def _minimax(keys: Keys) -> Architecture:
    shape = base(keys, "minimax", Defaults(ffn=14336, kv_heads=8, positions=131072, rope_theta=1e6, norm_eps=1e-5))
    shape = replace(shape, experts=routed_experts(keys, shape, 8, 2))
    scan = Scan(shape.heads, shape.heads, shape.head_dim, shape.head_dim, keys.count("block_size", 256))
    kinds = layer_kinds(keys, shape.layers, lambda index: LINEAR if index % 2 else FULL, (FULL, LINEAR))
    return _alternating(shape, Recurrent(kind="linear_attention", scan=scan), kinds)


READERS = {
    "nemotron_h": _nemotron_h,
    "mamba2": _mamba2,
    "granitemoehybrid": _granite_hybrid,
    "qwen3_next": _qwen3_next,
    "qwen3_5_text": qwen3_5_text,
    "qwen3_5_moe_text": qwen3_5_moe_text,
    "kimi_linear": _kimi_linear,
    "minimax": _minimax,
}
