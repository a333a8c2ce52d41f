"""What one message costs all the replicas under each architecture: collectives, parameter servers and gossip."""

from __future__ import annotations

from math import sqrt
from typing import Literal, NamedTuple

from planner.cost.network.collectives import bus_factor
from planner.cost.network.nccl_links import PCIE, fitted_constants, links_of
from planner.cost.network.process_groups import Group
from planner.cost.network.span import span_of
from planner.cost.pricing import Pricing
from planner.plan.layout import Layout

Hosting = Literal["dedicated", "colocated", "byteps"]  # the last: spare machines beside the colocated servers

# One connection is served by one thread. So many of them reach the rate that NCCL gets from a NIC's sockets.
# `benchmarks/shi_study.py --fit` sets it.
NCCL_CONNECTIONS = 6
# A server moves each byte five times, on a host that streams 127 GB/s (ZeRO-Offload's Adam, as in model_state.py).
SERVER_BYTES_PER_S = 25e9


class Message(NamedTuple):
    time_s: float
    stolen_s: float  # from the compute that runs beside it
    sent_bytes: float  # by one device


class ReplicaNetwork:
    """All devices of a cluster as data-parallel replicas. A node is an NVLink domain."""

    def __init__(self, pricing: Pricing) -> None:
        cluster = pricing.cluster
        self.world = pricing.placements(Layout(dp=cluster.devices))[0].dense.copies
        self.span = self.world.span
        self.launch_s = pricing.collective_launch_s
        inside = span_of(cluster, ((self.span.local, 1),))
        self.node = Group(inside, pricing.placer.slowdowns.on(inside))
        self.links = links_of(self.span, "simple", fitted_constants())
        self.bus_s_per_byte = links_of(inside, "simple", fitted_constants()).intra_s_per_byte * self.node.slowdown
        self.host_s_per_byte = 1 / pricing.kernels_on(cluster.device).host_bytes_per_s
        self.on_pcie = inside.intra in PCIE
        self.sm_contention = min(1, pricing.constants.contention * self.world.sm_share)
        self.staging_contention = pricing.constants.staging_contention * bool(self.world.staged_share)

    @property
    def limit(self) -> str:
        """The link that sets a large all-reduce's pace."""
        span, links = self.span, self.links
        if not span.crosses_network:
            return span.link
        paces = {span.fabric: links.network_s_per_byte}
        paces["pcie" if self.on_pcie else span.intra] = links.intra_s_per_byte * (span.local - 1) / span.local
        paces |= {"wan" if tier.name == "site" else f"{tier.name} uplinks": 1 / tier.bytes_s for tier in span.tiers}
        return max(paces, key=paces.__getitem__)

    def _stolen_s(self, time_s: float, sent_bytes: float) -> float:
        """What a message takes from the compute beside it, as `Workload.contention` has it for a collective."""
        staged_s = min(time_s, sent_bytes * self.bus_s_per_byte)
        return max(self.sm_contention * time_s, self.staging_contention * staged_s)

    def _transfer(self, time_s: float, sent_bytes: float) -> Message:
        return Message(time_s + self.launch_s, self._stolen_s(time_s, sent_bytes), sent_bytes)

    def collective(self, op: str, size_bytes: float) -> Message:
        return self._transfer(self.world.time_s(op, size_bytes), bus_factor(op, self.world.ranks) * size_bytes)

    def served(self, size_bytes: float, hosting: Hosting, servers: int) -> Message:
        """A node sums its gradients, pushes them, and pulls the result, which comes back while later parts go out."""
        nodes = self.span.nodes
        if nodes == 1:
            return self.collective("all_reduce", size_bytes)
        if hosting == "dedicated":  # all workers' bytes converge on the servers' links
            load, peers = max(1, nodes / servers), servers
        else:  # BytePS gives the spare machines as much as evens out all links; with none it is a ring's load
            spare = min(servers, nodes) * (hosting == "byteps")
            load, peers = 2 * nodes * (nodes - 1) / (nodes**2 + spare * nodes - 2 * spare), nodes - 1 + spare
        s_per_byte = max(self._nic_s_per_byte(peers, _incast(nodes, peers)), 1 / SERVER_BYTES_PER_S) * load
        for tier in self.span.tiers:  # a block pushes to the servers outside it, and its own answer the workers there
            leaving = 2 * tier.inside / self.span.local * (1 - 1 / tier.blocks)
            s_per_byte = max(s_per_byte, leaving / tier.bytes_s)
        return self._by_nodes(size_bytes, s_per_byte * size_bytes, self.host_s_per_byte)

    def gossiped(self, size_bytes: float) -> Message:
        """Each node swaps its weights with one other; on one node, each device does."""
        if self.span.nodes == 1:
            return self._transfer(self.world.time_s("send_recv", size_bytes), size_bytes)
        paces = [self.links.network_s_per_byte, *(1 / tier.bytes_s for tier in self.span.tiers)]
        return self._by_nodes(size_bytes, max(paces) * size_bytes, 0)

    @property
    def round_trip_s(self) -> float:
        """Paid once by a stream of pushes and pulls, whose parts follow each other without waiting."""
        return 2 * (self.links.network_hop_s + sum(tier.latency_s for tier in self.span.tiers))

    def _by_nodes(self, size_bytes: float, network_s: float, host_s_per_byte: float) -> Message:
        """A reduce-scatter in the node, each device's part over the network, and an all-gather, in a pipeline."""
        local = self.node.ranks
        inside_s, out_s = self.node.time_s("all_reduce", size_bytes), size_bytes / local * host_s_per_byte
        if self.on_pcie:  # the way to the NIC is the same bus
            inside_s, out_s = inside_s + size_bytes / local * self.bus_s_per_byte, 0
        sent_bytes = size_bytes * (bus_factor("all_reduce", local) + 1 / local)
        return self._transfer(max(inside_s, out_s, network_s), sent_bytes)

    def _nic_s_per_byte(self, connections: int, incast: float) -> float:
        span, constants = self.span, fitted_constants()
        if span.fabric != "tcp":  # flow control keeps an RDMA link full, and no CPU touches its bytes
            return self.links.network_s_per_byte
        line = span.network_bytes_s * constants["tcp_efficiency"] * incast
        sockets = constants["socket_gb_s"] * 1e9 * sqrt(connections / NCCL_CONNECTIONS)
        return span.network_scales[0] / min(line, sockets)


def _incast(senders: int, receivers: int) -> float:
    """The share of the links' rate that is left when each sender picks a receiver without regard to the others."""
    return receivers * (1 - (1 - 1 / receivers) ** senders) / min(senders, receivers)
