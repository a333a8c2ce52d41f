"""Fit the constants of the collective model, and report its error with each source left out of the fit in turn.

    python benchmarks/fit_collectives.py FOLDER [--write] [--leave-out]

FOLDER holds measured sweeps as *.jsonl, in the format of `planner collectives --runs`. With no option, this scores
the shipped constants and exits 1 if the error is over the floor.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from planner.cost.network.nccl_links import fitted_constants
from planner.workflows.measurements.collective_runs import predict_us, read_sweep, spread_span

FLOOR = 0.14  # median error, as the mean over sources
PULL = 0.15  # weight of a constant's log distance from its start, against a source's total weight of 1
ROBUST = 0.05  # log errors beyond this count less than their square
MAX_FLOOR_US = 40  # the highest floor that a harness is known to put under its times
OUTPUT = Path(__file__).parent.parent / "profiles" / "collectives.toml"

# Name: (start, meaning). Starts are NCCL's own estimates (tuning.cc) where it has one, else round figures.
STARTS = {
    "ll_start_us": (6.6, "kernel launch and first handshake, under LL"),
    "ll128_start_us": (14, "the same under LL128"),
    "simple_start_us": (8.4, "the same under Simple"),
    "ll_hop_us": (0.6, "one NVLink hop, under LL"),
    "ll128_hop_us": (1.9, "the same under LL128"),
    "simple_hop_us": (3.4, "the same under Simple"),
    "older_latency_factor": (1.3, "those latencies before Hopper"),
    "blackwell_latency_factor": (1.3, "those latencies on Blackwell, whose GPUs have two dies"),
    "pcie_hop_factor": (1.5, "a PCIe hop over an NVLink hop"),
    "host_hop_factor": (3, "a hop through the host's memory over an NVLink hop"),
    "nvlink_efficiency": (0.8, "a ring's share of the line rate"),
    "nvlink5_efficiency": (0.8, "the same on Blackwell"),
    "xgmi_efficiency": (0.8, "the same on AMD's links"),
    "pcie_pair_efficiency": (0.7, "the same between two PCIe devices with peer access"),
    "pcie_host_efficiency": (0.45, "the same through the CPU"),
    "ll_efficiency": (0.4, "LL's rate over Simple's, inside a node"),
    "ll128_efficiency": (0.9, "LL128's rate over Simple's, inside a node"),
    "simple_ramp": (0.5, "a pipeline's fill and drain, over the root of latency times wire time"),
    "ll_ramp": (0.2, "the same under LL and LL128, which pass data on line by line"),
    "bottleneck_sharpness": (6, "the norm that combines two links of a pipeline; infinite would be the maximum"),
    "nvls_start_us": (20, "an NVLS call"),
    "nvls_rank_us": (1, "and more for each rank in the domain"),
    "nvls_efficiency": (0.68, "NVLS's share of the line rate on Hopper"),
    "nvls5_efficiency": (0.55, "the same on Blackwell"),
    "tree_chain_efficiency": (0.8, "a tree's rate over a ring's, inside a node"),
    "tree_pair_efficiency": (0.85, "the same on the NICs of two nodes"),
    "tree_efficiency": (0.7, "the same on the NICs of more"),
    "nvls_tree_efficiency": (0.8, "the same for NVLSTree"),
    "send_peer_us": (0.5, "an all-to-all's work for each peer in the node"),
    "send_network_peer_us": (1.5, "the same for each peer outside it"),
    "send_network_hops": (2, "network hops in a send: the receiver's go-ahead, then the data"),
    "send_efficiency": (0.92, "sends' rate over a ring's, inside a node"),
    "network_send_efficiency": (0.9, "the same on the NICs"),
    "network_start_hops": (1, "network hops' worth of time before the first transfer"),
    "ring_pacing": (1.5, "a local hop of a ring across nodes, over one of a ring inside a node"),
    "ring_network_pacing": (0.1, "and the share of a network hop that it waits on top"),
    "ring_own_part": (0.2, "a ring's time to copy a rank's own bytes, over its time to send as many"),
    "ll128_network_hop_factor": (1.7, "a network hop under LL128 over one under LL"),
    "simple_network_hop_factor": (3, "the same under Simple"),
    "ll_network_efficiency": (0.2, "LL's rate over Simple's, on the NICs"),
    "socket_gb_s": (2.2, "what the CPU moves through one NIC's sockets"),
}
for transport, hop_us, efficiency in (
    ("infiniband", 5, 0.96), ("roce", 7, 0.94), ("slingshot", 7, 0.9), ("efa", 18, 0.94), ("tcp", 20, 0.9),
    ("tcpx", 50, 0.8), ("tcpxo", 15, 0.9),
):  # fmt: skip
    STARTS[f"{transport}_hop_us"] = (hop_us, "one network hop under LL")
    STARTS[f"{transport}_efficiency"] = (efficiency, "a ring's share of the NICs' line rate")


def read(folder):
    sources = {}
    for path in sorted(folder.glob("*.jsonl")):
        for line in path.read_text().splitlines():
            row = json.loads(line)
            cluster, sweep = read_sweep(row, row["id"])
            span = spread_span(cluster, sweep.ranks, sweep.nodes)
            sources.setdefault(row["source"]["name"], []).append((span, sweep))
    return sources


def ratios(rows, constants):
    return np.concatenate([np.divide(predict_us(*row, constants), row[1].measured_us) for row in rows])


def fit(sources):
    """Robust least squares on log times. A source weighs as the root of its sweeps, so none outvotes the rest.

    A harness that drives all GPUs from one thread, or from Python, puts a floor under its times. Each source gets
    such a floor while fitting, so that it does not pass for latency. The floors are then thrown away.
    """
    start = np.log([value for value, _ in STARTS.values()])
    shares = np.array([name.endswith("efficiency") for name in STARTS])
    measured = [np.concatenate([sweep.measured_us for _, sweep in rows]) for rows in sources.values()]

    def residuals(logs):
        constants = dict(zip(STARTS, np.exp(logs).tolist(), strict=True))
        parts = [(logs - start) * np.where(shares, 3, 1) * PULL]
        for rows, times_us in zip(sources.values(), measured, strict=True):
            errors = np.log(np.maximum(ratios(rows, constants), min(times_us.min(), MAX_FLOOR_US) / times_us))
            softened = np.sign(errors) * ROBUST * np.sqrt(2 * (np.sqrt(1 + (errors / ROBUST) ** 2) - 1))
            parts.append(softened * np.sqrt(2 * np.sqrt(len(rows)) / len(errors)))
        return np.concatenate(parts)

    bounds = (start - 2, np.where(shares, np.log(0.99), start + 2))
    logs = least_squares(residuals, start, bounds=bounds, ftol=1e-3, max_nfev=15).x
    return {name: float(f"{value:.3g}") for name, value in zip(STARTS, np.exp(logs), strict=True)}


def error(rows, constants):
    return float(np.median(np.abs(ratios(rows, constants) - 1)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true", help="fit, and write profiles/collectives.toml")
    parser.add_argument("--leave-out", action="store_true", help="also fit once without each source")
    arguments = parser.parse_args()
    sources = read(arguments.folder)
    constants = fit(sources) if arguments.write else fitted_constants()
    if arguments.write:
        lines = [f"{name} = {value:g}  # {STARTS[name][1]}" for name, value in constants.items()]
        header = "# The collective model's constants. Written by benchmarks/fit_collectives.py --write."
        OUTPUT.write_text("\n".join([header, *lines, ""]))
    table = []
    print(f"{'source':20} sweeps  fitted" + "  left out" * arguments.leave_out)
    for name, rows in sources.items():
        table.append([error(rows, constants)])
        if arguments.leave_out:
            table[-1].append(error(rows, fit({other: each for other, each in sources.items() if other != name})))
        print(f"{name:20} {len(rows):6}", *(f"{value:7.1%}" for value in table[-1]), flush=True)
    means = np.mean(table, axis=0)
    print(f"{'mean over sources':27}", *(f"{value:7.1%}" for value in means))
    return int(means[0] > FLOOR)


if __name__ == "__main__":
    sys.exit(main())
