"""Counting the collectives that a rank really issues."""

from __future__ import annotations

from collections.abc import Iterable
from math import ceil, prod
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from planner.runtime.trace.fake_tensors import tensors_in

Traffic = dict[tuple[str, int], tuple[float, float]]  # (op, ranks) → (calls, bytes)

_OPS = {"allreduce": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter"}
_OPS |= {"alltoall": "all_to_all", "broadcast": "broadcast", "send": "send_recv"}


class CountingTraffic(TorchDispatchMode):
    """Bytes are those of the whole buffer, as nccl-tests counts them. A send counts for its sender."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.traffic: Traffic = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor goes first, and its collectives then come through here
        result = func(*args, **kwargs or {})
        if func.namespace in ("c10d", "_c10d_functional", "_c10d_functional_autograd"):
            spelt = func.overloadpacket.__name__.replace("_", "")
            if op := next((op for word, op in _OPS.items() if word in spelt), None):
                self._count(op, args, result)
        return result

    def _count(self, op: str, args: Any, result: Any) -> None:
        size_bytes = max(
            sum(each.numel() * each.element_size() for each in tensors_in(part)) for part in (*args, result)
        )
        ranks = _group_in(args).size()
        if op == "all_to_all" and isinstance(args[2], list) and sum(map(bool, args[2])) == 1:
            op = "send_recv"  # ring attention passes its keys on as an all-to-all with one receiver
        if ranks > 1:
            key = (op, 2 if op == "send_recv" else ranks)
            calls, total = self.traffic.get(key, (0, 0))
            self.traffic[key] = (calls + 1, total + size_bytes)


def padding_of(parameters: Iterable[torch.Tensor]) -> float:
    """The share by which FSDP's buffers outgrow the weights, where the ranks do not divide them."""
    whole = padded = 0.0
    for parameter in (each for each in parameters if isinstance(each, DTensor)):
        ways = [1] * parameter.dim()
        for ranks, placement in zip(parameter.device_mesh.shape, parameter.placements, strict=True):
            if (dimension := getattr(placement, "dim", None)) is not None:
                ways[dimension] *= ranks
        whole += parameter.numel()
        padded += prod(ceil(size / ranks) * ranks for size, ranks in zip(parameter.shape, ways, strict=True))
    return padded / whole - 1 if whole else 0


def _group_in(args: Any) -> Any:
    boxed = next((each for each in args if isinstance(each, torch.ScriptObject)), None)
    if boxed is not None:
        return dist.ProcessGroup.unbox(boxed)
    return dist.distributed_c10d._resolve_process_group(args[-1]) if isinstance(args[-1], str) else args[-1]  # type: ignore[attr-defined,arg-type]
