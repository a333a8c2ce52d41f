"""One reader per `model_type`. Each states its family's key names and transformers' defaults for them."""

from __future__ import annotations

from collections.abc import Callable

from planner.model.dimensions import Architecture
from planner.model.families import encoders, gpt, hybrid, llama, moe
from planner.model.keys import Keys

READERS: dict[str, Callable[[Keys], Architecture]] = (
    gpt.READERS | llama.READERS | moe.READERS | hybrid.READERS | encoders.READERS
)
