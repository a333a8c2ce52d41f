"""What planning with the network is predicted to gain over planning apart, by kind of co-design.

    python benchmarks/codesign.py

The baseline is the best plan for a non-blocking network, priced on the real one. Each kind frees more decisions than
the one before it, and its gain is in throughput over that one. Exits 1 if a plan is slower than its baseline, or if
the non-blocking fabric gains more than next to nothing.
"""

import sys
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import mean

import planner
from planner.search.baselines import planned_apart
from planner.workflows.colocate.colocate import colocate
from planner.workflows.colocate.host_assignment import shared_fabric
from planner.workflows.inputs.resolve import inputs_of
from planner.workflows.planning.estimate import priced
from planner.workflows.planning.recommend import finished_search

CLUSTERS = Path(__file__).parent.parent / "examples" / "clusters"
SEQ_LEN, NEXT_TO_NOTHING = 4096, 0.02
SCENARIOS = (  # a cluster file, a model and its batch
    ("oversubscribed", "llama-3.1-70b", 256),
    ("rail-only", "mixtral-8x7b", 256),
    ("rail-only", "llama-3.2-3b", 128),
    ("mixed", "llama-3.1-70b", 256),
    ("two-sites", "llama-3.1-70b", 512),
    ("non-blocking", "llama-3.1-70b", 512),
)
TENANT, TENANT_NODES, TENANT_BATCH = "llama-3.1-8b", 6, 48


def regrouped_s(inputs, entry):
    """The baseline's own strategy, with the best split of its traffic between fast and slow links."""
    step, layout = entry.step, entry.step.layout
    sizes = [size for size in range(1, layout.replicas + 1) if layout.replicas % size == 0]
    times_s = [step.time_s]
    for size, local, dispatcher in product(sizes, (False, True), entry.target.values("dispatcher")):
        trial = replace(layout, shard_size=size, local_weights=local, dispatcher=dispatcher)
        with suppress(planner.PlannerError):
            other = priced(inputs, entry.target, replace(step.assignment, layout=trial))
            times_s += [other.time_s] if other.fits(inputs.job.memory_margin) else []
    return min(times_s)


def ladder_s(plan):
    """Step times apart, then with intra-inter, vertical and host-net co-design."""
    search, entries = finished_search(inputs := inputs_of(plan))
    times_s = [plan.search.separate_step_time_s]
    times_s.append(min(times_s[0], regrouped_s(inputs, planned_apart(search, entries[0])[-1])))
    on_hosts = plan if plan.layout.in_network == "none" else planner.recommend(plan, fix={"in_network": "none"})
    return [*times_s, on_hosts.prediction.step_time_s, plan.prediction.step_time_s]


def horizontal(path):
    """Small jobs fill the fabric: placed and staggered, over hosts handed out in order and a common start."""
    fabric = planner.load_cluster(path)
    if fabric.nodes < 2 * TENANT_NODES:
        return None
    plan = planner.recommend(TENANT, path, nodes=TENANT_NODES, seq_len=SEQ_LEN, global_batch=TENANT_BATCH)
    names = [f"job{index}" for index in range(fabric.nodes // TENANT_NODES)]
    result = colocate([plan] * len(names), names, shared_fabric([], names, str(path), {}, None))
    return mean(1 / job.staggered_step_time_s for job in result.jobs) / mean(
        1 / s for s in result.in_order_step_times_s
    )


def main():
    columns = ("intra-inter", "vertical", "host-net", "together", "stages", "horizontal")
    print(f"{'fabric':15}{'model':15}{'apart s':>8}{'step s':>8}", *(f"{name:>11}" for name in columns))
    failed = False
    for name, model, batch in SCENARIOS:
        path = CLUSTERS / f"{name}.toml"
        plan = planner.recommend(model, path, seq_len=SEQ_LEN, global_batch=batch)
        apart_s, regrouped, on_hosts_s, step_s = ladder_s(plan)
        stages = plan.search.best_uniform_step_time_s / step_s if plan.cluster.groups else None
        gains = (apart_s / regrouped, regrouped / on_hosts_s, on_hosts_s / step_s, apart_s / step_s, stages)
        cells = (f"{gain - 1:11.1%}" if gain else f"{'-':>11}" for gain in (*gains, horizontal(path)))
        print(f"{name:15}{model:15}{apart_s:8.3f}{step_s:8.3f}", *cells, flush=True)
        failed |= step_s > apart_s * 1.000001 or (name == "non-blocking" and apart_s > step_s * (1 + NEXT_TO_NOTHING))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
