"""Probe, predict and run on two network namespaces that a rate-limited link joins: python benchmarks/namespaces.py.

It needs Linux with unshare, nsenter, ip and tc. The namespaces are its own, so it needs no privileges and leaves the
machine's network alone. Each holds one CPU rank.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

LAYOUTS = ("zero=0", "zero=2", "zero=3", "zero=3,micro_batch=4", "tp=2", "pp=2", "pp=2,schedule=interleaved")
MODEL = {
    "model_type": "llama", "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4,
    "num_attention_heads": 4, "vocab_size": 1024, "max_position_embeddings": 256,
}  # fmt: skip
BATCH, WARM_STEPS, TIMED_STEPS = 8, 2, 3
ADDRESSES = ("192.0.2.1", "192.0.2.2")


def train(folder: Path) -> None:
    """On each rank: the median time of a whole step under each plan."""
    import torch
    import torch.distributed as dist

    from planner import load_plan
    from planner.runtime import example, parallelize

    medians_s = []
    for number in range(len(list(folder.glob("[0-9]*.json")))):
        plan = load_plan(folder / f"{number}.json")
        model, batch = example(plan)
        parallel = parallelize(model, plan)
        optimizer, times_s = torch.optim.AdamW(parallel.parameter_groups(), 1e-4, fused=True), []
        for _ in range(WARM_STEPS + TIMED_STEPS):
            dist.barrier()
            start = time.perf_counter()
            parallel.step(batch)
            parallel.clip_gradients(1)
            optimizer.step()
            optimizer.zero_grad()
            dist.barrier()
            times_s.append(time.perf_counter() - start)
        medians_s.append(median(times_s[WARM_STEPS:]))
    if dist.get_rank() == 0:
        (folder / "measured.json").write_text(json.dumps(medians_s))
    dist.destroy_process_group()


def join(peer: int, mbps: float) -> list[list[str]]:
    """Wires this namespace to the peer's. Returns what a command is prefixed with to run in each."""
    while Path(f"/proc/{peer}/ns/net").readlink() == Path("/proc/self/ns/net").readlink():
        time.sleep(0.01)
    prefixes = [[], ["nsenter", "--target", str(peer), "--net"]]
    subprocess.run(f"ip link add name wire type veth peer name wire netns {peer}".split(), check=True)
    for prefix, address in zip(prefixes, ADDRESSES, strict=True):
        for command in (
            "ip link set lo up",
            f"ip address add {address}/24 dev wire",
            "ip link set wire up",
            f"tc qdisc add dev wire root tbf rate {mbps}mbit burst 64kb latency 20ms",
        ):
            subprocess.run([*prefix, *command.split()], check=True)
    return prefixes


def on_both(prefixes: list[list[str]], *program: str) -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--master_addr", ADDRESSES[0]]
    quiet = {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    environment = os.environ | quiet | {"CUDA_VISIBLE_DEVICES": ""}
    nodes = [
        subprocess.Popen([*prefix, *launcher, "--node_rank", str(rank), *program], env=environment)
        for rank, prefix in enumerate(prefixes)
    ]
    if any([node.wait() for node in nodes]):  # noqa: C419 - both are waited for
        sys.exit("A rank failed.")


def predicted_s(folder: Path, number: int) -> float:
    command = [sys.executable, "-m", "planner", "estimate", "model.json", "--cluster", "probed.toml", "--json"]
    command += ["--target", "pytorch", "--precision", "fp32", "--global-batch", str(BATCH)]
    command += ["--fix", LAYOUTS[number], "-o", f"{number}.json"]
    plan = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)
    return float(plan["prediction"]["step_time_s"])


def compare(folder: Path, prefixes: list[list[str]]) -> None:
    (folder / "model.json").write_text(json.dumps(MODEL))
    on_both(prefixes, "-m", "planner", "cluster", "probe", "-o", str(folder / "probed.toml"))
    predictions = [predicted_s(folder, number) for number in range(len(LAYOUTS))]
    on_both(prefixes, __file__, "--train", str(folder))
    rows = list(zip(LAYOUTS, predictions, json.loads((folder / "measured.json").read_text()), strict=True))
    print("\n| layout | predicted | measured | error |\n|---|---|---|---|")
    for layout, predicted, measured in rows:
        print(f"| `{layout}` | {predicted:.2f} s | {measured:.2f} s | {predicted / measured - 1:+.0%} |")
    regret = min(rows, key=lambda row: row[1])[2] / min(row[2] for row in rows) - 1
    error = median(abs(predicted / measured - 1) for _, predicted, measured in rows)
    print(f"\nMedian error {error:.0%}. The layout predicted fastest is {regret:.0%} slower than the fastest.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbps", type=float, default=200, help="the link's rate each way")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        return train(arguments.train)
    if not arguments.inside:
        unshare = ["unshare", "--map-root-user", "--net"]
        os.execvp(unshare[0], [*unshare, sys.executable, *sys.argv, "--inside"])
    holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)  # it ends when its input closes
    with holder, tempfile.TemporaryDirectory() as folder:
        return compare(Path(folder), join(holder.pid, arguments.mbps))


if __name__ == "__main__":
    main()
