"""One reader per `model_type`. Each states its family's key names and transformers' defaults for them."""

from __future__ import annotations

from collections.abc import Callable

from planner.model.dimensions import Architecture
from planner.model.families import encoders, gemma4, gpt, hybrid, latent, llama, llama_like, moe, multimodal
from planner.model.keys import Keys

READERS: dict[str, Callable[[Keys], Architecture]] = {
    **gpt.READERS,
    **llama.READERS,
    **llama_like.READERS,
    **moe.READERS,
    **latent.READERS,
    **gemma4.READERS,
    **hybrid.READERS,
    **multimodal.READERS,
    **encoders.READERS,
}
