"""What transformers' code for a family saves for the backward pass, beyond what Llama's saves for the same operator."""

from __future__ import annotations

from dataclasses import replace

from planner.model.dimensions import COMPOSITE_ACTIVATIONS, Architecture
from planner.model.graph import Op

# Their norms keep one more tensor in fp32, where Llama's casts back to 16 bits first.
_WIDE_NORMS = ("gemma", "olmo", "gpt_oss", "t5", "mt5")


def with_eager_saves(shape: Architecture, op: Op) -> Op:
    return replace(op, eager_saved=float(extra)) if (extra := _extra(shape, op)) else op


def _extra(shape: Architecture, op: Op) -> float:
    """In 16-bit tensors of the operator's output's size. The tracer is the source of each."""
    family = shape.family
    if op.kind in ("rms_norm", "layer_norm"):
        return family.startswith(_WIDE_NORMS) and family != "olmoe"
    if op.kind == "glu":  # gpt-oss clamps both halves, and writes its activation out
        return 3 * (family == "gpt_oss" or shape.activation in COMPOSITE_ACTIVATIONS)
    if op.kind == "relu":  # with a dropout after it, the next matmul no longer holds its output
        return shape.mlp_dropout > 0
    if op.kind == "attention":  # Falcon repeats its keys and values for every head; Phi's output is copied into order
        return 2 * (1 - shape.kv_heads / shape.heads) if family == "falcon" else family in ("phi", "phi3")
    if op.name == "router" and shape.latent:  # DeepSeek routes in fp32
        return op.width_in / op.width_out
    # Routed rows are weighted and then put back in order; a gated shared expert's output is multiplied too.
    return op.kind == "combine" or (op.name == "shared_add" and bool(shape.experts and shape.experts.shared_gate))
