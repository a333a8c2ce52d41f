"""Keys that many families share."""

from __future__ import annotations

from collections.abc import Callable

from planner.model.keys import Keys

COMPOSITE_ACTIVATIONS = ("gelu_new", "gelu_fast", "gelu_python", "gelu_accurate", "gelu_python_tanh")
ACTIVATIONS = ("silu", "swish", "relu", "relu2", "gelu", "gelu_pytorch_tanh", "quick_gelu", "mish", "tanh")


def activation(keys: Keys, names: str, default: str) -> str:
    return keys.choice(names, default, ACTIVATIONS + COMPOSITE_ACTIVATIONS)


def head_size(keys: Keys, hidden: int, heads: int) -> int:
    return keys.quotient(hidden, heads, "the heads must divide the hidden size")


def rope_number(keys: Keys, names: str, default: float) -> float:
    """transformers 5 moved these keys into `rope_parameters`."""
    return keys.part("rope_parameters").number(names, keys.number(names, default)) or default


def windows(keys: Keys, layers: int, window: int | None, slides: Callable[[int], bool]) -> tuple[int | None, ...]:
    """Each block's window: by `layer_types`, or else by the family's pattern."""
    kinds = keys.items("layer_types", str)
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        keys.refuse(f"layer_types has {min(unknown)!r:.60}", "Use full_attention or sliding_attention.")
    if kinds and len(kinds) != layers:
        keys.refuse(f"layer_types names {len(kinds)} layers of {layers}", "Name every layer, or remove layer_types.")
    sliding = [kind == "sliding_attention" for kind in kinds] or [slides(index) for index in range(layers)]
    return tuple(window if each else None for each in sliding) if window and any(sliding) else ()


def refuse_cross_attention(keys: Keys) -> None:
    if keys.flag("add_cross_attention"):
        keys.refuse(
            "add_cross_attention needs an encoder, which the config lacks", "Profile the whole as file.py:factory."
        )
