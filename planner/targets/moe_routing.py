"""How a model's router picks experts. It does not change the cost, but an export must build the same model."""

from __future__ import annotations

from dataclasses import dataclass

from planner.model.graph import Model
from planner.model.keys import Keys
from planner.targets.shared_rules import model_type


@dataclass(frozen=True)
class Routing:
    score: str  # softmax or sigmoid
    normalised: bool  # whether the chosen experts' weights sum to one
    scale: float
    groups: int  # a token's experts come from `top_groups` of them
    top_groups: int
    group_experts: int  # a group's score is the sum of its best so many
    balance_loss: float
    balances_each_sequence: bool  # and not the batch as a whole
    selection_bias: bool  # a bias on each expert's score, which is nudged until the load is even
    swiglu_limit: float  # gpt-oss clamps its experts' activations


def routing_of(model: Model) -> Routing:
    """Absent keys have transformers' defaults for the family."""
    config = model.config or {}
    keys = Keys(config, model.name)
    family = model_type(model)
    third = family == "deepseek_v3"
    grouped = third or config.get("topk_method") == "group_limited_greedy"
    return Routing(
        score="sigmoid" if third else "softmax",
        normalised=family in ("mixtral", "gpt_oss") or keys.flag("norm_topk_prob", third),
        scale=keys.number("routed_scaling_factor", 2.5 if third else 1) or 1,
        groups=(keys.optional("n_group", 8 if third else 1) or 1) if grouped else 1,
        top_groups=(keys.optional("topk_group", 4 if third else 1) or 1) if grouped else 1,
        group_experts=2 if third else 1,
        balance_loss=keys.number("router_aux_loss_coef aux_loss_alpha", 0.001),
        balances_each_sequence=keys.flag("seq_aux", family.startswith("deepseek")),
        selection_bias=third,
        swiglu_limit=keys.number("swiglu_limit", 7.0),
    )


def group_differences(routing: Routing, summed: int) -> list[str]:
    """What differs under a trainer that scores a group by the sum of its best `summed` experts."""
    if routing.top_groups >= routing.groups or summed == routing.group_experts:
        return []
    return [f"The router scores a group by its best {summed} experts, and not by its best {routing.group_experts}."]
