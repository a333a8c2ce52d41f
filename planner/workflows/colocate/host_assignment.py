"""The fabric that several jobs share, and ways to give each its hosts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

from planner.cluster.builtin import builtin_keys
from planner.cluster.hosts import with_hosts
from planner.cluster.load import changed, load_cluster
from planner.cluster.spec import Cluster
from planner.cluster.topology import check_known, domains, host_order, levels, places
from planner.errors import PlannerError

Seating = list[list[str]]  # per job, its hosts

_OWN_KEYS = {"name", "nodes", "devices_per_node", "installed_per_node", "hosts", "assumed", "source", "host_memory_gib"}


def shared_fabric(
    clusters: Sequence[Cluster], names: Sequence[str], spec: str | None, keys: Mapping[str, Any], hosts: str | None
) -> Cluster:
    """The cluster that `spec` names, or else the plans' own. One of no given size is as large as the jobs need."""
    fabric = load_cluster(spec) if spec else _common(clusters, names)
    if spec and builtin_keys(spec):
        keys = {"nodes": max(fabric.nodes, sum(cluster.nodes for cluster in clusters)), **keys}
    fabric = changed(fabric, **keys)
    return _named(fabric if hosts is None else with_hosts(fabric, hosts))


def _common(clusters: Sequence[Cluster], names: Sequence[str]) -> Cluster:
    """The plans' own cluster, with room for them all."""
    first = clusters[0]
    for name, cluster in zip(names, clusters, strict=True):
        if differing := [key for key, value in cluster if key not in _OWN_KEYS and value != getattr(first, key)]:
            message = f"{name} and {names[0]} were planned for different clusters: {differing[0]} differs."
            raise PlannerError("bad_topology", message, "Name the fabric that they share with --cluster.")
    nodes = len(places(first.switches)) or sum(cluster.nodes for cluster in clusters)
    return first if first.groups or len(clusters) == 1 else changed(first, nodes=nodes, hosts="")


def _named(fabric: Cluster) -> Cluster:
    """Nodes that have no names are numbered."""
    if host_order(fabric):
        return changed(fabric, assumed=[key for key in fabric.assumed if key != "hosts"])
    return changed(fabric, hosts=f"node[0-{fabric.nodes - 1}]")


def seatings(fabric: Cluster, clusters: Sequence[Cluster]) -> list[Seating]:
    """First, as a scheduler that ignores switches would do it. Plans made for hosts of their own keep them."""
    hosts, sizes = list(host_order(fabric)), [cluster.nodes for cluster in clusters]
    own = [list(host_order(cluster)) if cluster.hosts and cluster.switches else [] for cluster in clusters]
    if all(own) and len({host for each in own for host in each}) == sum(sizes):
        check_known([host for each in own for host in each], hosts)
        return [own]
    if sum(sizes) > len(hosts):
        message = f"The jobs need {sum(sizes)} nodes, and {fabric.name} has {len(hosts)}."
        raise PlannerError("bad_topology", message, "Give it more with --nodes, or pass fewer plans.")
    in_order = [hosts[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]
    tiers = [
        blocks
        for blocks in (domains(fabric), *(level.blocks for level in levels(fabric)))
        if blocks.size > fabric.devices_per_node
    ]
    found = [in_order]
    for blocks in () if fabric.groups else tiers:
        runs = groupby(range(len(hosts)), key=lambda node: blocks.index(node * fabric.devices_per_node))
        packed = _packed([[hosts[node] for node in run] for _, run in runs], sizes)
        found += [packed] if packed not in found else []
    return found


def _packed(free: list[list[str]], sizes: Sequence[int]) -> Seating:
    """Largest job first, onto the fewest switches. A job's last hosts go where no other has traffic, if they can."""
    seating: Seating = [[] for _ in sizes]
    crossed: set[int] = set()  # switches whose uplinks some job uses
    for job in sorted(range(len(sizes)), key=lambda job: -sizes[job]):
        used: list[int] = []
        while needed := sizes[job] - len(seating[job]):
            roomy = [index for index, hosts in enumerate(free) if len(hosts) >= needed]
            if roomy:
                index = min(roomy, key=lambda index: (bool(used) and index in crossed, len(free[index])))
            else:
                index = max(range(len(free)), key=lambda index: len(free[index]))
            seating[job] += free[index][:needed]
            free[index] = free[index][needed:]
            used.append(index)
        crossed.update(used if len(used) > 1 else ())
    return seating
