"""From two traces at different sequence lengths to one graph for all lengths, where sizes are linear in the length."""

from __future__ import annotations

from dataclasses import replace

from planner.model.graph import Body, Extent, Layer, Op

SLACK = 0.02  # of a size: a loss over all positions but one is linear enough


class NotLinear(Exception):
    pass


def for_any_length(layers: list[Layer], others: list[Layer], lengths: tuple[int, int]) -> list[Layer]:
    """Raises NotLinear if the two differ in more than that."""
    if [len(layer.body.ops) for layer in layers] != [len(layer.body.ops) for layer in others]:
        raise NotLinear
    pairs = [(layer.body, other.body) for layer, other in zip(layers, others, strict=True)]
    bodies = {pair: _body(*pair, lengths) for pair in set(pairs)}
    return [replace(layer, body=bodies[pair]) for layer, pair in zip(layers, pairs, strict=True)]


def _line(size: float, other: float, lengths: tuple[int, int]) -> Extent:
    slope = (size - other) / (lengths[0] - lengths[1])
    fixed = size - slope * lengths[0]
    if slope < 0 or fixed < -SLACK * size - 2 * slope:  # as when it grows with the length's square
        raise NotLinear
    if fixed <= 1e-9 * size:
        return Extent(per_token=float(f"{size / lengths[0]:.9g}"))
    return Extent(float(f"{slope:.9g}"), float(f"{fixed:.9g}"))


def _body(body: Body, other: Body, lengths: tuple[int, int]) -> Body:
    ops = tuple(_op(op, twin, lengths) for op, twin in zip(body.ops, other.ops, strict=True))
    return Body(ops, _line(body.output.fixed, other.output.fixed, lengths))


def _op(op: Op, other: Op, lengths: tuple[int, int]) -> Op:
    same_widths = (op.width_in, op.width_out) == (other.width_in, other.width_out)
    if op.kind != other.kind or (op.kind in ("matmul", "conv", "attention", "loss") and not same_widths):
        raise NotLinear
    rows = other.rows.fixed * (other.width_in + other.width_out) / (op.width_in + op.width_out)
    if op.attention and other.attention:
        keys = _line(op.attention.keys.fixed, other.attention.keys.fixed, lengths)
        op = replace(op, attention=replace(op.attention, keys=keys))
    return replace(op, rows=_line(op.rows.fixed, rows, lengths))
