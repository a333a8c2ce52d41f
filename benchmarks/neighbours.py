"""Prices every neighbour of recommended plans with the cost model, and gives the most that one gains.

    python benchmarks/neighbours.py [PLAN…] [--seeded JOBS]

A neighbour has one block moved, one layer's strategy changed or one key changed. It shares no code with the search:
each is priced and judged as `planner estimate` would. Exits 1 if one wins by over 0.5%, beyond the search's stated
preference for simple plans.
"""

import argparse
import random
import sys
from dataclasses import replace
from itertools import permutations, product

from planner.cost.network.process_groups import FORCED_OPS
from planner.errors import PlannerError
from planner.plan.layout import Assignment, Strategy
from planner.plan.rules import idle_keys
from planner.plan.split import implied_assignment, split_text
from planner.plan.store import assignment_of, load_plan
from planner.search.branch_and_bound import score_s
from planner.search.space.collective_options import algorithms_worth_trying
from planner.search.space.layouts import Space
from planner.targets.registry import TARGETS
from planner.workflows.inputs.resolve import gather_inputs, inputs_of
from planner.workflows.planning.estimate import priced
from planner.workflows.planning.recommend import recommend_plan

ALLOWED = 0.005
MOST_MOVES = 600  # of a pipeline with more, a seeded sample
MODELS = {"llama-3.1-8b": (1, 2, 8), "llama-3.1-70b": (8, 16, 64), "mixtral-8x7b": (4, 16), "qwen3-235b-a22b": (32, 64)}


def seeded_plan(seed):
    rng = random.Random(seed)
    model = rng.choice(list(MODELS))
    keys = {"nodes": rng.choice(MODELS[model]), "seq_len": rng.choice([2048, 4096, 8192, 32768])}
    keys["global_batch"] = keys["nodes"] * rng.choice([8, 16, 64])
    return recommend_plan(gather_inputs(model, rng.choice(["dgx-h100", "dgx-a100", "aws-p5", "dgx-b200"]), keys))


def neighbours(model, job, target, assignment, algorithms):
    layout = assignment.layout

    def changed(**keys):
        asked = replace(layout, **keys)
        implied = implied_assignment(model, replace(asked, **idle_keys(model, asked)))
        keeps_own = layout.recompute == "mixed" and not layout.recompute_layers and "recompute" not in keys
        return replace(implied, strategies=assignment.strategies) if keeps_own else implied

    moves = [move for move in permutations(range(layout.chunks), 2) if assignment.blocks[move[0]]]
    for giver, taker in random.Random(0).sample(moves, min(len(moves), MOST_MOVES)):
        blocks = [count - (chunk == giver) + (chunk == taker) for chunk, count in enumerate(assignment.blocks)]
        yield f"a block from {giver} to {taker}", changed(split=split_text(blocks, layout))

    values = {key: target.searched(key, job) for key in target.offers if key not in ("compression", "sync")}
    values |= algorithms
    values |= dict.fromkeys(("micro_batch", "recompute_layers", "offload_layers"), range(65))
    values["shard_size"] = [size for size in range(1, layout.replicas + 1) if layout.replicas % size == 0]
    for key, options in values.items():
        yield from ((f"{key}={value}", changed(**{key: value})) for value in options)
    for count in range(1, 17):
        yield f"virtual_stages={count}", changed(virtual_stages=count, split="")

    blocks = [index for index, layer in enumerate(model.layers) if layer.role == "block"]
    options = list(product(target.values("recompute"), {False, layout.zero == 3}))
    for index, option in product(blocks if target.recomputes_any_blocks else (), options):
        strategies = (*assignment.strategies[:index], Strategy(*option), *assignment.strategies[index + 1 :])
        yield (
            f"layer {index} as {option}",
            Assignment(replace(layout, recompute="mixed"), assignment.blocks, strategies),
        )


def best_gain(plan):
    """The largest gain of a neighbour that runs and fits, which that is, and how many there are."""
    inputs = inputs_of(plan)
    target = TARGETS[plan.trainer]
    own = priced(inputs, target, assignment_of(plan))
    own_s = score_s(own)
    calls = [call for stage in own.stages for call in own.calls(stage)]
    algorithms = {op: algorithms_worth_trying(Space(own.pricing, target, {}), op, calls) for op in FORCED_OPS}
    gains = []
    for name, assignment in neighbours(inputs.model, inputs.job, target, assignment_of(plan), algorithms):
        try:
            step = priced(inputs, target, assignment)
        except PlannerError:
            continue
        if step.fits(plan.job.memory_margin):
            gains.append((1 - score_s(step) / own_s, name))
    return *max(gains), len(gains)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plans", nargs="*", help="each is planned again from its inputs")
    parser.add_argument("--seeded", type=int, default=0, help="also so many seeded full-size jobs")
    arguments = parser.parse_args()
    worst = 0
    for name in (*arguments.plans, *range(arguments.seeded)):
        try:
            plan = seeded_plan(name) if isinstance(name, int) else recommend_plan(inputs_of(load_plan(name)))
        except PlannerError as error:
            print(f"{name}: {error.code}")
            continue
        gain, change, count = best_gain(plan)
        worst = max(worst, gain)
        print(
            f"{name}: {plan.prediction.step_time_s:.3f} s; of {count} neighbours, {change} gains {gain:.2%}", flush=True
        )
    return int(worst > ALLOWED)


if __name__ == "__main__":
    sys.exit(main())
