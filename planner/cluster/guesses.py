"""The guesses about a cluster that a plan stands or falls with."""

from __future__ import annotations

from collections.abc import Iterator

from planner.cluster.spec import Cluster

NETWORK_KEYS = ("nics_per_node", "nic_gbps", "fabric")


def deciding_guesses(cluster: Cluster) -> Iterator[str]:
    """A sentence for each guess that may be off severalfold, and that this many devices depend on."""
    if "device" in cluster.assumed:
        yield f"the device is {cluster.device.name}. Every figure rests on that; if it is wrong, set cluster.device."
    keys = [f"cluster.{key}" for key in NETWORK_KEYS if key in cluster.assumed]
    if keys and cluster.devices > cluster.domain_devices:
        yield (
            f"the network is {cluster.fabric}, with {cluster.nics_per_node} × {cluster.nic_gbps:g} Gb/s a node. "
            f"The layout and its time rest on that; if it is wrong, set {', '.join(keys)}."
        )
    may_be_bridged = cluster.intra_node == "pcie" and cluster.device.scale_up_gb_s and not cluster.nvlink_domain
    if "intra_node" in cluster.assumed and may_be_bridged and cluster.devices_per_node > 1:
        yield "no NVLink bridge joins the devices. If one does, set cluster.nvlink_domain to the number that it joins."
