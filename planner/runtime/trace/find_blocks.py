"""Where a recorded model can be cut: its repeated blocks, and what crosses between them."""

from __future__ import annotations

from collections import Counter
from itertools import accumulate, pairwise

from torch import nn

from planner.runtime.trace.group_ops import KINDS
from planner.runtime.trace.recorder import Call, Origin, Recording, Value

_ANY_SHAPE = ("relu", "gelu", "dropout", "tanh", "sigmoid")  # a stage can run them on a skipped block's stand-in


def find_blocks(recording: Recording) -> list[Call]:
    """The repeated modules; failing that, every module with weights of its own; failing that, the whole model."""
    return _repeated(recording.root, recording) or _leaves(recording.root) or [recording.root]


def _parameters(call: Call) -> int:
    """Without lookup tables, which would outweigh the blocks of a small stack."""
    modules = (
        each
        for each in call.module.modules()
        if not isinstance(each, nn.Embedding | nn.EmbeddingBag) and call.end > call.start
    )
    return sum(parameter.numel() for each in modules for parameter in each.parameters(recurse=False))


def _has_sum(recording: Recording, call: Call, outside: list[Call]) -> bool:
    """Whether it adds two activations, as a residual block does, outside the given calls."""
    return any(
        event.name == "add"
        and sum(read.value.is_activation for read in event.reads) == 2
        and not any(each.start <= event.index < each.end for each in outside)
        for event in recording.events[call.start : call.end]
    )


def _repeated(call: Call, recording: Recording) -> list[Call]:
    composites = [child for child in call.children if (child.children or child.twin) and _parameters(child)]
    classes = Counter(type(child.module) for child in composites)
    blocks = []
    for child in composites:
        if child.twin:
            blocks += [child] * (child.twin in blocks)
            continue
        inner = _repeated(child, recording)
        holder = recording.root.module.get_submodule(child.path.rpartition(".")[0])
        is_listed = isinstance(holder, nn.ModuleList) and len({type(each) for each in holder}) == 1
        if not (is_listed or classes[type(child.module)] > 1) or _is_stack(child, inner, recording):
            blocks += inner
        else:
            blocks.append(child)
    return blocks


def _is_stack(call: Call, inner: list[Call], recording: Recording) -> bool:
    """A ResNet's stage is a stack of blocks. A block is no stack of its convolutions, nor of its experts."""
    if 2 * sum(map(_parameters, inner)) < _parameters(call):
        return False
    return not _has_sum(recording, call, inner) or all(_has_sum(recording, each, []) for each in inner)


def _leaves(call: Call) -> list[Call]:
    return [leaf for child in call.children if _parameters(child) for leaf in _leaves(child) or [child]]


def _spans(recording: Recording) -> list[tuple[Value, int, int]]:
    """Each activation, with the operator that writes it and the last that reads it."""
    values = (write.value for event in recording.events for write in event.writes)
    return [(value, value.writer.index, value.readers[-1].index) for value in values if value.writer and value.readers]


def crossing_bytes(recording: Recording) -> list[float]:
    """For each position among the events, the activations that are written before it and read from it on."""
    changes = [0.0] * (len(recording.events) + 1)
    for value, written, last_read in _spans(recording):
        changes[written + 1] += value.size_bytes
        changes[last_read + 1] -= value.size_bytes
    return list(accumulate(changes))


def is_chain(recording: Recording, blocks: list[Call]) -> bool:
    """Whether a stage needs nothing from earlier weights but its first block's first argument."""
    if len({block.path for block in blocks}) < len(blocks):
        return False
    learned = [span for span in _spans(recording) if Origin.WEIGHT in span[0].origin]
    for before, after in pairwise(blocks):
        crossing = [value for value, written, last_read in learned if written < after.start <= last_read]
        between = recording.events[before.end : after.start]
        if any(KINDS.get(event.name, event.name) not in _ANY_SHAPE for event in between):
            return False
        if crossing != [after.taken] or crossing[0].readers[-1].index >= after.end:
            return False
    users: dict[str, set[int]] = {}
    owner = {index: number for number, block in enumerate(blocks) for index in range(block.start, block.end)}
    for event in recording.events:
        for read in event.reads:
            users.setdefault(read.value.parameter, set()).add(owner.get(event.index, -1))
    return all(len(numbers) == 1 for name, numbers in users.items() if name)
