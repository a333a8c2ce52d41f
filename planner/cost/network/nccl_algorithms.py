"""Collective algorithms. Each is one function, from a span and its links to the hops and bytes on its critical path.

With n ranks on k nodes, g to a node. Bytes are per byte of the whole buffer, as nccl-tests counts it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from planner.cost.network.nccl_links import NEWER_THAN_AMPERE, PCIE, US, Constants, Links
from planner.cost.network.span import Span, Tier

REDUCING = ("all_reduce", "reduce_scatter", "all_gather")
TREE_HEADS = 8  # the most devices of a node that send for a tree or to a switch (NCCL_MAX_DIRECT_ARITY + 1)


class Path(NamedTuple):
    latency_s: float
    s_per_byte: float  # on the links inside the nodes and on the NICs
    leaving: Callable[[Tier], float]  # bytes that the group sends out of one block of a tier
    crossings: Callable[[Tier], float]  # times that the critical path leaves such a block


def _laps(op: str) -> int:
    """An all-reduce is a reduce-scatter and then an all-gather."""
    return 2 if op == "all_reduce" else 1


def _pipelined(intra: float, network: float, constants: Constants) -> float:
    """Links in a pipeline run at the slower one's pace, and somewhat below it when the two are close."""
    power, slower = constants["bottleneck_sharpness"], max(intra, network)
    return float(slower * (1 + (min(intra, network) / slower) ** power) ** (1 / power))


def _depth(count: int) -> int:
    return math.ceil(math.log2(count))


def _tree_bytes(blocks: int) -> float:
    """In a double binary tree each node sends the buffer up once and down once; of two nodes, each does one."""
    return 1.0 if blocks == 2 else 2.0


def _tree_leaving(tier: Tier) -> float:
    return 2 * (tier.blocks - 1) / tier.blocks


def _through_heads(span: Span, links: Links) -> float:
    return links.network_s_per_byte * max(1.0, span.local / TREE_HEADS)


def ring(span: Span, op: str, links: Links, constants: Constants) -> Path | None:
    """n - 1 hops a lap, k - 1 of them on the network. Channels enter a node by different NICs."""
    if op not in (*REDUCING, "broadcast"):
        return None
    n, k, g, laps = span.ranks, span.nodes, span.local, _laps(op)
    sent = 1.0 if op == "broadcast" else laps * (n - 1) / n
    hop_s, per_byte = links.hop_s, links.intra_s_per_byte
    if k == 1 and span.intra not in PCIE:  # the same thread blocks also copy the rank's own part, 1/n of the buffer
        per_byte *= 1 + constants["ring_own_part"] / (n * sent)
    if k > 1:  # every step also posts a transfer on some node's NIC, which paces the hops inside the nodes
        hop_s = hop_s * constants["ring_pacing"] + links.network_hop_s * constants["ring_network_pacing"]
        per_byte = _pipelined(links.intra_s_per_byte * (g - 1) / g, links.network_s_per_byte, constants)
    latency_s = links.start_s + laps * ((n - k) * hop_s + (k - 1) * links.network_hop_s)
    return Path(latency_s, sent * per_byte, lambda tier: sent, lambda tier: laps * (tier.blocks - (k == tier.blocks)))


def tree(span: Span, op: str, links: Links, constants: Constants) -> Path | None:
    """A chain inside each node and a double binary tree between nodes, up and then down."""
    if op != "all_reduce":
        return None
    k, g = span.nodes, span.local
    latency_s = links.start_s + 2 * ((g - 1) * links.hop_s + _depth(k) * links.network_hop_s)
    intra = 2 * (g - 1) / g * links.intra_s_per_byte / constants["tree_chain_efficiency"]
    efficiency = constants["tree_pair_efficiency" if k == 2 else "tree_efficiency"]
    network = _tree_bytes(k) * _through_heads(span, links) / efficiency
    return Path(latency_s, _pipelined(intra, network, constants), _tree_leaving, lambda tier: 2 * _depth(tier.blocks))


def _has_nvls(span: Span) -> bool:
    return span.intra == "nvswitch" and span.architecture in NEWER_THAN_AMPERE and span.local > 2


def _nvls_node(span: Span, constants: Constants) -> tuple[float, float]:
    """Latency and time per byte of an all-reduce in the NVSwitch: a rank sends the buffer, then its reduced part."""
    efficiency = constants["nvls5_efficiency" if span.architecture == "blackwell" else "nvls_efficiency"]
    latency_s = (constants["nvls_start_us"] + span.local * constants["nvls_rank_us"]) * US * span.intra_scales[1]
    return latency_s, (1 + 1 / span.local) * span.intra_scales[0] / (span.intra_bytes_s * efficiency)


def nvls(span: Span, op: str, links: Links, constants: Constants) -> Path | None:
    """NVLink SHARP. A gather or a scatter still moves the whole buffer over each link, so it saves only hops."""
    if op not in REDUCING or span.nodes > 1 or not _has_nvls(span):
        return None
    return Path(*_nvls_node(span, constants), lambda tier: 0, lambda tier: 0)


def nvls_tree(span: Span, op: str, links: Links, constants: Constants) -> Path | None:
    """NVLink SHARP inside each node, and a double binary tree between nodes."""
    if op != "all_reduce" or span.nodes == 1 or not _has_nvls(span):
        return None
    latency_s, intra = _nvls_node(span, constants)
    latency_s += links.start_s + 2 * _depth(span.nodes) * links.network_hop_s
    efficiency = constants["tree_pair_efficiency" if span.nodes == 2 else "nvls_tree_efficiency"]
    per_byte = _pipelined(intra, _tree_bytes(span.nodes) * _through_heads(span, links) / efficiency, constants)
    return Path(latency_s, per_byte, _tree_leaving, lambda tier: 2 * _depth(tier.blocks))


def pat(span: Span, op: str, links: Links, constants: Constants) -> Path | None:
    """Parallel aggregated trees: log k steps, and a little work for each peer. Figures from NCCL's tuning.cc."""
    if op not in ("all_gather", "reduce_scatter") or span.local > 1 or span.nodes == 1:
        return None
    n, per_peer_s, efficiency = span.ranks, 2.8 * US, 0.75
    latency_s = links.start_s + _depth(n) * links.network_hop_s + n * per_peer_s
    sent = (n - 1) / n
    # Far partners get the small pieces, but every rank of a block has one outside it.
    return Path(
        latency_s,
        sent * links.network_s_per_byte / efficiency,
        lambda tier: sent * (1 + _depth(tier.inside) / 2),
        lambda tier: _depth(n),
    )


def in_network(span: Span, op: str, links: Links, constants: Constants) -> Path | None:
    """The network's switches reduce (SHARP, NCCL's CollNet): each node sends the buffer once and gets the sum."""
    if op not in REDUCING or span.switch_share > 1 or span.local > TREE_HEADS:
        return None
    if op != "all_reduce" and (span.shared_nics or (span.local > 1 and span.intra != "nvswitch")):
        return None
    g, laps = span.local, _laps(op)
    latency_s, intra = laps * (g - 1) * links.hop_s, laps * (g - 1) / g * links.intra_s_per_byte
    if op == "all_reduce" and _has_nvls(span):
        latency_s, intra = _nvls_node(span, constants)
    per_byte = _pipelined(intra, links.network_s_per_byte / constants["tree_pair_efficiency"], constants)
    return Path(links.start_s + latency_s + 2 * links.network_hop_s, per_byte, lambda tier: 1, lambda tier: 2)


def _pair_bytes(span: Span, tier: Tier) -> float:
    return tier.pairs / span.ranks * tier.bytes_s / tier.spread_bytes_s


def _exchange(span: Span, links: Links, constants: Constants, forwarded: bool) -> tuple[float, float]:
    """Time per byte of an all-to-all inside the nodes and on the NICs: every rank sends 1/n to each other."""
    n, g = span.ranks, span.local
    intra = ((g - 1) / g if forwarded else (g - 1) / n) * links.intra_s_per_byte / constants["send_efficiency"]
    if span.intra in PCIE:  # half of a socket's traffic crosses to the other over a link like a device's
        intra *= max(1.0, g / 4)
    return intra, span.pairs / n * links.network_s_per_byte / constants["network_send_efficiency"]


def _peers_s(local: int, remote: int, constants: Constants) -> float:
    return (local * constants["send_peer_us"] + remote * constants["send_network_peer_us"]) * US


def direct(span: Span, op: str, links: Links, constants: Constants) -> Path | None:
    """Sends and receives between peers. On rails, data first moves to the device on the receiver's rail."""
    if op not in ("all_to_all", "send_recv") or links.protocol == "ll128":
        return None
    start_s = links.start_s + constants["send_network_hops"] * links.network_hop_s
    intra, network = _exchange(span, links, constants, forwarded=bool(span.rails))
    if op == "send_recv":
        inside = links.intra_s_per_byte / constants["send_efficiency"]
        outside = span.local * links.network_s_per_byte / constants["network_send_efficiency"]
        return Path(start_s, outside or inside, lambda tier: 1, lambda tier: 1)
    latency_s = start_s + _peers_s(span.local - 1, span.ranks - span.local, constants)
    per_byte = intra + network if span.rails == "only" else max(intra, network)
    return Path(latency_s, per_byte, lambda tier: _pair_bytes(span, tier), lambda tier: 1)


def two_level(span: Span, op: str, links: Links, constants: Constants) -> Path | None:
    """A collective inside each node, pipelined with g of them across nodes, one for each position in a node."""
    n, k, g, laps = span.ranks, span.nodes, span.local, _laps(op)
    if k == 1 or g == 1 or op not in (*REDUCING, "all_to_all"):
        return None
    if op == "all_to_all" and links.protocol == "ll128":
        return None
    if op == "all_to_all":
        latency_s = 2 * links.start_s + _peers_s(g - 1, k - 1, constants)
        latency_s += constants["send_network_hops"] * links.network_hop_s
        per_byte = _pipelined(*_exchange(span, links, constants, forwarded=True), constants)
        return Path(latency_s, per_byte, lambda tier: _pair_bytes(span, tier), lambda tier: 1)
    latency_s = (laps + 1) * links.start_s + laps * ((g - 1) * links.hop_s + (k - 1) * links.network_hop_s)
    sent = laps * (k - 1) / k
    per_byte = _pipelined(laps * (n - k) / n * links.intra_s_per_byte, sent * links.network_s_per_byte, constants)
    return Path(latency_s, per_byte, lambda tier: sent, lambda tier: laps * tier.blocks)


def halving_doubling(span: Span, op: str, links: Links, constants: Constants) -> Path | None:
    """log n exchanges, each of half the last, nearest partner first. Odd ranks out hand over their whole buffer."""
    if op not in REDUCING:
        return None
    n, k, g, laps = span.ranks, span.nodes, span.local, _laps(op)
    latency_s = _depth(g) * (links.hop_s + links.start_s) + _depth(k) * (links.network_hop_s + links.start_s)
    per_byte = (g - 1) / g * links.intra_s_per_byte + (k - 1) / k * links.network_s_per_byte
    if n & (n - 1):
        per_byte += links.intra_s_per_byte if g > 1 else links.network_s_per_byte
    return Path(
        laps * latency_s,
        laps * per_byte,
        lambda tier: laps * (tier.blocks - 1) / tier.blocks,
        lambda tier: laps * _depth(tier.blocks),
    )


class Algorithm(NamedTuple):
    path: Callable[[Span, str, Links, Constants], Path | None]
    every_protocol: bool = False  # else only Simple
    default_for: tuple[str, ...] = ()  # the operations for which NCCL considers it unasked
    since: tuple[int, ...] = ()  # the first NCCL version with it; empty if NCCL_ALGO cannot name it


ALGORITHMS = {
    "ring": Algorithm(ring, True, (*REDUCING, "broadcast"), (2, 0)),
    "tree": Algorithm(tree, True, ("all_reduce",), (2, 4)),
    "nvls": Algorithm(nvls, False, ("all_reduce",), (2, 17)),
    "nvls-tree": Algorithm(nvls_tree, False, ("all_reduce",), (2, 18)),
    "pat": Algorithm(pat, False, ("all_gather", "reduce_scatter"), (2, 23)),
    "direct": Algorithm(direct, True, ("all_to_all", "send_recv")),
    "in-network": Algorithm(in_network),
    "two-level": Algorithm(two_level, True),
    "halving-doubling": Algorithm(halving_doubling),
}
