"""Keys that many families share."""

from __future__ import annotations

from collections.abc import Callable

from planner.model.dimensions import COMPOSITE_ACTIVATIONS
from planner.model.keys import Keys

ACTIVATIONS = ("silu", "swish", "relu", "relu2", "gelu", "gelu_pytorch_tanh", "quick_gelu", "mish", "tanh")
FULL = "full_attention"
LINEAR = "linear_attention"
_OLD_KINDS = {"mamba": LINEAR, "attention": FULL}


def activation(keys: Keys, names: str, default: str) -> str:
    return keys.choice(names, default, ACTIVATIONS + COMPOSITE_ACTIVATIONS)


def head_size(keys: Keys, hidden: int, heads: int) -> int:
    return keys.quotient(hidden, heads, "the heads must divide the hidden size")


def rope_number(keys: Keys, names: str, default: float) -> float:
    """transformers 5 moved these keys into `rope_parameters`."""
    return keys.part("rope_parameters").number(names, keys.number(names, default)) or default


def rotary_fraction(keys: Keys, default: float) -> float:
    return rope_number(keys, "partial_rotary_factor", default)


def layer_kinds(
    keys: Keys, layers: int, usual: Callable[[int], str], known: tuple[str, ...], names: str = "layer_types"
) -> list[str]:
    """Each block's kind: by the config's list, or else by the family's pattern."""
    kinds = [_OLD_KINDS.get(kind, kind) for kind in keys.items(names, str)]
    name = names.split()[0]
    if unknown := set(kinds) - set(known):
        keys.refuse(f"{name} has {min(unknown)!r:.60}", f"Use {' or '.join(known)}.")
    if kinds and len(kinds) != layers:
        keys.refuse(f"{name} names {len(kinds)} layers of {layers}", f"Name every layer, or remove {name}.")
    return kinds or [usual(index) for index in range(layers)]


def windows(
    keys: Keys, layers: int, window: int | None, slides: Callable[[int], bool], local: str = "sliding_attention"
) -> tuple[int | None, ...]:
    """Each block's window: by `layer_types`, or else by the family's pattern."""
    kinds = layer_kinds(keys, layers, lambda index: local if slides(index) else FULL, (FULL, local))
    return tuple(window if kind == local else None for kind in kinds) if window and local in kinds else ()


def refuse_cross_attention(keys: Keys) -> None:
    if keys.flag("add_cross_attention"):
        keys.refuse(
            "add_cross_attention needs an encoder, which the config lacks", "Profile the whole as file.py:factory."
        )
