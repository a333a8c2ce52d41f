"""Decoders in which some blocks, or all, are recurrent."""

from __future__ import annotations

from dataclasses import replace

from planner.model.dimensions import Architecture, Recurrent
from planner.model.families.common import activation, layer_kinds
from planner.model.families.llama import Defaults, base
from planner.model.families.moe import grouped, routed_experts
from planner.model.graph import Scan
from planner.model.keys import Keys

_NEMOTRON_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}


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
    shape = replace(
        base(keys, "nemotron_h", Defaults(131072, 4096, 21504, kv_heads=8, head_dim=128, positions=4096)),
        layers=len(kinds),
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
        "linear_attention": replace(shape, recurrent=mamba, has_mlp=False),
        "full_attention": replace(shape, has_mlp=False),
        "mlp": replace(shape, has_attention=False),
        "moe": replace(shape, has_attention=False),
    }
    return replace(shape, variants=tuple(variants[kind] for kind in kinds))


READERS = {
    "nemotron_h": _nemotron_h,
}
