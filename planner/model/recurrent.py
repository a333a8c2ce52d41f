"""The operators of the recurrent layers that hybrids have in place of attention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from planner.model.dimensions import Architecture, Recurrent
from planner.model.graph import Op
from planner.model.parts import linear, sharing


def recurrent_mixer(shape: Architecture, layer: Recurrent) -> list[Op]:
    out = linear("mixer_out", layer.values, shape.hidden, layer.bias, "row")
    return [*_MIXERS[layer.kind](shape.hidden, layer), out]


def _convolution(layer: Recurrent) -> Op:
    width = 2 * layer.keys + layer.values
    parameters = width * (layer.conv_kernel + layer.conv_bias)
    return Op("mixer_conv", "causal_conv", width, width, split="local", parameters=parameters)


def _scan(layer: Recurrent, gates: int, parameters: int) -> Op:
    width_in = 2 * layer.keys + layer.values + gates
    return Op("scan", layer.kind, width_in, layer.values, split="local", parameters=parameters, scan=layer.scan)


def _gated_norm(layer: Recurrent, parameters: int) -> Op:
    return Op("mixer_gate", "gated_norm", 2 * layer.values, layer.values, split="local", parameters=parameters)


def _mamba2(hidden: int, layer: Recurrent) -> list[Op]:
    heads = layer.scan.heads
    return [
        linear("mixer_in", hidden, 2 * layer.keys + 2 * layer.values + heads, layer.bias, "column"),
        _convolution(layer),
        _scan(layer, gates=heads, parameters=3 * heads),  # the step's bias, the decay and the skip
        _gated_norm(layer, layer.values),
    ]


def _gated_delta_net(hidden: int, layer: Recurrent) -> list[Op]:
    heads = layer.scan.heads
    return [
        linear("mixer_in", hidden, 2 * (layer.keys + layer.values + heads), False, "column", parts=layer.parts),
        _convolution(layer),
        _scan(layer, gates=2 * heads, parameters=2 * heads),
        _gated_norm(layer, layer.scan.value_dim),
    ]


def _kimi_delta(hidden: int, layer: Recurrent) -> list[Op]:
    """The decay and the output's gate each come through a bottleneck of one head's width."""
    heads = layer.scan.heads
    rank = layer.scan.value_dim
    return [
        linear("mixer_in", hidden, 2 * layer.keys + layer.values + heads, False, "column", parts=4),
        _convolution(layer),
        sharing(linear("mixer_gates_down", hidden, 2 * rank, False, parts=2)),
        linear("mixer_decay_up", rank, layer.keys, False, "column"),
        linear("mixer_gate_up", rank, layer.values, False, "column"),
        _scan(layer, gates=layer.keys + heads, parameters=layer.keys + heads),
        _gated_norm(layer, rank),
    ]


def _lightning(hidden: int, layer: Recurrent) -> list[Op]:
    width = 2 * layer.keys + layer.values
    return [
        linear("mixer_in", hidden, width + layer.values, False, "column", parts=2),
        replace(_convolution(layer), name="mixer_activation", kind="gelu", parameters=0),
        _scan(layer, gates=0, parameters=0),
        _gated_norm(layer, layer.values),
    ]


_MIXERS: dict[str, Callable[[int, Recurrent], list[Op]]] = {
    "ssd": _mamba2,
    "delta_rule": _gated_delta_net,
    "channel_delta_rule": _kimi_delta,
    "linear_attention": _lightning,
}
