"""Cluster files as a person would write them: built-in devices by name, and no key that only repeats a default."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from planner.cluster.device import Device, builtin_devices, load_device
from planner.cluster.spec import Cluster
from planner.files import FORMAT, to_json, write_text

_ALWAYS = ("name", "device", "nodes", "devices_per_node", "host_memory_gib", "intra_node", "nics_per_node", "nic_gbps",
           "fabric")  # fmt: skip


def _device_keys(device: Device) -> str | dict[str, Any]:
    builtin = load_device(device.name).model_dump() if device.name in builtin_devices() else {}
    if device.fp8_tflops is None and builtin.get("fp8_tflops"):  # TOML cannot say so, except by a whole table
        builtin = {}
    own = {key: value for key, value in device.model_dump(exclude_none=True).items() if builtin.get(key) != value}
    return {"name": device.name} | own if own else device.name


def cluster_keys(cluster: Cluster) -> dict[str, Any]:
    keys: dict[str, Any] = {"format": FORMAT} | {key: getattr(cluster, key) for key in _ALWAYS}
    keys |= cluster.model_dump(mode="json", exclude_defaults=True, exclude={"source", "calibration"})
    if calibration := cluster.calibration.model_dump(exclude_defaults=True):
        keys["calibration"] = calibration
    if cluster.nodes_per_site:
        keys["wan_latency_ms"] = cluster.wan_latency_ms
    for group, written in zip(cluster.groups, keys.get("groups", ()), strict=True):
        written |= {"device": _device_keys(group.device)} if group.device else {}
    return keys | {"device": _device_keys(cluster.device)}


def cluster_text(cluster: Cluster, suffix: str = ".toml") -> str:
    """TOML or YAML by the suffix, else JSON: the rule by which files are read."""
    if suffix.lower() == ".toml":
        import tomli_w

        return tomli_w.dumps(cluster_keys(cluster))
    if suffix.lower() in (".yaml", ".yml"):
        from planner.yaml_text import to_yaml

        return to_yaml(cluster_keys(cluster))
    return to_json(cluster_keys(cluster))


def save_cluster(cluster: Cluster, path: Path) -> None:
    write_text(path, cluster_text(cluster, path.suffix))
