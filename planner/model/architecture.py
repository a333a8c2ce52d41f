"""A model's hyper-parameters, for exporters and trainers' rules. The cost model never reads them."""

from __future__ import annotations

from functools import lru_cache

from planner.errors import PlannerError
from planner.model.config import read_architecture
from planner.model.dimensions import Architecture
from planner.model.families import READERS
from planner.model.graph import Model
from planner.model.keys import Keys


@lru_cache(maxsize=64)
def architecture_of(model: Model) -> Architecture | None:
    """None unless the model is a transformer with a config that a reader knows."""
    if model.config is None or str(model.config.get("model_type")).strip().lower() not in READERS:
        return None
    try:
        return read_architecture(Keys(model.config, model.name))
    except PlannerError:  # traced from code, with a variant that the reader refuses
        return None
