"""The activations that each block really leaves for the backward pass, held against those that the plan priced."""

import json
import weakref
from itertools import permutations

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

TOLERANCE = 0.1  # a tiny block has a large share of statistics, one number a token, which no plan counts


def storages(tensors):
    return [each.untyped_storage() for each in tree_leaves(tensors) if isinstance(each, torch.Tensor)]


class Allocations(TorchDispatchMode):
    """The storages that were made under it and are still alive."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.alive = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if any(issubclass(each, dist.tensor.DTensor) for each in types):
            return NotImplemented
        given = storages((arguments, keywords))
        result = function(*arguments, **keywords or {})
        self.alive.update(each for each in storages(result) if each not in given)
        return result


def watch(case, number, block):
    """Notes what the block's first forward pass leaves alive. Its output stands in for its input, of the same size."""
    allocations = Allocations()

    def before(*_):
        allocations.__enter__()

    def after(*_):
        allocations.__exit__(None, None, None)
        (case.folder / f"held{number}.json").write_text(json.dumps(sum(each.nbytes() for each in allocations.alive)))
        for hook in hooks:
            hook.remove()

    hooks = [block.register_forward_pre_hook(before), block.register_forward_hook(after, prepend=True)]


def check_held(case, exact=("none", "selective", "full")):
    """Blocks of the kinds in `exact` hold what was priced. Of any two blocks, the one priced lower holds less."""
    found = []
    for number, (recompute, planned) in enumerate(case.held or ()):
        held = json.loads((case.folder / f"held{number}.json").read_text())
        print(f"    block {number}, recompute={recompute}: holds {held:,} bytes, priced as {planned:,.0f}", flush=True)
        assert recompute not in exact or abs(held - planned) <= TOLERANCE * held, f"block {number} is mispriced"
        found.append((planned, held))
    assert all(low[1] < high[1] for low, high in permutations(found, 2) if low[0] < high[0]), found
