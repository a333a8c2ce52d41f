"""The local device, and timing on it."""

from __future__ import annotations

import os
from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch

MIN_TIMED_S = 0.2  # a short task is repeated for this long
MIN_REPEATS, MAX_REPEATS = 3, 50


def local_device() -> torch.device:
    """This rank's GPU, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def product_of(device: torch.device) -> tuple[str, float]:
    """Its name as the driver gives it, or "cpu", and its memory in GiB."""
    if device.type == "cpu":
        return "cpu", os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)[1] / 2**30


def usual_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def now(device: torch.device) -> float:
    """The clock, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter()


def medians(trial: Callable[[], tuple[float, ...]]) -> tuple[float, ...]:
    """The median of each time that `trial` returns, after one run to warm up."""
    trial()
    times: list[tuple[float, ...]] = []
    while len(times) < MIN_REPEATS or (len(times) < MAX_REPEATS and sum(map(sum, times)) < MIN_TIMED_S):
        times.append(trial())
    return tuple(map(median, zip(*times, strict=True)))
