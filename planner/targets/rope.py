"""How a model stretches its rotary positions. It does not change the cost, but an export must build the same model."""

from __future__ import annotations

from dataclasses import dataclass
from math import log
from typing import Any

from planner.model.graph import Model
from planner.model.keys import Keys
from planner.targets.shared_rules import decoder_keys, decoder_type

# What transformers takes for a family whose config is silent.
_MISTRAL = {"rope_type": "yarn", "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt_oss": {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False},
    "ministral3": _MISTRAL | {"factor": 16, "original_max_position_embeddings": 16384},
    "mistral4": _MISTRAL | {"factor": 128, "original_max_position_embeddings": 8192},
}


@dataclass(frozen=True)
class RopeScaling:
    kind: str  # transformers' rope_type: llama3, yarn, linear, dynamic, longrope
    factor: float
    original_positions: int
    # Of llama3
    low_freq_factor: float
    high_freq_factor: float
    # Of yarn
    beta_fast: float
    beta_slow: float
    truncate: bool
    mscale: float
    mscale_all_dim: float  # latent attention scales its scores by the square of this one's `yarn_gain`
    stated_attention_factor: float
    scales_late_queries: bool  # by the logarithm of their position, past `original_positions`

    def yarn_gain(self, mscale: float = 1) -> float:
        """The temperature of the YaRN paper (Peng et al. 2023, equation 22), weighted as DeepSeek does."""
        return 1 + 0.1 * mscale * log(max(self.factor, 1))

    @property
    def attention_factor(self) -> float:
        """What yarn multiplies the rotated queries and keys by."""
        if self.stated_attention_factor:
            return self.stated_attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.yarn_gain(self.mscale) / self.yarn_gain(self.mscale_all_dim)
        return self.yarn_gain()


def rope_scaling_of(model: Model) -> RopeScaling | None:
    """The config's scaling, under transformers' old or new key; None if positions are not scaled."""
    config = decoder_keys(model).config
    stated = config.get("rope_scaling") or config.get("rope_parameters") or _DEFAULTS.get(decoder_type(model))
    if not isinstance(stated, dict):
        return None
    stated = stated.get("compress") or stated  # DeepSeek-V4 scales only where it compresses
    kind = str(stated.get("rope_type") or stated.get("type") or "default")
    if kind in ("default", "mrope"):  # on text, the three axes of mrope agree
        return None
    keys = Keys(stated, f"{model.name}, rope_scaling")
    positions = config.get("original_max_position_embeddings") or config.get("max_position_embeddings") or 4096
    return RopeScaling(
        kind=kind,
        factor=keys.number("factor", 1),
        original_positions=keys.count("original_max_position_embeddings", positions),
        low_freq_factor=keys.number("low_freq_factor", 1),
        high_freq_factor=keys.number("high_freq_factor", 4),
        beta_fast=keys.number("beta_fast", 32),
        beta_slow=keys.number("beta_slow", 1),
        truncate=keys.flag("truncate", True),
        mscale=keys.number("mscale", 0),
        mscale_all_dim=keys.number("mscale_all_dim", 0),
        stated_attention_factor=keys.number("attention_factor", 0),
        scales_late_queries=bool(keys.number("llama_4_scaling_beta", 0)),
    )


def left_out(scaling: RopeScaling) -> str:
    """The sentence for a trainer that lacks this kind of scaling."""
    return f"Its {scaling.kind!r:.40} rope scaling is left out."
