"""The order of GRACE's compressors, and the gain of ZeRO++, against their published measurements.

    python benchmarks/compression_studies.py communication.json

Exits 1 if more than one pair is out of order, or the gain's median error is over its floor.
"""

import json
import sys
from itertools import combinations
from pathlib import Path
from statistics import median

from planner.cluster.load import changed, load_cluster
from planner.cost.data_parallel.compression import CODECS, ORTHOGONALISATION_S, SIGN_S, Coded, gathered
from planner.cost.data_parallel.tensor_exchange import Exchange, exchange_cost
from planner.model.config import model_from_config
from planner.workflows.compare.compare import replicas_of
from planner.workflows.inputs.resolve import gather_inputs
from planner.workflows.planning.estimate import estimate_plan

GRACE_BATCH = 128  # per GPU. It is not recorded; this one lets a ring over 1 Gb/s reach the uncompressed run's rate
GRACE_NAMES = {
    "none": "none", "random-k 1%, error feedback": "random-k", "PowerSGD, error feedback": "powersgd",
    "top-k 1%, error feedback": "top-k", "signSGD": "sign", "QSGD, 64 levels": "qsgd",
}  # fmt: skip
LEAST_PAIRS = 14  # of 15. Its uncompressed runs use MPI's all-reduce, which is slower than the NCCL that is priced
GAIN_TOLERANCE = 0.25
FLOORS = {False: 0.25, True: 0.30}  # of the median error, by overlap_grads: the measured times behave as if it were off


def folded_powersgd(bucket, ranks, kernels):
    """GRACE's TensorFlow code makes a matrix of a kernel's first axis, which is its height, and all the rest.

    At rank 1 that leaves a third of ResNet-50's 3 × 3 kernels, 11.3M of its 25.6M weights, and nearly all the others.
    It orthogonalises both factors.
    """
    size_bytes = bucket.elements * bucket.element_bytes * (11.3 / 3 + 12.2) / 25.6
    messages = (("all_reduce", 4), ("all_reduce", size_bytes))
    return Coded(messages, CODECS["powersgd"](bucket, ranks, kernels).coding_s + ORTHOGONALISATION_S * bucket.matrices)


AS_IN_GRACE = CODECS | {"sign": gathered(8, SIGN_S), "powersgd": folded_powersgd}  # its signs take a byte each


def grace(study):
    failed = False
    for gbps in (1, 10):
        cluster = changed(load_cluster("1xv100-sxm-32gb"), nodes=8, nics_per_node=1, nic_gbps=gbps, fabric="tcp")
        job = {"precision": "fp32", "optimizer": "sgd", "global_batch": 8 * GRACE_BATCH}
        replicas = replicas_of(gather_inputs("resnet-50", cluster, job))
        rows = [row for row in study["rows"] if (row["library"], row["gpus"], row["link_gbps"]) == ("mpi", 8, gbps)]
        measured = {GRACE_NAMES[row["method"]]: row["samples_per_s"] for row in rows if row["method"] in GRACE_NAMES}
        print(f"GRACE at {gbps} Gb/s, images a second\n  {'measured':22}{ranking(measured)}")
        for title, codecs, schedule in (
            ("compare's own", CODECS, "buckets"),
            ("as GRACE wrote them", AS_IN_GRACE, "tensors"),
        ):
            times_s = {
                name: exchange_cost(replicas, Exchange(schedule=schedule, codec=codecs[name])).step_time_s
                for name in measured
            }
            rates = {name: 8 * GRACE_BATCH / time_s for name, time_s in times_s.items()}
            agree = [(rates[a] > rates[b]) == (measured[a] > measured[b]) for a, b in combinations(rates, 2)]
            print(f"  {title:22}{ranking(rates)}: {sum(agree)} of {len(agree)} pairs")
        failed |= sum(agree) < LEAST_PAIRS
    return failed


def ranking(rates):
    return ", ".join(f"{name} {rates[name]:.0f}" for name in sorted(rates, key=rates.get, reverse=True))


def zeropp_gain(row, overlap):
    """Only the 18B model's shape is published. The others get GPT-3's proportions, in widths that divide."""
    parameters = row["parameters_billion"] * 1e9
    width = 6144 if parameters < 20e9 else round((parameters * 128 / 12) ** (1 / 3) / 768) * 768
    config = {"model_type": "gpt2", "n_embd": width, "n_layer": round(parameters / 12 / width**2), "n_head": 32}
    cluster = changed(
        load_cluster("16xv100-sxm-32gb"), nodes=24, devices_per_node=16, intra_node="nvswitch", fabric="infiniband",
        nics_per_node=row["node_link_gbps"] // 100, nic_gbps=100,
    )  # fmt: skip
    sequences = int(row["tokens_per_gpu"].removesuffix("K")) * 2
    job = {"seq_len": 512, "global_batch": 384 * sequences, "target": "deepspeed", "allow": "zero++"}
    plain = {"zero": 3, "recompute": "full", "micro_batch": sequences, "overlap_grads": overlap}
    before_s, after_s = (
        estimate_plan(
            gather_inputs(model_from_config(config, "gpt", "gpt"), cluster, job | {"fix": fix})
        ).prediction.step_time_s
        for fix in (plain, plain | {"compression": "zero++", "local_weights": True})
    )
    return before_s / after_s


def zeropp(study, overlap):
    print(f"ZeRO++ over ZeRO-3 on 384 V100s, overlap_grads={overlap}\n  model  Gb/s tokens  predicted measured  error")
    errors = []
    for row in study["rows"]:
        ours, theirs = zeropp_gain(row, overlap), row["zeropp_tflops_per_gpu"] / row["zero3_tflops_per_gpu"]
        errors.append(abs(ours / theirs - 1))
        where = f"{row['parameters_billion']:6}B {row['node_link_gbps']:5} {row['tokens_per_gpu']:>6}"
        print(f"{where} {ours:10.2f} {theirs:8.2f} {ours / theirs - 1:+6.0%}")
    within = sum(error <= GAIN_TOLERANCE for error in errors)
    print(f"  median error {median(errors):.0%}, worst {max(errors):.0%}; {within} of {len(errors)} within a quarter")
    return median(errors) > FLOORS[overlap]


def main():
    sets = {each["id"]: each for each in json.loads(Path(sys.argv[1]).read_text())["sets"]}
    failures = [zeropp(sets["zeropp-384-v100"], overlap) for overlap in (True, False)]  # the source does not say which
    return int(grace(sets["grace-resnet50-throughput"]) or any(failures))


if __name__ == "__main__":
    sys.exit(main())
