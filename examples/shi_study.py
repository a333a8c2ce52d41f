"""The study of Shi et al. (arXiv 2005.13247), predicted: seven methods on 4 to 32 RTX 2080 Ti.

    python examples/shi_study.py [FLAG…]

Flags go to `planner compare`. With `--set fabric=tcp` it runs TCP over the same link.
"""

import json
import subprocess
import sys
from pathlib import Path

CLUSTER = Path(__file__).parent / "clusters" / "2080ti-infiniband.toml"
METHODS = ("bsp-ps", "bsp-a2a", "wfbp-ps", "wfbp-a2a", "mg-wfbp", "bytescheduler-ps", "bytescheduler-a2a")
JOBS = {"resnet-50": (64, "optimizer=sgd"), "bert-base": (64, "seq_len=64"), "bert-large": (8, "seq_len=64")}

print(f"{'scaling efficiency':20}", *METHODS, sep="  ")
for model, (batch, setting) in JOBS.items():
    for nodes in (1, 2, 4, 8):
        job = f"--nodes {nodes} --global-batch {4 * nodes * batch} --precision fp32 --set {setting} --json".split()
        command = [sys.executable, "-m", "planner", "compare", model, "--cluster", CLUSTER, *job, *sys.argv[1:]]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        if done.returncode:
            sys.exit(done.returncode)
        comparison = json.loads(done.stdout)
        efficiency = {each["name"]: each["scaling_efficiency"] for each in comparison["methods"]}
        print(f"{model:12}{4 * nodes:3} GPUs", *(f"{efficiency[name]:{len(name)}.0%}" for name in METHODS), sep="  ")
    print(f"  intensity {comparison['model_intensity']:.0f}; the limit is {comparison['limiting_link']}")
