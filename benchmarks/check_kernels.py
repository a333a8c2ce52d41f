"""The roofline against the kernels that measure_gpu.py timed.

python benchmarks/check_kernels.py
"""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from planner.cluster.device import load_device
from planner.cost.constants import Constants, fitted_constants
from planner.cost.layer.operators import op_cost
from planner.cost.layer.operators.kind import OpContext, Shard
from planner.cost.layer.roofline import kernels_of
from planner.cost.software import software_named
from planner.model.graph import Attention, Op
from planner.plan.job import Job
from planner.plan.precision import PRECISIONS

KERNELS = [
    json.loads(line) for line in (Path(__file__).with_name("data") / "h200-kernels.jsonl").read_text().splitlines()
]


def predicted_s(row: dict[str, Any], constants: Constants) -> float:
    """Forward and backward."""
    kernels = kernels_of(load_device(row["device"]), PRECISIONS["bf16"], constants)
    if row["kind"] == "matmul":
        m, k, n = row["rows"], row["depth"], row["columns"]
        return kernels.alignment_slowdown(k, n) * sum(
            kernels.matmul_s(*each) for each in ((m, k, n), (m, n, k), (n, m, k))
        )
    heads, size = row["heads"], row["head_dim"]
    attention = Attention(heads, heads, size, size, causal=row["causal"])
    op = Op("attention", "attention", 3 * heads * size, heads * size, attention=attention)
    job = Job(seq_len=row["seq_len"], precision="bf16", attention=row["kernel"])
    cost = op_cost(op, OpContext(kernels, software_named("pytorch"), job, Shard(row["batch"]), "trained", True))
    return cost.forward_s + cost.backward_s


def main() -> None:
    errors = defaultdict(list)
    for row in KERNELS:
        kind = row.get("kernel") or f"matmul, {'512 rows or fewer' if row['rows'] <= 512 else '2,048 rows or more'}"
        errors[kind].append(predicted_s(row, fitted_constants()) / row["time_s"] - 1)
    print("| kernels | shapes | median error | bias |\n|---|---|---|---|")
    for kind, own in errors.items():
        print(f"| {kind} | {len(own)} | {median(map(abs, own)):.0%} | {median(own):+.0%} |")


if __name__ == "__main__":
    main()
