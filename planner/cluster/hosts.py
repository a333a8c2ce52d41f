"""A cluster narrowed to the hosts that a job was allotted."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from planner.cluster.hostlist import compress, expand
from planner.cluster.load import changed
from planner.cluster.spec import Cluster, Switch
from planner.cluster.topology import Place, check_known, host_order, places
from planner.errors import PlannerError


class Seat(NamedTuple):
    """Where one rank runs."""

    rank: int
    host: str
    local_rank: int
    switch: str  # its leaf or NVLink domain, if the cluster names one


def rank_map(cluster: Cluster) -> list[Seat]:
    """Empty if the nodes have no names."""
    wired, width = places(cluster.switches), cluster.devices_per_node
    switches = [(host, wired.get(host, Place())) for host in host_order(cluster)]
    return [
        Seat(node * width + local, host, local, place.leaf or place.domain)
        for node, (host, place) in enumerate(switches)
        for local in range(width)
    ]


def with_hosts(cluster: Cluster, hostlist: str) -> Cluster:
    """The same fabric with only these hosts, in the order that keeps neighbouring ranks under one switch."""
    if not (hosts := list(dict.fromkeys(expand(hostlist)))):
        raise PlannerError("bad_hosts", "The host list is empty.", 'Give one, as in --hosts "$SLURM_JOB_NODELIST".')
    keys: dict[str, Any] = {"nodes": len(hosts), "hosts": compress(hosts)}
    if not cluster.switches and (not cluster.hosts or "hosts" in cluster.assumed):
        return changed(cluster, **keys, assumed=[*cluster.assumed, "hosts"])
    counted = cluster.groups or cluster.nodes_per_site  # these count along the cluster's present order
    known = list(host_order(cluster) if counted else places(cluster.switches) or expand(cluster.hosts))
    check_known(hosts, known)
    position = {host: index for index, host in enumerate(known)}
    kept = sorted(position[host] for host in hosts)
    if (size := cluster.nodes_per_site) and not cluster.groups:  # the fullest site first
        in_site = Counter(index // size for index in kept)
        kept.sort(key=lambda index: -in_site[index // size])
    keys["hosts"] = compress(known[index] for index in kept)
    if not cluster.switches:
        keys |= {"switches": _switches_from_counts(cluster, known), "nodes_per_leaf": None, "nodes_per_pod": None}
    if cluster.groups:
        counts = Counter(id(cluster.group_at(index * cluster.devices_per_node)) for index in kept)
        keys["groups"] = [
            each.model_dump() | {"nodes": counts[id(each)]} for each in cluster.groups if counts[id(each)]
        ]
    if size:
        keys |= _site_keys(list(Counter(index // size for index in kept).values()))
    return changed(cluster, **keys)


def _site_keys(sizes: list[int]) -> dict[str, Any]:
    if len(sizes) == 1:
        return {"nodes_per_site": None, "wan_gbps": None}
    if set(sizes[:-1]) != {max(sizes)}:
        message = f"The hosts lie in the sites as {' + '.join(map(str, sizes))}; only one site may have fewer."
        raise PlannerError("bad_hosts", message, "Use as many hosts in each site.")
    return {"nodes_per_site": sizes[0]}


def _switches_from_counts(cluster: Cluster, hosts: list[str]) -> list[Switch]:
    """The wiring that nodes_per_leaf, nodes_per_pod and nvlink_domain describe, by name."""

    def runs(names: list[str], size: int) -> list[str]:
        return [compress(names[start : start + size]) for start in range(0, len(names), size)]

    leaf_size = cluster.nodes_per_leaf or cluster.nodes_per_pod or len(hosts)
    switches = top = [Switch(name=f"leaf{i}", hosts=run) for i, run in enumerate(runs(hosts, leaf_size))]
    if cluster.nodes_per_pod:
        pods = runs([leaf.name for leaf in top], cluster.nodes_per_pod // leaf_size)
        top = [Switch(name=f"pod{i}", switches=run) for i, run in enumerate(pods)]
        switches = switches + top
    switches = [*switches, Switch(name="root", switches=compress(switch.name for switch in top))]
    if (domain := cluster.domain_devices // cluster.devices_per_node) > 1:
        switches += [Switch(name=f"domain{i}", hosts=run, nvlink=True) for i, run in enumerate(runs(hosts, domain))]
    return switches
