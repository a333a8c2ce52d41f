"""The messages of PyTorch and NCCL when a device has no memory left."""

from __future__ import annotations

import re
from typing import NamedTuple

from planner.workflows.measurements.logs.log import NUMBER, number

MESSAGE = re.compile(r"(?:CUDA|HIP) out of memory|(?:Cuda failure \d* ?'|CUDA error: )out of memory")
LONGEST = 2000  # characters of one message, with what other ranks wrote into it
_SIZE = rf"({NUMBER}) (bytes|KiB|MiB|GiB)"
_GIB = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1}


class OutOfMemory(NamedTuple):
    needed_gib: float | None  # tensors, with the one that was refused: a lower bound on their peak
    capacity_gib: float | None
    others_gib: float  # held by other processes


def _sizes_gib(pattern: str, message: str) -> list[float]:
    return [number(size) * _GIB[unit] for size, unit in re.findall(pattern.replace("SIZE", _SIZE), message)]


def _read(message: str) -> OutOfMemory:
    tried = _sizes_gib("Tried to allocate SIZE", message)
    allocated = _sizes_gib("SIZE (?:already allocated|is allocated by PyTorch)", message)
    capacity = _sizes_gib("total capaci?ty of SIZE", message) or _sizes_gib("SIZE total capacity", message)
    processes = sorted(_sizes_gib(r"Process \d+ has SIZE", message))
    if "this process has" not in message and processes:  # in a container the job is one of those with a number
        own_gib = allocated[0] if allocated else processes[-1]
        processes.remove(next((size for size in processes if size >= own_gib), processes[-1]))
    needed_gib = tried[0] + allocated[0] if tried and allocated else None
    return OutOfMemory(needed_gib, capacity[0] if capacity else None, sum(processes))


def out_of_memory(text: str) -> OutOfMemory | None:
    """The failure of the rank that needed most, if any failed."""
    starts = [found.start() for found in MESSAGE.finditer(text)]
    ends = [*starts[1:], len(text)]
    messages = (text[start : min(end, start + LONGEST)] for start, end in zip(starts, ends, strict=False))
    return max(map(_read, messages), key=lambda each: each.needed_gib or 0, default=None)
