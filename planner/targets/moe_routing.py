"""How a model's router picks experts. It does not change the cost, but an export must build the same model."""

from __future__ import annotations

from dataclasses import dataclass, replace

from planner.model.graph import Model
from planner.targets.shared_rules import decoder_keys, decoder_type


@dataclass(frozen=True)
class Routing:
    score: str = "softmax"  # or sigmoid, or sqrtsoftplus
    normalised: bool = False  # whether the chosen experts' weights sum to one
    scale: float = 1
    groups: int = 1  # a token's experts come from `top_groups` of them
    top_groups: int = 1
    group_experts: int = 1  # a group's score is the sum of its best so many
    balance_loss: float = 0.001
    balances_each_sequence: bool = False  # and not the batch as a whole
    selection_bias: bool = False  # a bias on each expert's score, which is nudged until the load is even
    swiglu_limit: float = 0  # where the experts' activations are clamped, if they are
    weights_inputs: bool = False  # an expert's weight multiplies what it takes, and not what it gives
    hashed_blocks: int = 0  # in the first so many, a table gives each token id its experts


_BIASED = Routing("sigmoid", normalised=True, group_experts=2, selection_bias=True)
_DEEPSEEK_V3 = replace(_BIASED, scale=2.5, groups=8, top_groups=4, balances_each_sequence=True)
# transformers' code and defaults, by the decoder's family. The rest have those of `Routing`.
_USUAL = {
    "mixtral": Routing(normalised=True),
    "gpt_oss": Routing(normalised=True, swiglu_limit=7.0),
    "qwen3_next": Routing(normalised=True),
    "qwen3_5_moe_text": Routing(normalised=True),
    "mistral4": Routing(normalised=True, group_experts=2),
    "llama4_text": Routing("sigmoid", weights_inputs=True),
    "deepseek_v2": Routing(balances_each_sequence=True),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "deepseek_v4": replace(
        _BIASED, score="sqrtsoftplus", scale=1.5, balances_each_sequence=True, swiglu_limit=10.0, hashed_blocks=3
    ),
    "glm4_moe": _BIASED,
    "glm4_moe_lite": replace(_BIASED, scale=1.8),
    "glm_moe_dsa": replace(_BIASED, scale=2.5),
    "nemotron_h": _BIASED,
}
_ALWAYS_NORMALISED = ("mixtral", "gpt_oss", "qwen3_5_moe_text", "deepseek_v4")


def routing_of(model: Model) -> Routing:
    keys = decoder_keys(model)
    family = decoder_type(model)
    usual = _USUAL.get(family, Routing())
    grouped = usual.group_experts > 1 or keys.config.get("topk_method") == "group_limited_greedy"
    kinds = keys.items("mlp_layer_types", str)
    return replace(
        usual,
        normalised=family in _ALWAYS_NORMALISED or keys.flag("norm_topk_prob", usual.normalised),
        scale=keys.number("routed_scaling_factor", usual.scale) or 1,
        groups=(keys.optional("n_group", usual.groups) or 1) if grouped else 1,
        top_groups=(keys.optional("topk_group", usual.top_groups) or 1) if grouped else 1,
        balance_loss=keys.number("router_aux_loss_coef aux_loss_alpha", usual.balance_loss),
        balances_each_sequence=keys.flag("seq_aux", usual.balances_each_sequence),
        swiglu_limit=usual.swiglu_limit and keys.number("swiglu_limit", usual.swiglu_limit),
        hashed_blocks=kinds.count("hash_moe") if kinds else keys.count("num_hash_layers", usual.hashed_blocks, least=0),
    )


def group_differences(routing: Routing, summed: int) -> list[str]:
    """What differs under a trainer that scores a group by the sum of its best `summed` experts."""
    if routing.top_groups >= routing.groups or summed == routing.group_experts:
        return []
    return [f"The router scores a group by its best {summed} experts, and not by its best {routing.group_experts}."]
