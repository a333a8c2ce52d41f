"""The terminal view of a layer graph."""

from __future__ import annotations

from planner.model.graph import Body, Layer, Model
from planner.report import text
from planner.workflows.inputs.profile import Profiled, traced_note

_PREFIXES = (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3))


def _flops(flops: float) -> str:
    unit, scale = next((pair for pair in _PREFIXES if flops >= pair[1]), ("", 1))
    return f"{text.figure(flops / scale)} {unit}FLOP"


def _lengths(model: Model) -> str:
    if model.fixed_seq_len:
        return " The graph holds only at this length."
    return f" It has {model.max_seq_len:,} positions." if model.max_seq_len else ""


def show(profiled: Profiled) -> None:
    model, figures = profiled.model, profiled.figures
    alike: dict[Body, list[Layer]] = {}
    for layer in model.layers:
        alike.setdefault(layer.body, []).append(layer)
    blocks = text.counted(model.blocks, "block")
    text.paragraph(f"{model.name}: {model.parameters:,} parameters in {blocks}", bold=True)
    sample = f"One sequence of {profiled.seq_len:,} tokens" if profiled.seq_len else "One sample"
    for media in model.media:
        sample += f" and an image of {media.size:g} px" if media.kind == "image" else f" and {media.size:g} s of audio"
    flops = sum(figures[layer.body].forward_flops for layer in model.layers)
    saved = sum(figures[layer.body].saved_bytes for layer in model.layers)
    text.paragraph(f"{sample} takes {_flops(flops)} forward and saves {text.size(saved)} at 16 bits.{_lengths(model)}")
    if traced := traced_note(model):
        text.paragraph(traced)

    measured = next((body.measured[0] for body in alike if body.measured), None)
    header = ["layer", "count", "parameters", "forward", "saved", "across the cut", "split matmuls"]
    rows = [
        [
            layers[0].name,
            str(len(layers)),
            f"{body.parameters:,}" + (" (tied)" if any(op.tied_parameters for op in body.ops) else ""),
            _flops(figures[body].forward_flops),
            text.size(figures[body].saved_bytes),
            text.size(figures[body].output_bytes),
            "{} of {}".format(*_split_matmuls(body)),
            *([_times(body)] if measured else []),
        ]
        for body, layers in alike.items()
    ]
    text.heading("Distinct layers, each per sample, as the model's own PyTorch code runs them")
    text.table([*header, *(["forward + backward"] if measured else [])], rows, right=range(1, 8))
    if measured:
        text.paragraph(f"Times are for a batch of {measured.micro_batch} in {measured.precision} on {measured.device}.")


def _split_matmuls(body: Body) -> tuple[int, int]:
    matmuls = [op for op in body.ops if op.kind in ("matmul", "conv")]
    return sum(op.parts for op in matmuls if op.split != "none"), sum(op.parts for op in matmuls)


def _times(body: Body) -> str:
    return next((f"{text.seconds(x.forward_s)} + {text.seconds(x.backward_s)}" for x in body.measured), "roofline")
