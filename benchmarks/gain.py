"""What choosing per layer gains over the best uniform layout, by the cost model.

python benchmarks/gain.py [--by-block]
"""

from __future__ import annotations

import sys

import planner
from planner.plan.describe import layout_text
from planner.targets.registry import TARGETS

# Each model on the cluster that it is usually trained on, and on a smaller one, where memory is tight.
CASES = (
    ("llama-3.1-405b", "dgx-h100", 2048, 8192, 2048),
    ("llama-3.1-405b", "dgx-h100", 32, 8192, 512),
    ("gemma-2-9b", "dgx-h100", 16, 8192, 512),
    ("gemma-2-9b", "dgx-h100", 2, 8192, 256),
    ("deepseek-v3", "dgx-h100", 256, 4096, 8192),
    ("deepseek-v3", "dgx-h100", 64, 4096, 4096),
    ("t5-11b", "dgx-a100", 16, 512, 2048),
    ("t5-11b", "aws-p4d", 2, 512, 512),
    ("llama-3.1-70b", "dgx-h100", 16, 8192, 512),
    ("llama-3.1-70b", "dgx-h100", 4, 8192, 256),
)
# Fine-tuning jobs on a node or a few, for the trainers whose planned.py recomputes chosen blocks.
SMALL_CASES = (
    ("llama-3.1-8b", "dgx-h100", 1, 16384, 32),
    ("llama-3.1-8b", "aws-p4d", 1, 4096, 64),
    ("qwen3-8b", "dgx-a100", 1, 16384, 32),
    ("qwen3-32b", "dgx-h100", 2, 8192, 64),
    ("gemma-2-9b", "dgx-h100", 1, 8192, 64),
    ("mistral-7b", "aws-p4d", 2, 8192, 64),
    ("llama-3.1-70b", "dgx-h100", 4, 8192, 128),
    ("llama-3.1-70b", "dgx-a100", 8, 4096, 256),
)
BY_BLOCK = ("accelerate", "deepspeed", "torchtitan")


def gain_text(plan: planner.Plan) -> str:
    assert plan.search
    uniform_s = plan.search.best_uniform_step_time_s
    return f"{uniform_s / plan.prediction.step_time_s - 1:.1%}" if uniform_s else "no uniform layout fits"


def by_block_text(target: str, model: str, cluster: str, nodes: int, seq_len: int, batch: int) -> str:
    """The gain over the trainer's best plan that recomputes all blocks alike, and how that plan does."""
    keys = {"nodes": nodes, "seq_len": seq_len, "global_batch": batch, "target": target}
    try:
        plan = planner.recommend(model, cluster, **keys)
        alike = planner.recommend(model, cluster, **keys, fix={"recompute": list(TARGETS[target].values("recompute"))})
    except planner.PlannerError:
        return "no plan"
    return f"{alike.prediction.step_time_s / plan.prediction.step_time_s - 1:.1%} over {alike.layout.recompute}"


def by_block() -> None:
    print(f"| model | cluster | tokens | {' | '.join(BY_BLOCK)} |\n|---|---|---|---|---|---|")
    for case in SMALL_CASES:
        model, cluster, nodes, seq_len, _ = case
        gains = " | ".join(by_block_text(target, *case) for target in BY_BLOCK)
        print(f"| {model} | {nodes} × {cluster} | {seq_len} | {gains} |", flush=True)


def main() -> None:
    print("| model | cluster | plan | gain | gain within `pytorch` |\n|---|---|---|---|---|")
    for model, cluster, nodes, seq_len, batch in CASES:
        plan = planner.recommend(model, cluster, nodes=nodes, seq_len=seq_len, global_batch=batch)
        try:
            freest = gain_text(planner.recommend(plan, target="pytorch"))
        except planner.PlannerError:
            freest = "does not fit"
        layout = f"{plan.trainer}, {layout_text(plan.layout, brief=True)}"
        print(f"| {model} | {nodes} × {cluster} | {layout} | {gain_text(plan)} | {freest} |", flush=True)


if __name__ == "__main__":
    by_block() if "--by-block" in sys.argv else main()
