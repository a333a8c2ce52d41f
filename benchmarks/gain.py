"""What choosing per layer gains over the best uniform layout, by the cost model.

python benchmarks/gain.py
"""

from __future__ import annotations

import planner
from planner.plan.describe import layout_text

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


def gain_text(plan: planner.Plan) -> str:
    assert plan.search
    uniform_s = plan.search.best_uniform_step_time_s
    return f"{uniform_s / plan.prediction.step_time_s - 1:.1%}" if uniform_s else "no uniform layout fits"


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
    main()
