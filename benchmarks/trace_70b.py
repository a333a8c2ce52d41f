"""Time and memory of tracing Llama 3.1 70B at 8,192 tokens, imports included: python benchmarks/trace_70b.py."""

import json
import resource
import subprocess
import sys
import time

LIMIT_S, LIMIT_GB = 30, 2


def main() -> int:
    command = [
        sys.executable,
        "-m",
        "planner",
        "profile",
        "llama-3.1-70b",
        "--from-code",
        "--seq-len",
        "8192",
        "--json",
    ]
    start = time.perf_counter()
    profile = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    wall_s, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    print(f"{profile['parameters']:,} parameters traced")
    print(f"{wall_s:.1f} s (limit {LIMIT_S}) and {peak_gb:.2f} GB (limit {LIMIT_GB})")
    return wall_s > LIMIT_S or peak_gb > LIMIT_GB


if __name__ == "__main__":
    sys.exit(main())
