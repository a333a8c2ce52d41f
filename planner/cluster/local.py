"""This machine, as nvidia-smi describes it."""

from __future__ import annotations

import os
import re
import subprocess
from typing import Any

from planner.cluster.device import builtin_devices, load_device
from planner.cluster.nvidia_smi import read_node
from planner.errors import PlannerError

_INSTEAD = "Name the devices instead, as in --cluster 4xrtx-4090."


def _nvidia_smi(*arguments: str) -> str:
    try:
        done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired):
        raise PlannerError("no_devices", "--cluster local needs nvidia-smi, which did not run.", _INSTEAD) from None
    if done.returncode:
        cause = " ".join((done.stderr or done.stdout).split())[:200]
        raise PlannerError("no_devices", f"nvidia-smi failed: {cause}", _INSTEAD)
    return done.stdout


def device_for(product: str, memory_gib: float | None = None) -> str | None:
    """The built-in device for a driver's product name, such as `NVIDIA A100-SXM4-80GB`."""
    words = set(re.split(r"[^a-z0-9]+", re.sub(r"sxm\d", "sxm", product.lower())))
    optional = re.compile(r"sxm|gcd|\d+gb|hbm2e")
    matches = [
        load_device(name)
        for name in builtin_devices()
        if {part for part in name.split("-") if not optional.fullmatch(part)} <= words
        and ("pcie" in words) <= (load_device(name).intra_node == "pcie")
        and {"nvl", "laptop", "ada", "3e"} & words <= set(name.split("-"))
    ]
    if memory_gib:
        matches = [device for device in matches if abs(device.memory_gib / memory_gib - 1) < 0.15]

    def likeness(name: str) -> tuple[int, bool]:
        return len(words & set(name.split("-"))), "hbm2e" not in name

    return max((device.name for device in matches), key=likeness, default=None)


def _link_keys(devices: int) -> dict[str, Any]:
    """Containers and WSL often refuse the matrix. The device's usual link is then assumed."""
    try:
        node = read_node(_nvidia_smi("topo", "-m"), "nvidia-smi topo -m")
    except PlannerError:
        return {}
    return node.cluster_keys() if node and node.devices == devices else {}


def local_keys() -> dict[str, Any]:
    listing = _nvidia_smi("--query-gpu=name,memory.total", "--format=csv,noheader,nounits")
    cards = re.findall(r"^(.+),\s*(\d+)(?: MiB)?\s*$", listing, re.MULTILINE)
    if not cards:
        raise PlannerError("no_devices", "nvidia-smi lists no device.", _INSTEAD)
    if len(products := sorted({name for name, _ in cards})) > 1:
        raise PlannerError("no_devices", f"This machine mixes devices: {', '.join(products)}.", _INSTEAD)
    memory_gib = min(int(mib) for _, mib in cards) / 1024
    if not (name := device_for(products[0], memory_gib)):
        message = f"'{products[0]}' with {memory_gib:.0f} GiB is not a built-in device."
        raise PlannerError("unknown_device", message, "Describe it in a cluster file's [device] table.")
    return _link_keys(len(cards)) | {
        "name": "local",
        "device": {"name": name, "memory_gib": memory_gib},
        "devices_per_node": len(cards),
        "host_memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30),
    }
