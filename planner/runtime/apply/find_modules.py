"""Finding a graph's layers and split matmuls in the PyTorch module that it describes."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torch import nn

from planner.errors import PlannerError
from planner.model.graph import Layer, Model, Split

# A traced operator is named for its module. For a graph that was read from a config, these are transformers' names.
_COLUMN = re.compile(
    r"(^|\.)([qkv]_proj|gate_proj|up_proj|fc1|query|key|value|intermediate\.dense|query_key_value|dense_h_to_4h)$"
)
_ROW = re.compile(r"(^|\.)(o_proj|out_proj|down_proj|fc2|output\.dense|(self_attn|attention)\.dense|dense_4h_to_h)$")
_HEAD_NORM = re.compile(r"\.[qk]_(layer)?norm$")
_INPUT = re.compile(r"embed(?!_out)|\bwte\b|\bwpe\b|project_in|_tower|visual|vision_model|projector")


def is_traced(layer: Layer) -> bool:
    return layer.body.ops[0].saved_bytes is not None


def blocks_of(module: nn.Module, graph: Model) -> list[tuple[str, nn.Module]]:
    """Each block's path and module. The path may differ from the graph's by a wrapper, or by a missing head."""
    paths = [layer.module for layer in graph.layers if layer.role == "block"]
    known = dict(module.named_modules(remove_duplicate=False))
    for dropped in ("", paths[0].partition(".")[0] + "."):
        tails = [path.removeprefix(dropped) for path in paths]
        for prefix in sorted(
            (path.removesuffix(tails[0]) for path in known if f".{path}".endswith(f".{tails[0]}")), key=len
        ):
            if all(prefix + tail in known for tail in tails):
                return [(prefix + tail, known[prefix + tail]) for tail in tails]
    missing = next(path for path in paths if path not in known)
    message = f"The plan is for {graph.name}, but this {type(module).__name__} has no module '{missing}'."
    raise PlannerError("wrong_model", message, "Pass the model that was planned, or plan this one as file.py:factory.")


def split_modules(block: nn.Module, layer: Layer) -> Iterator[tuple[str, Split]]:
    """Its column and row linear layers, and as "local" the norms that act on single heads between them."""
    if is_traced(layer):
        yield from ((op.name, op.split) for op in layer.body.ops if op.split != "none" and op.parameters)
        return
    kinds: tuple[tuple[re.Pattern[str], Split], ...] = ((_COLUMN, "column"), (_ROW, "row"), (_HEAD_NORM, "local"))
    for name, _ in block.named_modules():
        yield from ((name, split) for pattern, split in kinds if pattern.search(name))


def end_parameters(module: nn.Module, graph: Model, blocks: list[nn.Module]) -> tuple[list[nn.Parameter], ...]:
    """The parameters of the input layers, and those of the head. A tied one is in both."""
    inside = {id(parameter) for block in blocks for parameter in block.parameters()}
    named = [(name, each) for name, each in module.named_parameters(remove_duplicate=False) if id(each) not in inside]
    if not is_traced(graph.layers[0]):
        first = [each for name, each in named if _INPUT.search(name)]
        last = [each for name, each in named if not _INPUT.search(name)]
        return _distinct(first), _distinct(last)

    def used(role: str) -> list[nn.Parameter]:
        ops = (op for layer in graph.layers if layer.role == role for op in layer.body.ops)
        paths = [f".{op.name}." for op in ops if op.parameters or op.tied_parameters]
        return _distinct(
            [
                each
                for name, each in named
                if any(
                    f".{name}.".endswith(path) or f".{name}".rpartition(".")[0].endswith(path[:-1]) for path in paths
                )
            ]
        )

    first, last = used("input"), used("head")
    placed = {id(each) for each in (*first, *last)}
    return _distinct(first + [each for _, each in named if id(each) not in placed]), last


def _distinct(parameters: list[nn.Parameter]) -> list[nn.Parameter]:
    return list({id(each): each for each in parameters}.values())
