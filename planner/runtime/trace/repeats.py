"""Which blocks of a stack compute alike, so that a trace need not run them all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

# The first of a kind may differ from the rest in what it saves, as when all of them read one encoder's output.
TRACED_OF_A_KIND = 2
_PLACES = (
    "layer_id",
    "layer_number",
    "layer_num",
    "source_layer",
    "index",
    "idx",
)  # how the name of a block's place ends


def kinds_of_blocks(model: nn.Module) -> dict[nn.Module, Hashable]:
    """For each member of the outermost lists of modules, all that its code could take its course from."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    return {
        block: (id(stack), _settings(block), _listed(block, index, len(stack)))
        for stack in _stacks(model)
        for index, block in enumerate(stack)
        if any(True for _ in block.children()) and all(uses[id(each)] == 1 for each in block.parameters())
    }


def kind_of_call(args: Any, kwargs: Any) -> Hashable:
    """The same for a call's arguments. Masks and position tables are made once, and so are known by identity."""
    leaves, structure = tree_flatten((args, kwargs))
    return str(structure), tuple(map(_argument, leaves))


def _argument(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.requires_grad or (leaf.dim() == 4 and id(leaf))
    return "int" if type(leaf) is int else _plain(leaf)  # a whole number is the block's place


def _stacks(module: nn.Module) -> Iterator[nn.ModuleList]:
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from _stacks(child)


def _plain(value: Any) -> Hashable:
    """A fraction, such as a scale that grows with depth, changes no shape unless it is zero."""
    if isinstance(value, float):
        return value == 0
    return repr(value) if isinstance(value, int | str | list | tuple | None) else id(type(value))


def _settings(block: nn.Module) -> Hashable:
    return tuple(
        (
            path,
            id(type(module)),
            tuple((name, each.shape) for name, each in module.named_parameters(recurse=False)),
            tuple(
                (name, type(value).__name__ if name.endswith(_PLACES) else _plain(value))
                for name, value in vars(module).items()
            ),
        )
        for path, module in block.named_modules()
    )


def _listed(block: nn.Module, index: int, count: int) -> Hashable:
    """The block's entries in those lists of its config that have one for each block."""
    configs = {id(config): config for module in block.modules() if (config := vars(module).get("config"))}
    lists = (value for config in configs.values() for value in vars(config).values() if isinstance(value, list | tuple))
    entries = (each[index] for each in lists if len(each) == count)
    return tuple("its own place" if type(each) is int and each == index > 1 else _plain(each) for each in entries)
