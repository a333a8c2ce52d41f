"""The collectives that a rank really issues, counted and held against those that the plan priced."""

from collections import Counter

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

TOLERANCE = 0.02
OPERATIONS = {"allgather": "all_gather", "reducescatter": "reduce_scatter", "allreduce": "all_reduce"}
OPERATIONS |= {"alltoall": "all_to_all"}
SCALARS_BYTES = 64  # smaller calls carry losses, norms and counts, which no plan lists


def size_bytes(tensors):
    return sum(each.numel() * each.element_size() for each in tree_leaves(tensors) if isinstance(each, torch.Tensor))


class Traffic(TorchDispatchMode):
    """Calls and bytes by operation. A gather or a scatter has the bytes of the whole tensor, as in a plan."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.calls = Counter()
        self.bytes = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if any(issubclass(each, dist.tensor.DTensor) for each in types):
            return NotImplemented  # so that the collectives inside it come here
        result = function(*arguments, **keywords or {})
        name = function.name().replace("_", "")
        operation = next((ours for theirs, ours in OPERATIONS.items() if theirs in name), None)
        if operation and name.startswith("c10d"):
            whole_bytes = max(map(size_bytes, (*arguments, result)))
            if whole_bytes > SCALARS_BYTES and ranks_of(arguments) > 1:
                self.calls[operation] += 1
                self.bytes[operation] += whole_bytes
        elif name.startswith("cplib::flexcpallgather"):  # one operator hides a call for the keys and one for the values
            operation = "reduce_scatter" if "backward" in name else "all_gather"
            self.calls[operation] += 2
            self.bytes[operation] += max(size_bytes(arguments), size_bytes(result))
        return result


def ranks_of(arguments):
    for argument in reversed(arguments):
        if isinstance(argument, str):
            return dist.distributed_c10d._resolve_process_group(argument).size()
        if isinstance(argument, dist.ProcessGroup):
            return argument.size()
        if isinstance(argument, torch.ScriptObject) and "ProcessGroup" in argument._type().name():
            return dist.ProcessGroup.unbox(argument).size()
    raise AssertionError(f"no process group among {arguments}")


def compare(planned, issued):
    """`planned` lists (operation, ranks, calls, bytes of each). Each operation's bytes must agree within 2% of all."""
    priced = Counter()
    calls = Counter()
    for operation, ranks, times, each_bytes in planned:
        if ranks > 1:
            priced[operation] += times * each_bytes
            calls[operation] += times
    rows = [
        f"{name}: {issued['calls'].get(name, 0)} calls of {issued['bytes'].get(name, 0):,} bytes in all, "
        f"priced as {calls[name]:g} of {priced[name]:,.0f}"
        for name in sorted({*priced, *issued["bytes"]})
    ]
    print("".join(f"    {row}\n" for row in rows), end="", flush=True)
    whole_bytes = sum(issued["bytes"].values())
    error = sum(abs(priced[name] - issued["bytes"].get(name, 0)) for name in {*priced, *issued["bytes"]}) / whole_bytes
    assert error <= TOLERANCE, f"{error:.1%} of the bytes are priced wrongly"
