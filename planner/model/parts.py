"""The small operators that every kind of block is made of."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from planner.model.dimensions import COMPOSITE_ACTIVATIONS, Architecture
from planner.model.graph import Extent, Op, OpKind, Split

ONCE = Extent(fixed=1)  # a row per sample
_ACTIVATION_KINDS: dict[str, OpKind] = {"relu": "relu", "relu2": "relu2"}


def linear(name: str, width_in: int, width_out: int, bias: bool, split: Split = "none", parts: int = 1) -> Op:
    return Op(name, "matmul", width_in, width_out, split=split, parameters=(width_in + bias) * width_out, parts=parts)


def norm(shape: Architecture, name: str, width: int | None = None) -> Op:
    width = width or shape.hidden
    return Op(name, shape.norm, width, width, parameters=shape.norm_vectors * width)


def dropout(name: str, share: float, width: int, split: Split = "none") -> list[Op]:
    return [Op(name, "dropout", width, width, split=split)] if share else []


def weights(name: str, parameters: int) -> Op:
    """Parameters whose own work is nil."""
    return Op(name, "other", 1, 1, ONCE, parameters=parameters)


def activation_kind(name: str) -> OpKind:
    return _ACTIVATION_KINDS.get(name, "gelu_composite" if name in COMPOSITE_ACTIVATIONS else "gelu")


def sharing(op: Op) -> Op:
    return replace(op, shares_input=True)


def over(rows: Extent, ops: Iterable[Op]) -> tuple[Op, ...]:
    """The operators on these rows in place of tokens. The rows attend to each other."""
    return tuple(replace(op, rows=rows, attention=op.attention and replace(op.attention, keys=rows)) for op in ops)
