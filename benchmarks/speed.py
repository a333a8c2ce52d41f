"""The whole process's time and memory for `planner recommend`, as the median of several runs.

python benchmarks/speed.py [RUNS]
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from statistics import median

THREE_TIERS = "--set nodes_per_leaf=16 --set oversubscription=2 --set nodes_per_pod=64 --set pod_oversubscription=2"


def job(model: str, nodes: int, seq_len: int, batch: int, more: str = "") -> str:
    return f"recommend {model} --cluster dgx-h100 --nodes {nodes} --seq-len {seq_len} --global-batch {batch} {more}"


CASES = {
    "--help": "--help",
    "8B on 64": job("llama-3.1-8b", 8, 8192, 512),
    "70B on 1,024": job("llama-3.1-70b", 128, 8192, 2048),
    "405B on 16,384": job("llama-3.1-405b", 2048, 8192, 2048),
    "DeepSeek-V3 on 2,048": job("deepseek-v3", 256, 4096, 8192),
    "70B on 1,024, three tiers": job("llama-3.1-70b", 128, 8192, 2048, THREE_TIERS),
    "405B on 16,384, three tiers": job("llama-3.1-405b", 2048, 8192, 2048, THREE_TIERS),
    "DeepSeek-V3 on 2,048, three tiers": job("deepseek-v3", 256, 4096, 8192, THREE_TIERS),
    "70B on 10,240": job("llama-3.1-70b", 1280, 8192, 20480),
    "70B with 800 layers on 1,024": job("llama-3.1-70b", 128, 8192, 2048, "--set model.num_hidden_layers=800"),
}


def measured(arguments: str) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MB."""
    start = time.perf_counter()
    process = subprocess.Popen(["planner", *arguments.split()], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"planner {arguments} failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main() -> None:
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 5
    print("| case | wall, s | CPU, s | peak, MB |\n|---|---|---|---|")
    for name, arguments in CASES.items():
        wall_s, cpu_s, peak_mb = map(median, zip(*(measured(arguments) for _ in range(runs)), strict=True))
        print(f"| {name} | {wall_s:.2f} | {cpu_s:.2f} | {peak_mb:.0f} |", flush=True)


if __name__ == "__main__":
    main()
