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
    balance_loss: float


def routing_of(model: Model) -> Routing:
    """Absent keys have transformers' defaults for the family."""
    keys, family = Keys(model.config or {}, model.name), model_type(model)
    third = family == "deepseek_v3"
    return Routing(
        score="sigmoid" if third else "softmax",
        normalised=family in ("mixtral", "gpt_oss") or keys.flag("norm_topk_prob", third),
        scale=keys.number("routed_scaling_factor", 2.5 if third else 1) or 1,
        groups=keys.optional("n_group", 8 if third else 1) or 1,
        top_groups=keys.optional("topk_group", 4 if third else 1) or 1,
        balance_loss=keys.number("router_aux_loss_coef aux_loss_alpha", 0.001),
    )
