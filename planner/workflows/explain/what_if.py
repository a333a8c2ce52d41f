"""The changes of the inputs that `explain` tries, as keys for --set."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from planner.cluster.device import Device
from planner.cluster.spec import Cluster
from planner.workflows.inputs.resolve import Inputs


class Doubling(NamedTuple):
    kind: str
    text: str
    settings: dict[str, Any]


def doublings(inputs: Inputs) -> Iterator[Doubling]:
    """Only of what the job uses: a network is no use to one node."""
    cluster = inputs.cluster
    if cluster.devices > cluster.domain_devices:
        yield Doubling("network", "twice the network bandwidth", _faster_network(cluster))
    if cluster.domain_devices > 1 and cluster.devices > 1:
        yield Doubling("intra_node", "twice the bandwidth inside a node", _faster_nodes(cluster))
    memory = {f"{key}.memory_gib": 2 * device.memory_gib for key, device in _devices(cluster).items()}
    yield Doubling("memory", "twice the device memory", memory)
    yield Doubling("batch", "twice the batch", {"job.global_batch": 2 * inputs.global_batch})


def _devices(cluster: Cluster) -> dict[str, Device]:
    own = {f"cluster.groups.{i}.device": group.device for i, group in enumerate(cluster.groups) if group.device}
    return own if own and len(own) == len(cluster.groups) else {"cluster.device": cluster.device, **own}


def _faster_network(cluster: Cluster) -> dict[str, Any]:
    """The uplinks follow the NICs, since their speed is given as a ratio."""
    speeds = {"nic_gbps": cluster.nic_gbps, "wan_gbps": cluster.wan_gbps}
    speeds |= {f"groups.{index}.nic_gbps": group.nic_gbps for index, group in enumerate(cluster.groups)}
    kept = {"cluster.fabric": cluster.fabric} if "fabric" in cluster.assumed else {}  # or the speed would decide it
    return {f"cluster.{key}": 2 * gbps for key, gbps in speeds.items() if gbps} | kept


def _faster_nodes(cluster: Cluster) -> dict[str, Any]:
    if cluster.intra_node_gb_s:
        return {"cluster.intra_node_gb_s": 2 * cluster.intra_node_gb_s}
    links = {group.intra_node or cluster.intra_node for group in cluster.groups} or {cluster.intra_node}
    in_use = {"host_gb_s": "pcie" in links, "scale_up_gb_s": links - {"pcie"} or cluster.nvlink_domain}
    names = [name for name, used in in_use.items() if used]
    rates = {f"{key}.{name}": getattr(device, name) for key, device in _devices(cluster).items() for name in names}
    return {key: 2 * gb_s for key, gb_s in rates.items() if gb_s}
