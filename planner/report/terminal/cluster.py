"""A cluster on one screen, and what an import found."""

from __future__ import annotations

from collections import Counter

from planner.cluster.device import Device
from planner.cluster.hostlist import compress
from planner.cluster.load import assumptions
from planner.cluster.spec import Cluster, NodeGroup
from planner.cluster.topology import Level, domains, host_order, levels
from planner.cost.network.collectives import bus_factor, collective_s
from planner.cost.network.span import span_of
from planner.report import text
from planner.workflows.measurements.cluster_import import Evidence

_PROBE_BYTES = 2**30


def _device(device: Device) -> str:
    fp8 = f", {text.figure(device.fp8_tflops)} in fp8" if device.fp8_tflops else ""
    speed = f"{text.figure(device.fp16_tflops)} TFLOP/s in {'bf16' if device.bf16 else 'fp16'}{fp8}"
    return f"{device.name}: {device.memory_gib:.1f} GiB at {device.memory_tb_s:g} TB/s; {speed}"


def _node_rows(cluster: Cluster, group: NodeGroup) -> list[tuple[str, str]]:
    device, link = group.device or cluster.device, group.intra_node or cluster.intra_node
    speed = cluster.intra_node_gb_s or (device.host_gb_s if link == "pcie" else device.scale_up_gb_s)
    inside = f"{link}, {speed:g} GB/s a device each way"
    if link == "pcie":
        inside += "" if device.peer_access else ", without peer access"
        inside += f"; NVLink bridges join {cluster.nvlink_domain}" if cluster.nvlink_domain else ""
    elif (size := domains(cluster).size) > cluster.devices_per_node:
        inside += f"; up to {size} devices in an NVLink domain"
    nics = cluster.nics_per_node if group.nics_per_node is None else group.nics_per_node
    return [
        ("device", _device(device)),
        ("host memory", f"{group.host_memory_gib or cluster.host_memory_gib:,.0f} GiB a node"),
        ("inside a node", inside),
        ("NICs", f"{nics} × {group.nic_gbps or cluster.nic_gbps:g} Gb/s a node, {cluster.fabric}"),
    ]


def _level_row(cluster: Cluster, level: Level) -> tuple[str, str]:
    bounds = map(level.blocks.bounds, range(level.blocks.index(cluster.devices - 1) + 1))
    sizes = Counter((min(end, cluster.devices) - start) // cluster.devices_per_node for start, end in bounds)
    shape = ", ".join(f"{count} of {text.counted(nodes, 'node')}" for nodes, count in sizes.items())
    latency = f", {text.seconds(level.latency_s)} apart" if level.latency_s else ""
    name = {"leaf": "leaves", "pod": "pods", "site": "sites"}[level.name]
    return name, f"{shape}; {level.uplink_gbps:,.0f} Gb/s out of each{latency}"


def _fabric_rows(cluster: Cluster) -> list[tuple[str, str]]:
    rows = [_level_row(cluster, level) for level in levels(cluster)]
    if cluster.devices > domains(cluster).size:
        ratios = f"{cluster.oversubscription:g}:1 at the leaves"
        ratios += f", {cluster.pod_oversubscription:g}:1 at the spines" if cluster.pod_oversubscription > 1 else ""
        rows.insert(
            0, ("topology", f"{cluster.topology}, {ratios}, {'ecmp' if cluster.hashed else 'adaptive'} routing")
        )
    if cluster.in_network_groups:
        rows.append(("in-network", f"a switch reduces for {cluster.in_network_groups} groups at once"))
    if hosts := host_order(cluster):
        rows.append(("hosts", compress(hosts).replace(",", ", ")))
    if cluster.devices > 1:
        time_s = collective_s(span_of(cluster, ((cluster.devices, 1),)), "all_reduce", _PROBE_BYTES)
        bus_gb_s = _PROBE_BYTES * bus_factor("all_reduce", cluster.devices) / time_s / 1e9
        rows.append(("all-reduce", f"1 GiB in {text.seconds(time_s)}, {text.figure(bus_gb_s)} GB/s busbw (predicted)"))
    if fitted := cluster.calibration.model_dump(exclude_defaults=True):
        rows.append(("calibration", ", ".join(f"{key} {value:.3g}" for key, value in fitted.items())))
    return rows


def _show_rows(rows: list[tuple[str, str]]) -> None:
    for name, value in rows:
        text.paragraph(value, f"  {name:15}")


def show_cluster(cluster: Cluster) -> None:
    count = f"{cluster.nodes:,} × {cluster.devices_per_node} = {text.counted(cluster.devices, 'device')}"
    text.paragraph(f"{cluster.name}: {count}", bold=True)
    for number, group in enumerate(cluster.groups or (NodeGroup(nodes=cluster.nodes),), 1):
        if cluster.groups:
            text.heading(f"Group {group.name or number}: {text.counted(group.nodes, 'node')}")
        _show_rows(_node_rows(cluster, group))
    if cluster.groups:
        text.heading("Together")
    _show_rows(_fabric_rows(cluster))
    for note in assumptions(cluster):
        text.paragraph(note)


def show_evidence(found: Evidence) -> None:
    text.heading("Read")
    for product, count in Counter(card.product for card in found.cards).items():
        text.paragraph(f"{count} × {product}", "  - ")
    if node := found.node:
        nics = f"{node.nics} likely for training" if node.nics else "none on a GPU's PCIe switch"
        links = f"{text.counted(node.devices, 'GPU')} on {node.intra_node}, {node.nvlinks} NVLinks each"
        text.paragraph(f"{links}; {text.counted(node.nics_listed, 'NIC')} listed, {nics}", "  - ")
    if found.switches:
        text.paragraph(f"{len(found.switches)} switches or blocks", "  - ")
    for table in found.tables:
        ranks = text.counted(table.ranks, "rank") + (f" on {text.counted(table.nodes, 'node')}" if table.nodes else "")
        peak = f"{len(table.sizes_bytes)} sizes, peak busbw {table.peak_bus_gb_s:.2f} GB/s"
        text.paragraph(f"{table.where}: {table.op or 'another operation'}, {ranks}, {peak}", "  - ")
