"""Steps to a target loss under each lossy or stale method, and what that makes of `compare`'s step times.

    python benchmarks/convergence.py

A 64-32-10 network learns scikit-learn's 1,797 handwritten digits. The workers are simulated in one process, each on
its own share of the data. Every method gets its best learning rate, chosen on one seed and then run on others.
Exits 1 if the exact exchange misses the target. A task this small says little about a large model.
"""

import sys
from collections import deque
from math import inf
from pathlib import Path
from statistics import median

import numpy as np
from sklearn.datasets import load_digits

from planner.cost.data_parallel.compression import DENSITY
from planner.cost.data_parallel.tensor_exchange import STALENESS
from planner.plan.lossy import POWERSGD_RANK, usual_period
from planner.workflows.compare.compare import compare
from planner.workflows.inputs.resolve import gather_inputs

WORKERS, SEEDS, GLOBAL_BATCH = (4, 8, 16, 32), (1, 2, 3, 4, 5), 128
TARGET_LOSS, MOST_STEPS, CHECK_EVERY = 0.05, 2000, 5
SGD_RATES, ADAM_RATES = (1.6, 0.8, 0.4, 0.2, 0.1), (0.06, 0.03, 0.01, 0.003)
ADAM_WARMUP_STEPS = 20  # uncompressed: about a fifth of Adam's run
SHAPES = ((64, 32), (1, 32), (32, 10), (1, 10))
ENDS = np.cumsum([rows * columns for rows, columns in SHAPES])
NETWORKS = {"1 Gb/s TCP": (1, "tcp"), "10 Gb/s TCP": (10, "tcp"), "100 Gb/s RDMA": (100, "infiniband")}
CLUSTER = Path(__file__).parents[1] / "examples" / "clusters" / "2080ti-infiniband.toml"

IMAGES, LABELS = load_digits(return_X_y=True)
IMAGES = ((IMAGES - IMAGES.mean(0)) / 8).astype(np.float32)


def tensors(flat):
    """Views of each worker's row."""
    return [flat[:, end - r * c : end].reshape(-1, r, c) for end, (r, c) in zip(ENDS, SHAPES, strict=True)]


def forward(weights, images):
    first, first_bias, second, second_bias = tensors(weights)
    hidden = np.maximum(images @ first + first_bias, 0)
    logits = hidden @ second + second_bias
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return hidden, odds / odds.sum(-1, keepdims=True)


def loss_of(weights):
    return -np.log(forward(weights[None], IMAGES)[1][0, np.arange(len(LABELS)), LABELS] + 1e-30).mean()


def gradients(weights, picks):
    """Of each worker's mean loss on its own `picks`, at its own weights or at one row for all."""
    images = IMAGES[picks]
    hidden, chances = forward(weights, images)
    out = (chances - np.eye(10, dtype=np.float32)[LABELS[picks]]) / picks.shape[1]
    back = (out @ tensors(weights)[2].swapaxes(1, 2)) * (hidden > 0)
    parts = (images.swapaxes(1, 2) @ back, back.sum(1), hidden.swapaxes(1, 2) @ out, out.sum(1))
    return np.concatenate([part.reshape(len(picks), -1) for part in parts], axis=1)


# Compressors: each gives what the receivers decode from every worker's row.


def int8(rows, rng, state):
    low = rows.min(1, keepdims=True)
    step = (rows.max(1, keepdims=True) - low) / 255 + 1e-30
    return low + step * np.round((rows - low) / step)


def qsgd(rows, rng, state):
    step = np.linalg.norm(rows, axis=1, keepdims=True) / 64 + 1e-30
    return step * np.floor(rows / step + rng.random(rows.shape, dtype=np.float32))


def sign(rows, rng, state):
    return np.sign(rows) * np.abs(rows).mean(1, keepdims=True)


def top_k(rows, rng, state):
    kept = round(DENSITY * rows.shape[1])
    return rows * (np.abs(rows) >= np.partition(np.abs(rows), -kept, axis=1)[:, -kept, None])


def random_k(rows, rng, state):
    return rows * (rng.random(rows.shape[1]) < DENSITY)


def powersgd(rows, rng, state):
    rows = rows.copy()
    matrices = tensors(rows)[0]  # the other matrix is too small to halve
    right = state.get("right", rng.standard_normal((matrices.shape[2], POWERSGD_RANK), dtype=np.float32))
    left = np.linalg.qr((matrices @ right).mean(0))[0]
    state["right"] = (matrices.swapaxes(1, 2) @ left).mean(0)
    matrices[:] = left @ state["right"].T
    return rows


# Methods: each yields the model after every step.


def synchronous(compress=lambda rows, rng, state: rows, feedback=False):
    def train(weights, workers, rate, sample, rng):
        residual, state = 0, {}
        while True:
            rows = sample(weights[None]) + residual
            sent = compress(rows, rng, state)
            residual = rows - sent if feedback else 0
            yield (weights := weights - rate * sent.mean(0))

    return train


def adam(warmup_steps):
    """After the warm-up the variance is frozen, and the momentum goes through signs on its way out and back."""

    def train(weights, workers, rate, sample, rng):
        momentum = variance = own_residual = summed_residual = 0
        for step in range(1, MOST_STEPS + 1):
            rows = sample(weights[None])
            if step <= warmup_steps:
                momentum = 0.9 * momentum + 0.1 * rows.mean(0)
                variance = 0.999 * variance + 0.001 * rows.mean(0) ** 2
                deviation = np.sqrt(variance / (1 - 0.999**step))
            else:
                rows = 0.9 * momentum + 0.1 * rows + own_residual
                own_residual = rows - (sent := sign(rows, rng, None))
                summed = sent.mean(0) + summed_residual
                summed_residual = summed - (momentum := sign(summed[None], rng, None)[0])
            # Signs cannot say zero, so weights that never had a gradient are masked.
            yield (weights := weights - rate * (deviation > 0) * momentum / (1 - 0.9**step) / (deviation + 1e-8))

    return train


def periodic(name):
    def train(common, workers, rate, sample, rng):
        momentum = 0
        while True:
            copies = np.tile(common, (workers, 1))
            for _ in range(usual_period(name) - 1):
                copies -= rate * sample(copies)
                yield common
            change = common - (copies - rate * sample(copies)).mean(0)
            momentum = 0.9 * momentum + change
            yield (common := common - (0.7 * (change + 0.9 * momentum) if name == "diloco" else change))

    return train


def gossip(weights, workers, rate, sample, rng):
    """With the worker 1, 2, 4 and so on places away, in turn."""
    copies = np.tile(weights, (workers, 1))
    for step in range(MOST_STEPS):
        copies -= rate * sample(copies)
        copies = (copies + np.roll(copies, 2 ** (step % (workers.bit_length() - 1)), axis=0)) / 2
        yield copies.mean(0)


def ssp(weights, workers, rate, sample, rng):
    """Each worker reads weights that are from 0 to STALENESS steps old."""
    recent = deque([weights], STALENESS + 1)
    while True:
        read = np.stack(recent)[rng.integers(len(recent), size=workers)]
        recent.append(recent[-1] - rate * sample(read).mean(0))
        yield recent[-1]


def asp(weights, workers, rate, sample, rng):
    """Workers push and pull in turn, so each gradient has missed all the others' last. A step is one round."""
    pulled = np.tile(weights, (workers, 1))
    while True:
        pulled = pulled[-1] - rate / workers * np.cumsum(sample(pulled), axis=0)
        yield pulled[-1]


METHODS = {
    "ddp": synchronous(),
    "fp16": synchronous(lambda rows, rng, state: rows.astype(np.float16).astype(np.float32)),
    "int8": synchronous(int8),
    "qsgd": synchronous(qsgd),
    "sign": synchronous(sign, feedback=True),
    "top-k": synchronous(top_k, feedback=True),
    "random-k": synchronous(random_k, feedback=True),
    "powersgd": synchronous(powersgd, feedback=True),
    "local-sgd": periodic("local-sgd"),
    "diloco": periodic("diloco"),
    "gossip": gossip,
    "ssp": ssp,
    "asp": asp,
    "adam": adam(inf),
    "1bit-adam": adam(ADAM_WARMUP_STEPS),
}


def steps_to_target(name, workers, rate, seed, most=MOST_STEPS):
    rng = np.random.default_rng(seed)
    start = np.concatenate([rng.standard_normal(r * c, dtype=np.float32) * (r > 1) / r**0.5 for r, c in SHAPES])
    shares = rng.permutation(len(LABELS))[: len(LABELS) // workers * workers].reshape(workers, -1)

    def sample(weights):
        drawn = rng.integers(shares.shape[1], size=(workers, GLOBAL_BATCH // workers))
        return gradients(weights, np.take_along_axis(shares, drawn, axis=1))

    for step, weights in zip(range(1, most + 1), METHODS[name](start, workers, rate, sample, rng), strict=False):
        if step % CHECK_EVERY == 0 and not TARGET_LOSS < (loss := loss_of(weights)) < 20:
            return step if loss <= TARGET_LOSS else inf
    return inf


def measured(name, workers):
    fewest, best = inf, None
    for rate in ADAM_RATES if "adam" in name else SGD_RATES:
        if (steps := steps_to_target(name, workers, rate, 0, min(fewest, MOST_STEPS))) < fewest:
            fewest, best = steps, rate
    return [steps_to_target(name, workers, best, seed) for seed in SEEDS] if best else [inf]


def step_times_s(gbps, fabric):
    settings = {"nic_gbps": gbps, "fabric": fabric, "precision": "fp32", "seq_len": 64, "global_batch": 2048}
    return {each.name: each.step_time_s for each in compare(gather_inputs("bert-base", CLUSTER, settings)).methods}


def main():
    np.seterr(all="ignore")  # a rate that is too high overflows
    times_s, steps = [step_times_s(*network) for network in NETWORKS.values()], {}
    print(
        "Steps: the median, least and most of the seeds. Then the time to the target over DDP's, for BERT-Base's step"
    )
    print("times on 32 GPUs if it needed steps in the same ratio. 1bit-adam's steps are compared with adam's.\n")
    print("| method |", " | ".join([*(f"{count} workers" for count in WORKERS), *NETWORKS]), "|")
    print("|---" * (1 + len(WORKERS) + len(NETWORKS)) + "|")
    for name in METHODS:
        runs = [measured(name, workers) for workers in WORKERS]
        steps[name] = median(runs[-1])
        cells = [f"{median(each)} ({min(each)}–{max(each)})" if min(each) < inf else "missed" for each in runs]
        ratio = steps[name] / steps["adam" if "adam" in name else "ddp"]
        cells += [f"{ratio * own[name] / own['ddp']:.2f}" if name in own and ratio < inf else "" for own in times_s]
        print(f"| {name} |", " | ".join(cells).replace("inf", "missed"), "|", flush=True)
    return int(steps["ddp"] == inf)


if __name__ == "__main__":
    sys.exit(main())
