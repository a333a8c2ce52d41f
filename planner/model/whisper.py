"""The layers of a speech recogniser: an encoder over a window of sound, and a decoder over its transcript."""

from __future__ import annotations

from dataclasses import replace

from planner.model.blocks import block
from planner.model.dimensions import Architecture, Speech
from planner.model.graph import Body, Extent, Layer, Media, Op
from planner.model.parts import linear, norm, over

FRAMES_PER_S = 50  # after the second convolution has halved the spectrogram's 100
KERNEL = 3


def speech_layers(shape: Architecture, speech: Speech, embedding: list[Op]) -> list[Layer]:
    """All but the head. Shorter sound is padded to the window, and costs as much."""
    hidden = shape.hidden
    frames = Extent(fixed=speech.frames)
    media = Media("audio", speech.frames / FRAMES_PER_S, 0, "fixed")
    heard = Extent(fixed=speech.frames * hidden)
    both = replace(heard, per_token=hidden)
    stem = (
        *over(Extent(fixed=2 * speech.frames), _convolution("first", speech.mel_bins, hidden, stride=1)),
        *over(frames, _convolution("second", hidden, hidden, stride=2)),
        Op("frame_positions", "add", hidden, hidden, frames, parameters=speech.frames * hidden),
    )
    encoder_shape = replace(
        shape, heads=speech.heads, kv_heads=speech.heads, head_dim=hidden // speech.heads, ffn=speech.ffn, causal=False
    )
    encoder = [Body(over(frames, block(encoder_shape)), heard, media=media)] * shape.layers
    encoder[-1] = replace(encoder[-1], ops=encoder[-1].ops + over(frames, [norm(shape, "encoder_norm")]))

    ops = tuple(_across(op, frames) for op in block(shape, cross=True))
    decoder = [Body(ops, both)] * shape.decoder_layers
    decoder[0] = Body((*embedding, *(replace(op, shares_input=False) for op in ops)), both)
    decoder[-1] = replace(decoder[-1], output=Extent(per_token=hidden))
    blocks = (
        Layer(f"{name}.{index}", "block", body, f"model.{name}.layers.{index}")
        for name, stack in {"encoder": encoder, "decoder": decoder}.items()
        for index, body in enumerate(stack)
    )
    return [Layer("embedding", "input", Body(stem, heard, media=media)), *blocks]


def _convolution(name: str, channels: int, width: int, stride: int) -> list[Op]:
    conv = replace(linear(f"{name}_conv", KERNEL * channels, width, True), kind="conv", kernel_area=KERNEL / stride)
    return [conv, Op(f"{name}_activation", "gelu", width, width)]


def _across(op: Op, frames: Extent) -> Op:
    """Cross-attention's keys and values are of the encoder's frames."""
    if op.name == "cross_kv":
        return replace(op, rows=frames)
    if op.name == "cross_attention" and op.attention:
        return replace(op, attention=replace(op.attention, keys=frames))
    return op
