"""`compare` against the study of Shi et al. (arXiv 2005.13247), before and after calibrating on its one-GPU rates.

    python benchmarks/shi_study.py communication.json [--fit]

Exits 1 if an error is over its floor or a finding does not follow.
--fit scans staging_contention, and NCCL_CONNECTIONS of cost/data_parallel/architectures.py.
"""

import json
import sys
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from statistics import mean, median

from planner.cluster.load import changed, load_cluster
from planner.cluster.spec import Calibration
from planner.cost.constants import fitted_constants
from planner.cost.data_parallel import architectures
from planner.cost.pricing import Pricing
from planner.cost.step import price
from planner.workflows.compare.compare import Setup, replicas_of
from planner.workflows.compare.methods import METHODS
from planner.workflows.inputs.resolve import gather_inputs
from planner.workflows.measurements.calibrate import fitted_scales
from planner.workflows.measurements.fit_runs import TimedRun
from planner.workflows.measurements.runs import run_of

FLOORS = {"as built in": 0.15, "calibrated on all three rates": 0.10, "calibrated on each model's rate": 0.10}
CLUSTER = load_cluster(Path(__file__).parents[1] / "examples" / "clusters" / "2080ti-infiniband.toml")
FABRICS = {"100gb-ib-rdma": "infiniband", "100gb-tcp": "tcp"}
JOBS = {"resnet-50": {"optimizer": "sgd"}, "bert-base": {"seq_len": 64}, "bert-large": {"seq_len": 64}}
BY_NAME = {method.name: method for method in METHODS}
TRIED = {"staging_contention": fitted_constants().staging_contention}


@cache
def replicas(model, batch, network, gpus, scales):
    cluster = changed(CLUSTER, nodes=gpus // 4, fabric=FABRICS[network]).model_copy(update={"calibration": scales})
    return replicas_of(gather_inputs(model, cluster, JOBS[model] | {"precision": "fp32", "global_batch": batch * gpus}))


def predicted(row, scales):
    """The step time, and the scaling efficiency."""
    own = replicas(row["model"], row["batch_per_gpu"], row["network"], row["gpus"], scales[row["model"]])
    pricing = own.step.pricing
    constants = replace(pricing.constants, staging_contention=TRIED["staging_contention"])
    pricing = Pricing(pricing.model, pricing.cluster, pricing.job, pricing.software, constants)
    own = replace(own, step=price(pricing, own.step.assignment), network=architectures.ReplicaNetwork(pricing))
    time_s = Setup(own).cost(BY_NAME[row["method"]]).step_time_s
    return time_s, own.alone_s / time_s


def errors(rows, scales):
    return [abs(predicted(row, scales)[0] / row["step_time_s"] - 1) for row in rows]


def calibrations(study):
    """Each model's scales, in the order of FLOORS, as `planner calibrate` fits them from runs on one GPU."""
    runs, batches = [], {row["model"]: row["batch_per_gpu"] for row in study["rows"]}
    for model, rate in study["setup"]["single_gpu_samples_per_s"].items():
        job = JOBS[model] | {"precision": "fp32", "global_batch": batches[model], "framework": "pytorch"}
        cluster = {"device": CLUSTER.device.name, "nodes": 1, "devices_per_node": 1}
        row = {"id": model, "model": model, "cluster": cluster, "job": job, "layout": {"micro_batch": batches[model]}}
        runs.append(TimedRun(model, run_of(row), batches[model] / rate))
        print(f"{model} on one GPU: {runs[-1].ratios(Calibration())[0] - 1:+.0%} as built in")
    each = {run.where: fitted_scales(Calibration(), [], [run]) for run in runs}
    return dict.fromkeys(JOBS, Calibration()), dict.fromkeys(JOBS, fitted_scales(Calibration(), [], runs)), each


def findings(rows, scales):
    """Each of the study's claims, with what the model says and whether that agrees."""
    at_32 = {(row["model"], row["network"], row["method"]): row for row in rows if row["gpus"] == 32}
    rdma, tcp = FABRICS

    def time_s(model, method, network=rdma):
        return predicted(at_32[model, network, method], scales)[0]

    for model in JOBS:
        own = [row for key, row in at_32.items() if key[:2] == (model, rdma)]
        ours, theirs = max(predicted(row, scales)[1] for row in own), max(row["scaling_efficiency"] for row in own)
        yield f"best efficiency of {model}: {ours:.0%}, measured {theirs:.0%}", abs(ours - theirs) < 0.1
        merged_s, each_s = time_s(model, "mg-wfbp"), time_s(model, "wfbp-a2a")
        yield f"  merging gains {each_s / merged_s - 1:.1%} on per-tensor overlap", merged_s < each_s
    limit = replicas("bert-large", 8, rdma, 32, Calibration()).network.limit
    yield f"the limit is {limit}", limit == "pcie"
    ratio = time_s("bert-large", "bsp-a2a") / time_s("bert-large", "bsp-a2a", tcp)
    yield f"TCP leaves BERT-Large {ratio:.2f} of its speed", 0.35 < ratio < 0.65
    ratio = time_s("bert-large", "wfbp-a2a") / time_s("bert-large", "bsp-a2a")
    yield f"per-tensor overlap takes BERT-Large {ratio:.2f} of the time without overlap", ratio > 1


def main():
    sets = json.loads(Path(sys.argv[1]).read_text())["sets"]
    study = next(each for each in sets if each["id"] == "shi-2020-throughput")
    rows, fitted, failed = [row for row in study["rows"] if not row.get("suspect")], calibrations(study), False
    if "--fit" in sys.argv:
        for constants in product((0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6), (2, 3, 4, 6, 8)):
            TRIED["staging_contention"], architectures.NCCL_CONNECTIONS = constants
            print(*constants, f"mean error {mean(errors(rows, fitted[-1])):.2%}")
        return 0
    for (title, floor), scales in zip(FLOORS.items(), fitted, strict=True):
        found = errors(rows, scales)
        print(
            f"\n{title}: median {median(found):.1%} over {len(rows)} rows (floor {floor:.0%}), worst {max(found):.0%}"
        )
        for key in ("model", "network", "method"):
            groups = {
                row[key]: [e for e, each in zip(found, rows, strict=True) if each[key] == row[key]] for row in rows
            }
            print(" ", ", ".join(f"{name} {median(own):.1%}" for name, own in groups.items()))
        failed |= median(found) > floor
        for claim, holds in findings(rows, scales):
            print(f"  {claim}" + "  DOES NOT FOLLOW" * (not holds))
            failed |= not holds
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
