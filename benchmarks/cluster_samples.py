"""Import real outputs of nvidia-smi, Slurm and nccl-tests, and compare with what each is known to hold.

    python benchmarks/cluster_samples.py FOLDER

FOLDER holds the outputs and `expected.json`, which has the facts of each under its relative path. Exits 1 on any
difference.
"""

import json
import sys
from pathlib import Path

from planner.cluster.hostlist import expand
from planner.workflows.measurements.cluster_import import import_cluster, read_evidence


def facts(path, expected):
    """Triples of a name, what was read and what is expected."""
    found = read_evidence([path])
    cluster = import_cluster(found, "sample", {})
    if expected["kind"] == "nvidia-smi":
        yield from ((key, getattr(cluster, key), expected[key]) for key in ("devices_per_node", "intra_node"))
        yield "NICs", found.node.nics, expected["compute_nics"]
    elif expected["kind"] == "slurm":
        yield "nodes", cluster.nodes, expected["nodes"]
        leaves = sum(bool(expand(switch.hosts)) for switch in cluster.switches)
        yield "leaves", leaves, expected.get("leaf_switches") or expected["blocks"]
    else:
        yield "nodes", cluster.nodes, expected["nodes"] or cluster.nodes
        yield "ranks", {table.ranks for table in found.tables}, {expected["ranks"]}
        tests = [(test["op"], test["time_us_at_max_bytes"], test["peak_busbw_gb_s"]) for test in expected["tests"]]
        yield "tests", [(table.op, table.times_us[-1], table.peak_bus_gb_s) for table in found.tables], tests


def main():
    folder = Path(sys.argv[1])
    samples = json.loads((folder / "expected.json").read_text())
    faults = [
        f"{name}: {fact} is {read}, not {known}"
        for name, expected in samples.items()
        for fact, read, known in facts(folder / name, expected)
        if read != known
    ]
    print(*faults, f"{len(samples)} samples, {len(faults)} differences", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
