"""A plan's gradient exchange: DDP's buckets and hooks, and replicas that train apart and meet now and then."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from planner.plan.layout import Layout
from planner.plan.lossy import POWERSGD_RANK, POWERSGD_WARMUP_STEPS

OUTER_RATE, OUTER_MOMENTUM = 0.7, 0.9  # of DiLoCo's Nesterov step, as in torchtitan's fault-tolerance experiment
PACKED_ELEMENTS = 2**26  # weights that are averaged in one call, which bounds the copy that this takes
_HOOKS = {"fp16": default_hooks.fp16_compress_hook, "bf16": default_hooks.bf16_compress_hook}


def bucket_options(layout: Layout) -> dict[str, Any]:
    if layout.buckets:
        return {"bucket_cap_mb_list": layout.bucket_caps_mib}
    return {"bucket_cap_mb": max(round(layout.bucket_mib), 1) if layout.bucket_mib else None}


def compress(model: DistributedDataParallel, compression: str) -> None:
    if compression == "powersgd":
        state = powerSGD_hook.PowerSGDState(model.process_group, POWERSGD_RANK, POWERSGD_WARMUP_STEPS)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif compression != "none":
        model.register_comm_hook(model.process_group, _HOOKS[compression])


class Averager:
    """Local SGD averages the copies' weights. DiLoCo takes their mean change as the gradient of an outer step."""

    def __init__(self, parameters: Iterable[nn.Parameter], layout: Layout, group: dist.ProcessGroup) -> None:
        self._parameters = [each for each in parameters if each.requires_grad]
        self._period, self._group, self._steps_apart = layout.sync_period, group, 0
        self._common = [each.clone() for each in self._weights()] if layout.sync == "diloco" else []
        if self._common:
            self._outer = torch.optim.SGD(self._common, OUTER_RATE, OUTER_MOMENTUM, nesterov=True, foreach=False)

    def _weights(self) -> list[Tensor]:
        with torch.no_grad():
            return [(each.to_local() if isinstance(each, DTensor) else each).detach() for each in self._parameters]

    def before_step(self) -> None:
        if self._steps_apart == self._period:
            self.synchronise()
        self._steps_apart += 1

    def synchronise(self) -> None:
        if not self._steps_apart:
            return
        self._steps_apart, weights, pack = 0, self._weights(), list[Tensor]()
        for each in weights:
            pack.append(each)
            if each is weights[-1] or sum(map(Tensor.numel, pack)) >= PACKED_ELEMENTS:
                self._average(pack)
                pack = []
        if not self._common:
            return
        for common, each in zip(self._common, weights, strict=True):
            common.grad = each.neg_().add_(common)  # in the weight's own memory, which is written again below
        self._outer.step()
        for common, each in zip(self._common, weights, strict=True):
            common.grad = None
            each.copy_(common)

    def _average(self, weights: list[Tensor]) -> None:
        packed = torch.cat([each.reshape(-1) for each in weights]).div_(self._group.size())
        dist.all_reduce(packed, group=self._group)
        for each, mean in zip(weights, packed.split([each.numel() for each in weights]), strict=True):  # type: ignore[no-untyped-call]
            each.copy_(mean.view_as(each))
