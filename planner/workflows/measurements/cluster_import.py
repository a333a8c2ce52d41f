"""`planner cluster import`: one cluster from nvidia-smi's output, Slurm's topology and nccl-tests logs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from planner.cluster.device import load_device
from planner.cluster.hostlist import expand
from planner.cluster.load import changed, cluster_from
from planner.cluster.nccl_tests import Table, read_tables
from planner.cluster.nvidia_smi import Node, read_node, without_colours
from planner.cluster.nvidia_smi_cards import Card, read_cards
from planner.cluster.slurm import read_switches, with_root
from planner.cluster.spec import Cluster, Switch
from planner.errors import PlannerError
from planner.files import read_text
from planner.workflows.measurements.collective_runs import SizeSweep, predict_us, spread_span

NIC_SPEEDS_GBPS = (1, 10, 25, 40, 50, 100, 200, 400, 800)
RACK_HOSTS = 18  # of a GB200 NVL72
NVLINK_GB_S = {"volta": 25, "ampere": 25, "hopper": 25, "blackwell": 50}  # one link of a data-centre GPU, one way
_BY_NVLINKS = {6: "v100-sxm-32gb", 8: "a800-sxm-80gb", 12: "a100-sxm-80gb", 18: "h100-sxm"}


@dataclass
class Evidence:
    """What the files say."""

    node: Node | None = None
    cards: list[Card] = field(default_factory=list)
    switches: list[Switch] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)  # the files with a table that measures a link
    warnings: list[str] = field(default_factory=list)


def read_evidence(paths: Sequence[Path]) -> Evidence:
    found = Evidence()
    texts = []
    for path in dict.fromkeys(paths):
        text, name = without_colours(read_text(path)), str(path)
        node, switches, tables = (
            read_node(text, name),
            read_switches(text, name, found.warnings),
            read_tables(text, name),
        )
        texts.append(text)
        if not (node or switches or tables or read_cards(text)):
            message = f"{name}, line 1 to the end: no GPU of nvidia-smi, SwitchName= line or nccl-tests row was found."
            remedy = (
                "Pass the output of `nvidia-smi` or `nvidia-smi topo -m`, Slurm's topology.conf or a log of nccl-tests."
            )
            raise PlannerError("malformed_file", message, remedy)
        if node and found.node and node != found.node:
            message = f"{name} describes a different node than the matrix before it."
            raise PlannerError("bad_topology", message, "Import one kind of node, and add the others as [[groups]].")
        found.node = node or found.node
        found.switches += switches
        found.tables += tables
        found.logs += [name] if any(table.op and table.ranks > 1 for table in tables) else []
    found.cards = read_cards("\n".join(texts))
    if len({card.device for text in texts for card in read_cards(text)} - {None}) > 1:
        products = sorted({card.product for text in texts for card in read_cards(text)})
        message = f"nvidia-smi lists different devices: {', '.join(products)}."
        raise PlannerError("bad_topology", message, "Import one kind of node, and add the others as [[groups]].")
    return found


def sweep_of(table: Table, cluster: Cluster, warnings: list[str]) -> SizeSweep | None:
    """The table as calls on this cluster's nodes; None, with a warning, if it measures nothing that is modelled."""
    nodes = table.nodes or math.ceil(table.ranks / cluster.installed)
    reason = ""
    if not table.op:
        reason = "its operation is not one that training uses"
    elif table.ranks == 1:
        reason = "one rank measures no link"
    elif table.ranks % nodes:
        reason = f"its {table.ranks} ranks are not spread evenly over {nodes} nodes"
    elif table.op == "send_recv" and 1 < nodes < table.ranks:
        reason = "a ring of sends mixes links inside and between nodes"
    if reason:
        warnings.append(f"{table.where}: not used, as {reason}.")
        return None
    if table.op_is_guess:
        warnings.append(
            f"{table.where}: taken as all_gather. If it is an all-to-all, put 'alltoall' in the file's name."
        )
    if not table.nodes:
        warnings.append(f"{table.where}: no ranks are listed; taken as {table.ranks} ranks on {nodes} node(s).")
    return SizeSweep(table.op, table.ranks, nodes, table.sizes_bytes, table.times_us, version=table.version)


def _device(found: Evidence) -> tuple[str, bool]:
    """The device, and whether the files name it."""
    cards = [*found.cards, *(Card(table.product) for table in found.tables if table.product)]
    if unknown := [card for card in cards if not card.device]:
        size = f" with {unknown[0].memory_gib:.0f} GiB" if unknown[0].memory_gib else ""
        message = f"'{unknown[0].product}'{size} does not name one built-in device."
        remedy = "Name the nearest with --set cluster.device=NAME; `nvidia-smi -L` prints whole names."
        raise PlannerError("unknown_device", message, remedy)
    if len({card.device for card in cards}) > 1:
        message = f"The files come from different devices: {', '.join(sorted({card.product for card in cards}))}."
        raise PlannerError("bad_topology", message, "Import one kind of node, and add the others as [[groups]].")
    if cards and (named := cards[0].device):
        return named, True
    if any(table.rccl for table in found.tables):
        return "mi300x", False
    blocks = [len(expand(switch.hosts)) for switch in found.switches if switch.nvlink]
    if blocks and max(blocks) <= RACK_HOSTS and (not found.node or found.node.devices <= 4):
        return "gb200", False
    if found.node and found.node.intra_node == "pcie" and found.node.devices > 1:
        return "a100-pcie-80gb" if found.node.bridged else "l40s", False
    return _BY_NVLINKS.get(found.node.nvlinks if found.node else 0, "h100-sxm"), False


def _node_keys(found: Evidence, device: str) -> dict[str, Any]:
    if found.node:
        return found.node.cluster_keys()
    if found.cards:
        return {"devices_per_node": len(found.cards)}
    used = [table.ranks // table.nodes for table in found.tables if table.nodes]
    return {"devices_per_node": max(used, default=4 if device.startswith(("gh", "gb")) else 8)}


def _link_warnings(node: Node | None, cluster: Cluster) -> list[str]:
    """A warning if the matrix shows another number of NVLinks than the device has."""
    device = cluster.device
    link_gb_s = NVLINK_GB_S.get(device.architecture)
    if not (node and node.nvlinks and link_gb_s) or cluster.intra_node_gb_s or device.scale_up_gb_s % link_gb_s:
        return []
    if (links := round(device.scale_up_gb_s / link_gb_s)) == node.nvlinks:
        return []
    return [
        f"The matrix shows {node.nvlinks} NVLinks a GPU, but {device.name} has {links}, and is priced with them. "
        f"Correct the device, or set cluster.intra_node_gb_s={node.nvlinks * link_gb_s}."
    ]


def _wiring_keys(found: Evidence, device: str, devices_per_node: int) -> dict[str, Any]:
    switches, keys = found.switches, {}
    if blocks := [len(expand(switch.hosts)) for switch in switches if switch.nvlink]:
        if device.startswith("gb"):
            keys = {"nvlink_domain": max(blocks) * devices_per_node, "intra_node": "nvswitch"}
        else:
            found.warnings.append(f"NVLink does not join nodes of {device}, so the blocks are taken as leaf switches.")
            leaves = [switch.model_copy(update={"nvlink": False}) for switch in switches]
            switches = [switch for switch in switches if not switch.nvlink] or leaves
    return keys | {"switches": with_root(switches, found.warnings)} if switches else {}


def _nearest_network(cluster: Cluster, sweeps: list[SizeSweep], known: set[str]) -> dict[str, Any]:
    """The standard NICs whose predictions are nearest the logs. One for each device wins a near tie."""
    counts = [count for count in (cluster.installed, 4, 2, 1) if count <= cluster.installed]
    speeds = [cluster.nic_gbps] if "nic_gbps" in known else NIC_SPEEDS_GBPS

    def distance(nics: int, gbps: float) -> float:
        trial, errors = changed(cluster, nics_per_node=nics, nic_gbps=gbps), []
        for sweep in sweeps:
            times = zip(predict_us(spread_span(trial, sweep.ranks, sweep.nodes), sweep), sweep.measured_us, strict=True)
            predicted, measured = max(times)
            errors.append(abs(math.log(predicted / measured)))
        return sum(errors) / len(errors) + 0.05 * (nics != cluster.installed)

    counts = [cluster.nics_per_node] if "nics_per_node" in known else counts
    nics, gbps = min(((nics, gbps) for nics in counts for gbps in speeds), key=lambda pair: distance(*pair))
    return {"nics_per_node": nics, "nic_gbps": gbps}


def import_cluster(found: Evidence, name: str, settings: Mapping[str, Any]) -> Cluster:
    """`settings` are cluster keys that the user gave. What neither they nor the files settle is listed as assumed."""
    device, named = (load_device(str(settings["device"])).name, True) if "device" in settings else _device(found)
    keys: dict[str, Any] = {"name": name, "device": device} | _node_keys(found, device)
    if "device" not in settings and (sizes := [card.memory_gib for card in found.cards if card.memory_gib]):
        keys["device"] = {"name": device, "memory_gib": min(sizes)}  # ECC takes a share on some cards
    keys |= _wiring_keys(found, device, keys["devices_per_node"])
    if not found.switches:
        per_node = keys["devices_per_node"]
        keys["nodes"] = max((table.nodes or math.ceil(table.ranks / per_node) for table in found.tables), default=1)
    keys["fabric"] = next((table.fabric for table in found.tables if table.fabric and table.nodes != 1), None)
    known = {key for key, value in keys.items() if value is not None} | set(settings)
    guessed = {
        "device": not named,
        "devices_per_node": not (found.node or found.cards),
        "fabric": "fabric" not in known,
    }
    guessed["oversubscription"] = any(switch.switches for switch in keys.get("switches", ()))
    if device.startswith("gb") and not keys.get("nics_per_node"):  # its racks come with a NIC for each device
        keys["nics_per_node"], guessed["nics_per_node"] = keys["devices_per_node"], True
    if 2 * (keys.get("nics_per_node") or 0) >= keys["devices_per_node"] > 1:  # NICs are bought to fill their slots
        slot_gbps = 8 * load_device(device).host_gb_s
        keys["nic_gbps"] = max(speed for speed in NIC_SPEEDS_GBPS[:-1] if speed <= slot_gbps)
        guessed["nic_gbps"] = True
    keys["assumed"] = [key for key, guess in guessed.items() if guess]
    keys["fabric"] = keys["fabric"] or ("roce" if load_device(device).intra_node == "pcie" else "infiniband")
    cluster = changed(cluster_from(keys, "the imported files"), **settings)
    found.warnings += _link_warnings(found.node, cluster)
    sweeps = [sweep for table in found.tables if (sweep := sweep_of(table, cluster, found.warnings))]
    if networked := [sweep for sweep in sweeps if sweep.nodes > 1 and sweep.ranks > cluster.domain_devices]:
        roomy = changed(cluster, nodes=1, switches=())
        cluster = changed(cluster, **_nearest_network(roomy, networked, known), assumed=cluster.assumed)
    return cluster
