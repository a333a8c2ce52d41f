"""A cluster: groups of like nodes, and the tiers of links between them. Ranks fill the nodes in order."""

from __future__ import annotations

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from planner.cluster.device import Device, IntraNode
from planner.cluster.quantities import Count, GBPerS, Gbps, GiB, Milliseconds, Ratio
from planner.errors import PlannerError
from planner.files import Record, Source

MAX_DEVICES = 1_048_576

Fabric = Literal["infiniband", "roce", "efa", "slingshot", "omnipath", "tcp", "gpudirect-tcp"]
DeviceOrName = Annotated[Device, BeforeValidator(lambda value: value, json_schema_input_type=str | dict[str, Any])]

_SPELLINGS = {
    "ib": "infiniband", "rocev2": "roce", "ethernet": "tcp", "omni-path": "omnipath", "tcpx": "gpudirect-tcp",
    "tcpxo": "gpudirect-tcp", "rail-optimized": "rail-optimised", "infinity-fabric": "xgmi", "pci-e": "pcie",
}  # fmt: skip


def _choice(value: Any) -> Any:
    word = "-".join(value.lower().replace("_", " ").split()) if isinstance(value, str) else None
    return _SPELLINGS.get(word, word) if word else value


_AsTyped = BeforeValidator(_choice)


class Calibration(Record):
    """Fitted by `calibrate` or `cluster probe`. A scale multiplies a time or a size, so above 1 is worse."""

    compute_scale: float = Field(1, ge=0.01, le=100, description="the time of kernels")
    host_scale: float = Field(1, ge=0.01, le=100, description="the host's work to launch kernels")
    intra_node_scale: float = Field(1, ge=0.01, le=1000, description="time per byte inside a node")
    intra_node_latency_scale: float = Field(1, ge=0.01, le=1000, description="latency inside a node")
    network_scale: float = Field(1, ge=0.01, le=1000, description="time per byte between nodes")
    network_latency_scale: float = Field(1, ge=0.01, le=1000, description="latency between nodes")
    all_gather_scale: float = Field(1, ge=0.01, le=100, description="all-gather's time per byte, on any link")
    reduce_scatter_scale: float = Field(1, ge=0.01, le=100, description="reduce-scatter's; about 2 under gloo")
    all_to_all_scale: float = Field(1, ge=0.01, le=100, description="all-to-all's time per byte")
    send_recv_scale: float = Field(1, ge=0.01, le=100, description="a send's time per byte")
    memory_offset_gib: float = Field(0, ge=-64, le=64, description="added to each device's peak")
    activation_scale: float = Field(1, ge=0.1, le=100, description="the memory of activations and temporaries")
    state_scale: float = Field(1, ge=0.1, le=100, description="the memory of weights, gradients and the optimizer")
    logit_copies: float = Field(0, ge=0, le=100, description="more fp32 copies of the logits, which tp does not split")
    time_spread: float = Field(0, ge=0, le=2, description="the error that is left in a step; 0 if none was fitted")
    memory_spread: float = Field(0, ge=0, le=2, description="the error that is left in a peak; 0 if none was fitted")


class NodeGroup(Record):
    """Consecutive nodes that differ from the rest. An absent key has the cluster's value."""

    name: str = Field("", max_length=200)
    nodes: Count = Field(gt=0)
    device: DeviceOrName | None = None
    intra_node: Annotated[IntraNode, _AsTyped] | None = None
    nics_per_node: Count | None = Field(None, ge=0, le=4096)
    nic_gbps: Gbps | None = Field(None, ge=1e-3)
    host_memory_gib: GiB | None = Field(None, gt=0)
    price_per_device_hour: float | None = Field(None, ge=0)


class Switch(Record):
    """A line of Slurm's topology.conf. Both lists are Slurm host lists, such as `gpu[01-16]`."""

    name: str = Field(min_length=1)
    hosts: str = Field("", description="the hosts under a leaf switch")
    switches: str = Field("", description="the switches under a higher one")
    nvlink: bool = Field(False, description="the hosts share an NVLink domain, as a Slurm block does")


class Cluster(Record):
    """Only `device` is required. Link speeds are for one direction."""

    format: Literal[1] = 1
    name: str = Field("cluster", max_length=200, description="shown in reports")
    device: DeviceOrName = Field(description="a built-in name, or a table of figures")
    nodes: Count = Field(1, gt=0, description="hosts that the job uses")
    devices_per_node: Count = Field(8, gt=0, le=4096, description="devices that the job uses in each")
    installed_per_node: Count | None = Field(None, gt=0, le=4096, description="devices that a node holds, if more")
    host_memory_gib: GiB = Field(1024, gt=0, description="RAM of one node")

    intra_node: Annotated[IntraNode, _AsTyped] = Field("pcie", description="nvswitch, nvlink, xgmi or pcie")
    intra_node_gb_s: GBPerS | None = Field(None, ge=1e-3, description="the speed of intra_node, if not the device's")
    nvlink_domain: Count | None = Field(
        None, gt=0, description="devices that NVLink joins, if not one node's: 72, or 2"
    )
    devices_per_pcie_switch: Count = Field(1, gt=0, description="devices that share one PCIe link to the CPU")

    nics_per_node: Count = Field(1, ge=0, le=4096, description="NICs that carry training traffic")
    nic_gbps: Gbps = Field(100, ge=1e-3, description="speed of each NIC")
    fabric: Annotated[Fabric, _AsTyped] = Field(
        "tcp", description="infiniband, roce, efa, slingshot, omnipath, tcp or gpudirect-tcp"
    )
    topology: Annotated[Literal["fat-tree", "rail-optimised", "rail-only"], _AsTyped] = Field(
        "fat-tree", description="fat-tree, rail-optimised or rail-only"
    )
    routing: Annotated[Literal["adaptive", "ecmp"], _AsTyped] | None = Field(
        None, description="above the leaves: by default ecmp on RoCE and TCP, else adaptive"
    )
    nodes_per_leaf: Count | None = Field(None, gt=0, description="nodes under one leaf switch, or one leaf per rail")
    oversubscription: Ratio = Field(1, ge=1, le=1e4, description="a leaf's bandwidth down over its bandwidth up")
    nodes_per_pod: Count | None = Field(None, gt=0, description="nodes under one set of spines, in a three-tier tree")
    pod_oversubscription: Ratio = Field(1, ge=1, le=1e4, description="the spines' bandwidth down over that to the core")
    nodes_per_site: Count | None = Field(None, gt=0, description="nodes in one site, where a WAN joins several")
    wan_gbps: Gbps | None = Field(None, ge=1e-3, description="out of one site, in all")
    wan_latency_ms: Milliseconds = Field(10, ge=0, le=1e4, description="between sites, one way")
    in_network_groups: Count = Field(0, ge=0, description="groups that a switch reduces for at once (SHARP); 0: none")

    groups: tuple[NodeGroup, ...] = Field((), max_length=1024, description="mixed hardware: all nodes, in rank order")
    switches: tuple[Switch, ...] = Field((), description="named wiring, in place of nodes_per_leaf and nodes_per_pod")
    hosts: str = Field("", description="the nodes' names in rank order, as a Slurm host list")

    price_per_device_hour: float | None = Field(None, ge=0, le=1e9, description="in any currency")
    # Llama 3 (arXiv 2407.21783): 419 unplanned interruptions in 54 days on 16,384 GPUs.
    failures_per_device_year: float = Field(0.17, ge=0, le=1e4, description="faults that stop the job")
    calibration: Calibration = Field(default_factory=Calibration, description="written by `planner calibrate`")
    assumed: tuple[str, ...] = Field((), description="the keys whose values are guesses")
    source: Source | None = Field(None, description="the file that it was read from")

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def installed(self) -> int:
        """Devices that share a node's NICs, whether the job uses them or not."""
        return max(self.installed_per_node or 0, self.devices_per_node)

    @property
    def domain_devices(self) -> int:
        """Consecutive ranks that reach each other without the network."""
        return self.devices_per_node * max(1, (self.nvlink_domain or 0) // self.installed)

    def in_segments(self, hosts: int) -> Cluster:
        """The cluster as a job sees it that takes only so many hosts of each NVLink domain; 0 takes all."""
        return self.model_copy(update={"nvlink_domain": hosts * self.installed}) if hosts else self

    @property
    def hashed(self) -> bool:
        """Whether switches pin each flow to one uplink (ECMP), and do not spread its packets over all."""
        return self.routing == "ecmp" if self.routing else self.fabric in ("roce", "tcp", "gpudirect-tcp")

    @property
    def device_kinds(self) -> tuple[Device, ...]:
        return tuple(dict.fromkeys(group.device or self.device for group in self.groups)) or (self.device,)

    @property
    def mean_fp16_tflops(self) -> float:
        """The 16-bit peak of the mean device, which MFU is a share of."""
        node_tflops = sum(group.nodes * (group.device or self.device).fp16_tflops for group in self.groups)
        return node_tflops / self.nodes or self.device.fp16_tflops

    def group_at(self, rank: int) -> NodeGroup | None:
        node = rank // self.devices_per_node
        for group in self.groups:
            if (node := node - group.nodes) < 0:
                return group
        return self.groups[-1] if self.groups else None

    def device_at(self, rank: int) -> Device:
        return (group.device if (group := self.group_at(rank)) else None) or self.device

    def host_memory_at(self, rank: int) -> float:
        return (group.host_memory_gib if (group := self.group_at(rank)) else None) or self.host_memory_gib

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.devices > MAX_DEVICES:
            message = f"{self.devices:,} devices are over the limit of {MAX_DEVICES:,}."
            raise PlannerError("over_limit", message, "Use fewer nodes.")
        if self.model_fields_set >= {"intra_node", "fabric", "devices_per_node"}:  # else they are yet to be guessed
            self._check_nodes()
            self._check_tiers()
        return self

    def _check_nodes(self) -> None:
        if self.groups and (total := sum(group.nodes for group in self.groups)) != self.nodes:
            raise contradiction(f"nodes is {self.nodes}, but the groups hold {total}.", "Leave nodes out.")
        for number, group in enumerate(self.groups or (NodeGroup(nodes=self.nodes),), 1):
            device, link = group.device or self.device, group.intra_node or self.intra_node
            who = f"group '{group.name or number}'" if self.groups else "the cluster"
            if link != "pcie" and not (device.scale_up_gb_s or self.intra_node_gb_s):
                message = f"intra_node is {link} in {who}, but {device.name} has no such link."
                raise contradiction(message, "Set intra_node to pcie.")
            nics = self.nics_per_node if group.nics_per_node is None else group.nics_per_node
            if not nics and self.devices > self.domain_devices:
                message = f"The nodes of {who} are disconnected: nics_per_node is 0."
                raise contradiction(message, "Give them a NIC, or use one node.")
        if domain := self.nvlink_domain:
            if domain % self.installed and self.installed % domain:
                message = f"nvlink_domain is {domain}, which does not match nodes of {self.installed} devices."
                raise contradiction(message, "Make it a multiple or a divisor of a node's devices.")
            if domain > self.installed and self.intra_node != "nvswitch":
                message = f"nvlink_domain spans several nodes, but intra_node is {self.intra_node}."
                raise contradiction(message, "Set intra_node to nvswitch.")
            if domain > 1 and not (self.device.scale_up_gb_s or self.intra_node_gb_s):
                raise contradiction(f"nvlink_domain is set, but {self.device.name} has no NVLink.", "Remove it.")

    def _check_tiers(self) -> None:
        sizes = [(key, size) for key in TIER_KEYS if (size := getattr(self, key))]
        for (inner, small), (outer, large) in pairwise(sizes):
            if large % small:
                raise contradiction(
                    f"{outer} ({large}) is not a multiple of {inner} ({small}).", "Correct one of them."
                )
        for ratio, size in (("oversubscription", "nodes_per_leaf"), ("pod_oversubscription", "nodes_per_pod")):
            if getattr(self, ratio) > 1 and not (getattr(self, size) or self.switches):
                raise contradiction(f"{ratio} is set, but not {size}.", f"Set {size} too.")
        if self.switches and (self.nodes_per_leaf or self.nodes_per_pod):
            message = "Both switches and nodes_per_leaf or nodes_per_pod say where the nodes are."
            raise contradiction(message, "Keep only the switches, or only the counts.")
        if self.nodes_per_site and self.nodes > self.nodes_per_site and not self.wan_gbps:
            raise contradiction("The sites are disconnected: nodes_per_site is set, but not wan_gbps.", "Set wan_gbps.")
        if self.wan_gbps and not self.nodes_per_site:
            raise contradiction("wan_gbps is set, but not nodes_per_site.", "Set nodes_per_site too.")
        if self.in_network_groups and self.fabric in ("tcp", "gpudirect-tcp", "efa"):
            message = f"in_network_groups is set, but switches cannot reduce on {self.fabric}."
            raise contradiction(message, "Set it to 0, or correct fabric.")


TIER_KEYS = ("nodes_per_leaf", "nodes_per_pod", "nodes_per_site")


def contradiction(message: str, remedy: str) -> PlannerError:
    return PlannerError("bad_topology", message, remedy)
