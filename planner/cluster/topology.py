"""Which nodes share an NVLink domain, a leaf, a pod and a site, from counts or from named switches."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate, groupby
from typing import NamedTuple

from planner.cluster.hostlist import expand
from planner.cluster.spec import Cluster, Switch, contradiction
from planner.errors import PlannerError, suggest


@dataclass(frozen=True)
class Blocks:
    """A division of the ranks into runs: all of `size`, or else ending at `ends`, with `size` the longest."""

    size: int
    ends: tuple[int, ...] = ()

    def index(self, rank: int) -> int:
        return min(bisect_right(self.ends, rank), len(self.ends) - 1) if self.ends else rank // self.size

    def bounds(self, index: int) -> tuple[int, int]:
        if self.ends:
            return (self.ends[index - 1] if index else 0), self.ends[index]
        return index * self.size, (index + 1) * self.size


@dataclass(frozen=True)
class Level:
    """A tier of the network: the links out of each of its blocks."""

    name: str  # leaf, pod or site
    blocks: Blocks
    uplink_gbps: float  # out of one block, in all
    latency_s: float = 0  # beyond that of the fabric inside a site


class Place(NamedTuple):
    """Where a host is wired. A name is empty where the cluster has no such switch."""

    pod: str = ""
    leaf: str = ""
    domain: str = ""


@lru_cache(maxsize=32)
def places(switches: tuple[Switch, ...]) -> dict[str, Place]:
    """Every wired host, in the order listed. Refuses wiring that is contradictory or disconnected."""
    if twice := [name for name, count in Counter(switch.name for switch in switches).items() if count > 1]:
        raise contradiction(f"Switch '{twice[0]}' is defined twice.", "Rename or remove one.")
    leaves, domains = (_owners([each for each in switches if each.nvlink == kind]) for kind in (False, True))
    if leaves and (loose := [host for host in domains if host not in leaves]):
        raise contradiction(f"Host '{loose[0]}' is disconnected: it is under no switch.", "Add it to a leaf's hosts.")
    pods = _pods([switch for switch in switches if not switch.nvlink])
    return {
        host: Place(pods.get(leaves.get(host, ""), ""), leaves.get(host, ""), domains.get(host, ""))
        for host in leaves or domains
    }


def _owners(switches: list[Switch]) -> dict[str, str]:
    owners: dict[str, str] = {}
    for switch in switches:
        if bool(switch.hosts.strip()) == bool(switch.switches.strip()) or (switch.nvlink and switch.switches):
            raise contradiction(f"Switch '{switch.name}' must list either hosts or switches.", "Give it one of them.")
        for host in expand(switch.hosts):
            if owners.setdefault(host, switch.name) != switch.name:
                message = f"Host '{host}' is under both '{owners[host]}' and '{switch.name}'."
                raise contradiction(message, "List it under one.")
    return owners


def islands(switches: list[Switch], joined_by: list[Switch]) -> dict[str, str]:
    """For each leaf, the first leaf that it reaches through the switches `joined_by`."""
    parent = {switch.name: switch.name for switch in switches}

    def root(name: str) -> str:
        while parent[name] != name:
            parent[name] = parent[parent[name]]
            name = parent[name]
        return name

    for switch in joined_by:
        for child in expand(switch.switches):
            if child not in parent:
                message = f"Switch '{switch.name}' lists '{child}', which is not defined."
                raise contradiction(message, suggest(child, parent, "Define it, or remove it from the list."))
            parent[root(child)] = root(switch.name)
    first: dict[str, str] = {}
    return {each.name: first.setdefault(root(each.name), each.name) for each in switches if each.hosts}


def _pods(switches: list[Switch]) -> dict[str, str]:
    """A pod is the leaves that reach each other through one spine, without the core."""
    if len(apart := list(dict.fromkeys(islands(switches, switches).values()))) > 1:
        message = f"Switches '{apart[0]}' and '{apart[1]}' are disconnected: no switch joins them."
        raise contradiction(message, "Add a switch that lists both under `switches`.")
    try:
        TopologicalSorter({switch.name: expand(switch.switches) for switch in switches}).prepare()
    except CycleError as error:
        loop = " > ".join(reversed(error.args[1]))
        raise contradiction(f"The switches form a loop: {loop:.200}.", "A switch lists only those below it.") from None
    leaves = {switch.name for switch in switches if switch.hosts}
    return islands(switches, [switch for switch in switches if set(expand(switch.switches)) <= leaves])


@lru_cache(maxsize=32)
def host_order(cluster: Cluster) -> tuple[str, ...]:
    """The nodes' names in rank order; empty if they have none.

    Hosts that share a switch are neighbours, and fuller switches come first, so that groups of ranks start on
    switch boundaries for as long as possible. Groups and sites count along the listed order, which then stays.
    """
    wired = places(cluster.switches)
    hosts = expand(cluster.hosts) or list(wired)
    if twice := [host for host, count in Counter(hosts).items() if count > 1]:
        raise PlannerError("bad_hosts", f"Host '{twice[0]}' is listed twice.", "List each host once.")
    if hosts and len(hosts) < cluster.nodes:
        message = f"nodes is {cluster.nodes}, but only {len(hosts)} hosts are named."
        raise contradiction(message, f"Use at most {len(hosts)} nodes, or name more hosts.")
    if not wired:
        return tuple(hosts[: cluster.nodes])
    check_known(hosts, list(wired))
    listed = {host: index for index, host in enumerate(wired)}
    if not (cluster.groups or cluster.nodes_per_site):
        hosts.sort(key=listed.__getitem__)
        paths = {host: [wired[host][: depth + 1] for depth in range(3)] for host in hosts}
        sizes = Counter(part for path in paths.values() for part in path)
        seen = {part: index for index, part in enumerate(sizes)}
        hosts.sort(key=lambda host: [(-sizes[part], seen[part]) for part in paths[host]])
    return tuple(hosts[: cluster.nodes])


def check_known(hosts: list[str], known: list[str]) -> None:
    if unknown := sorted(set(hosts) - set(known)):
        more = f", nor are {len(unknown) - 1} more" if len(unknown) > 1 else ""
        remedy = suggest(unknown[0], known[:10_000], "Add it to the cluster file, or leave it out.")
        raise PlannerError("unknown_host", f"Host '{unknown[0]}' is not in the cluster's topology{more}.", remedy)


def _named_blocks(cluster: Cluster, field: str) -> tuple[Blocks, int] | None:
    """The job's ranks by the switches of one kind, and the most hosts that such a switch has."""
    wired = {host: getattr(place, field) for host, place in places(cluster.switches).items()}
    if not any(wired.values()):
        return None
    runs = groupby(wired[host] or (host,) for host in host_order(cluster))
    sizes = [len(list(run)) * cluster.devices_per_node for _, run in runs]
    even = set(sizes[:-1]) <= {max(sizes)}
    return Blocks(max(sizes), () if even else tuple(accumulate(sizes))), max(Counter(wired.values()).values())


@lru_cache(maxsize=256)
def domains(cluster: Cluster) -> Blocks:
    """The runs of ranks that need no network between them."""
    named = _named_blocks(cluster, "domain") if cluster.nvlink_domain else None
    return named[0] if named else Blocks(cluster.domain_devices)


@lru_cache(maxsize=256)
def levels(cluster: Cluster) -> tuple[Level, ...]:
    """The tiers above the NICs that divide this job's nodes, innermost first."""
    node_gbps = max(
        ((group and group.nics_per_node) or cluster.nics_per_node) * ((group and group.nic_gbps) or cluster.nic_gbps)
        for group in cluster.groups or (None,)
    )
    found = []
    for name, nodes, ratio in (
        ("leaf", cluster.nodes_per_leaf, cluster.oversubscription),
        ("pod", cluster.nodes_per_pod, cluster.oversubscription * cluster.pod_oversubscription),
    ):
        if sized := (Blocks(nodes * cluster.devices_per_node), nodes) if nodes else _named_blocks(cluster, name):
            found.append(Level(name, sized[0], sized[1] * node_gbps / ratio))
    if cluster.nodes_per_site and cluster.wan_gbps:
        blocks = Blocks(cluster.nodes_per_site * cluster.devices_per_node)
        found.append(Level("site", blocks, cluster.wan_gbps, cluster.wan_latency_ms / 1e3))
    return tuple(level for level in found if level.blocks.size < cluster.devices)
