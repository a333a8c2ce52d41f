"""What NCCL gets from each kind of link: latency per hop and time per byte, for each of its protocols."""

from __future__ import annotations

import math
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from planner.cost.network.span import Span

Constants = Mapping[str, float]

US = 1e-6
LL128_PAYLOAD = 120 / 128  # each 128-byte line carries an 8-byte flag
LL_PAYLOAD = 1 / 2  # each 8-byte store carries a 4-byte flag
NEWER_THAN_AMPERE = ("hopper", "blackwell")
PCIE = ("pcie", "host")


@cache
def fitted_constants() -> Constants:
    return tomllib.loads((files("planner.profiles") / "collectives.toml").read_text(encoding="utf-8"))


class Links(NamedTuple):
    """A span's links under one protocol."""

    protocol: str
    payload: float  # the share of the bytes on a link that are data
    start_s: float  # launching the kernel and its first handshake
    hop_s: float  # to a neighbour inside the node
    network_hop_s: float
    intra_s_per_byte: float  # of one rank
    network_s_per_byte: float  # of the group's ranks in one node together


def protocols(span: Span) -> tuple[str, ...]:
    """LL128 needs 128-byte stores to arrive whole, as NVLink and RDMA promise. Some plugins allow only Simple."""
    if _transport(span) == "tcpx" or (span.fabric == "efa" and span.architecture not in NEWER_THAN_AMPERE):
        return ("simple",)
    return ("ll", "simple") if span.intra in PCIE or span.fabric == "tcp" else ("ll", "ll128", "simple")


def _transport(span: Span) -> str:
    """Google's first GPUDirect-TCP, on hosts with a NIC for two GPUs, runs through the kernel; the second does not."""
    if span.fabric == "gpudirect-tcp":
        return "tcpx" if span.shared_nics else "tcpxo"
    return "infiniband" if span.fabric == "omnipath" else span.fabric


def _intra_efficiency(span: Span, constants: Constants) -> float:
    if span.intra in PCIE:
        direct = span.intra == "pcie" and span.local <= 2  # larger groups cross the CPU's root ports and sockets
        return constants["pcie_pair_efficiency" if direct else "pcie_host_efficiency"]
    if span.intra == "xgmi":
        return constants["xgmi_efficiency"]
    return constants["nvlink5_efficiency" if span.architecture == "blackwell" else "nvlink_efficiency"]


def _network_bytes_s(span: Span, constants: Constants) -> float:
    rate = span.network_bytes_s * constants[f"{_transport(span)}_efficiency"]
    if span.fabric == "tcp":  # the CPU copies every byte, on a few threads for each NIC
        return min(rate, constants["socket_gb_s"] * 1e9 * min(span.nics, math.sqrt(span.nics)))
    return rate


def links_of(span: Span, protocol: str, constants: Constants) -> Links:
    payload = {"ll": LL_PAYLOAD, "ll128": LL128_PAYLOAD, "simple": 1.0}[protocol]
    generation = {"hopper": "", "ada": "", "blackwell": "blackwell"}.get(span.architecture, "older")
    slower = constants[f"{generation}_latency_factor"] if generation and span.intra != "xgmi" else 1.0
    slower *= span.intra_scales[1]
    hop_s = constants[f"{protocol}_hop_us"] * US * slower
    if span.intra in PCIE:
        hop_s *= constants[f"{span.intra}_hop_factor"]
    reached = {"ll": constants["ll_efficiency"], "ll128": constants["ll128_efficiency"], "simple": 1.0}[protocol]
    intra = span.intra_scales[0] / (span.intra_bytes_s * _intra_efficiency(span, constants) * reached)
    start_s = constants[f"{protocol}_start_us"] * US * slower
    if not span.crosses_network:
        return Links(protocol, payload, start_s, hop_s, 0.0, intra, 0.0)
    network_hop_s = constants[f"{_transport(span)}_hop_us"] * US * span.network_scales[1]
    start_s += constants["network_start_hops"] * network_hop_s  # a CPU thread has to post the first transfer
    network_hop_s *= 1.0 if protocol == "ll" else constants[f"{protocol}_network_hop_factor"]
    # LL goes through the host's memory, where the CPU checks its flags.
    reached = constants["ll_network_efficiency"] if protocol == "ll" else payload
    network = span.network_scales[0] / (_network_bytes_s(span, constants) * reached)
    if span.off_rail:  # one more hop, to the device whose NIC is on the receiver's rail
        network_hop_s += hop_s
        network = network + intra / span.local if span.rails == "only" else max(network, intra / span.local)
    return Links(protocol, payload, start_s, hop_s, network_hop_s, intra, network)
