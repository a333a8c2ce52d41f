"""`planner tune --run` on two gloo ranks over a rate-limited link, against timing every layout.

    python benchmarks/tune_loop.py

It needs what namespaces.py needs. Two small scripts stand in for Slurm, so the trials go through slurm.sh, and start
launch.sh in each namespace. The first trial is a poor layout, and the cluster's file overstates the link.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from namespaces import ADDRESSES, BATCH, MODEL, join, on_both

from planner import load_plan
from planner.plan.describe import layout_text
from planner.plan.store import save_plan
from planner.workflows.planning.estimate import with_layout_keys

SMALLER = {"hidden_size": 128, "intermediate_size": 384, "max_position_embeddings": 64}  # the link sets the pace
FIRST = "zero=3"
LAYOUTS = (
    *({"zero": zero, "micro_batch": size} for zero in (0, 2, 3) for size in (1, 4)),
    *({"zero": 0, "tp": 2, "micro_batch": size} for size in (1, 8)),
    *({"zero": 0, "pp": 2, "virtual_stages": chunks, "micro_batch": size} for chunks in (1, 2) for size in (1, 2)),
)
OVERSTATED = 4  # times the link's rate
SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift; done
SLURM_NODEID=1 {peer} "$@" &
SLURM_NODEID=0 "$@"
"""


def planner(*words: object, **more: str) -> str:
    command = [sys.executable, "-m", "planner", *map(str, words)]
    return subprocess.run(command, env=os.environ | more, stdout=subprocess.PIPE, text=True, check=True).stdout


def tune(prefixes: list[list[str]], trials: int) -> None:
    """Writes tuned.json."""
    Path("model.json").write_text(json.dumps(MODEL | SMALLER))
    on_both(prefixes, "-m", "planner", "cluster", "probe", "-o", "probed.toml")
    job = ["model.json", "--cluster", "probed.toml", "--target", "pytorch", "--precision", "fp32"]
    job += ["--global-batch", BATCH, "--fix", FIRST]
    scale = json.loads(planner("estimate", *job, "--json"))["cluster"]["calibration"]["network_scale"]
    planner("estimate", *job, "--set", f"cluster.calibration.network_scale={scale / OVERSTATED}", "-o", "plan.json")
    planner("export", "plan.json", "--slurm", "-o", "export")
    with Path("export/settings.sh").open("a") as file:
        file.write("export LEARNING_RATE=1e-4 SKIP_CHECK=1 GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1\n")
    Path("bin").mkdir()
    for name, text in {"srun": SRUN.format(peer=shlex.join(prefixes[1])), "scontrol": f"echo {ADDRESSES[0]}"}.items():
        Path("bin", name).write_text(text)
        Path("bin", name).chmod(0o755)
    path = os.pathsep.join([str(Path("bin").resolve()), str(Path(sys.executable).parent), os.environ["PATH"]])
    slurm = {"PATH": path, "SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "both", "CUDA_VISIBLE_DEVICES": ""}
    print(planner("tune", "plan.json", "--run", "export", "--trials", trials, "-o", "tuned.json", **slurm), flush=True)


def compare(prefixes: list[list[str]]) -> None:
    """Times the tuned plan again, in one launch with all the others."""
    first = load_plan("plan.json")
    plans = [load_plan("tuned.json"), *(with_layout_keys(first, keys) for keys in LAYOUTS)]
    for number, plan in enumerate(plans):
        save_plan(plan, f"{number}.json")
    on_both(prefixes, str(Path(__file__).with_name("namespaces.py")), "--train", ".")
    times_s = json.loads(Path("measured.json").read_text())
    for plan, time_s in zip(plans, times_s, strict=True):
        print(f"{time_s:6.2f} s  {layout_text(plan.layout, brief=True)}{' (tuned)' * bool(plan.tuned)}")
    print(f"The tuned plan is {times_s[0] / min(times_s) - 1:.0%} slower than the fastest.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbps", type=float, default=100, help="the link's rate each way")
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--inside"])
    holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)  # it ends when its input closes
    with holder, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        prefixes = join(holder.pid, arguments.mbps)
        tune(prefixes, arguments.trials)
        compare(prefixes)


if __name__ == "__main__":
    main()
