"""Timing the local device and each collective, on every rank at once, as they run in training."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from planner.runtime.devices import medians, now, product_of
from planner.runtime.verify.launch import launched_ranks, run_on_ranks, usable_gpus

OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")
SIZES_BYTES = {"cuda": [4**power for power in range(6, 15)], "cpu": [4**power for power in range(6, 13)]}
LONG_CALL_S = 0.25  # no larger size is tried after one that takes so long
REPEATS = 5
MATMUL_SIZES = {"cuda": (2048, 4096, 8192), "cpu": (256, 512, 1024)}
COPY_BYTES = {"cuda": 2**29, "cpu": 2**28}  # beyond any cache
_ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in PyTorch 2.13
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Timings(NamedTuple):
    op: str
    ranks: int
    nodes: int
    sizes_bytes: tuple[float, ...]  # of the whole buffer, as nccl-tests counts it
    times_s: tuple[float, ...]


@dataclass(frozen=True)
class ProbeReading:
    """What one rank measured."""

    product: str
    memory_gib: float
    host_memory_gib: float
    ranks_per_node: int
    sms: int
    capability: tuple[int, int]
    bf16: bool
    half_tflops: float
    fp32_tflops: float
    memory_bytes_s: float  # read and written
    collectives: list[Timings]


def probe_ranks(timeout_s: float) -> list[ProbeReading]:
    """On the ranks that torchrun started, or else on one for each local GPU."""
    return run_on_ranks(_probe, launched_ranks() or max(usable_gpus(), 1), timeout_s)


def _probe(device: torch.device) -> ProbeReading:
    is_gpu, ranks = device.type == "cuda", dist.get_world_size()
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    bf16 = not is_gpu or torch.cuda.is_bf16_supported(including_emulation=False)
    return ProbeReading(
        *product_of(device),
        product_of(torch.device("cpu"))[1],
        per_node,
        torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else torch.get_num_threads(),
        torch.cuda.get_device_capability(device) if is_gpu else (0, 0),
        bf16,
        _matmul_tflops(device, torch.bfloat16 if bf16 else torch.float16),
        _matmul_tflops(device, torch.float32),
        _memory_bytes_s(device),
        list(_collectives(device, per_node)),
    )


def _time_s(device: torch.device, work: Callable[[], object]) -> float:
    """On a GPU several calls run back to back, so that their launches are hidden."""
    calls = 8 if device.type == "cuda" else 1

    def trial() -> tuple[float]:
        start = now(device)
        for _ in range(calls):
            work()
        return ((now(device) - start) / calls,)

    dist.barrier()
    return medians(trial)[0]


def _matmul_tflops(device: torch.device, dtype: torch.dtype) -> float:
    def tflops(size: int) -> float:
        left, right = torch.randn(2, size, size, device=device).to(dtype)
        return 2 * size**3 / _time_s(device, lambda: left @ right.T) / 1e12

    return max(map(tflops, MATMUL_SIZES[device.type]))


def _memory_bytes_s(device: torch.device) -> float:
    source, target = torch.ones(2, COPY_BYTES[device.type] // 8, device=device)
    return COPY_BYTES[device.type] / _time_s(device, lambda: torch.neg(source, out=target))


def _collectives(device: torch.device, per_node: int) -> Iterator[Timings]:
    """Inside all nodes at once, and then over all ranks."""
    ranks, per_nodes = dist.get_world_size(), torch.tensor([per_node, -per_node], device=device)
    dist.all_reduce(per_nodes, dist.ReduceOp.MAX)
    if per_nodes.sum():
        return  # unequal nodes, which the caller refuses
    for size in sorted({per_node, ranks} - {1}):
        group = dist.new_subgroups(size)[0]  # type: ignore[no-untyped-call]
        for op in OPS if per_node in (1, size) else OPS[:-1]:  # that ring of sends would mix two kinds of link
            yield Timings(op, size, size // per_node, *zip(*_sweep(op, group, device), strict=True))


def _sweep(op: str, group: dist.ProcessGroup, device: torch.device) -> Iterator[tuple[float, float]]:
    """Every rank must make the same calls, so they agree on each time: the slowest rank's."""
    for size_bytes in SIZES_BYTES[device.type]:
        buffers = torch.zeros(2, group.size(), max(size_bytes // 4 // group.size(), 1), device=device)
        calls = 10 if device.type == "cuda" else 1
        times = []
        for _ in range(1 + REPEATS):
            dist.barrier()
            start = now(device)
            for _ in range(calls):
                _issue(op, buffers[0], buffers[1], group)
            times.append((now(device) - start) / calls)
        slowest = torch.tensor(times[1:], device=device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        yield buffers[0].nbytes, (time_s := float(slowest.median()))
        if time_s > LONG_CALL_S:
            return


def _issue(op: str, sent: Tensor, received: Tensor, group: dist.ProcessGroup) -> None:
    """Both buffers have a row for each rank."""
    if op == "all_reduce":
        dist.all_reduce(sent, group=group)
    elif op == "all_gather":
        _ALL_GATHER(received.view(-1), sent[0], group)
    elif op == "reduce_scatter":
        _REDUCE_SCATTER(received[0], sent.view(-1), group=group)
    elif op == "all_to_all":
        dist.all_to_all_single(received, sent, group=group)
    else:
        ring = [
            dist.P2POp(call, buffer, group=group, group_peer=(group.rank() + step) % group.size())
            for call, buffer, step in ((dist.irecv, received, -1), (dist.isend, sent, 1))
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
