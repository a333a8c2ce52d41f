"""Layouts and their differences in words."""

from __future__ import annotations

from collections.abc import Sequence

from planner.plan.document import Prediction
from planner.plan.layout import Layout

CAUSE_NAMES = {
    "compute": "compute",
    "recompute": "recomputation",
    "bubble": "pipeline bubble",
    "imbalance": "uneven stages",
    "host": "host",
    "tensor": "tensor traffic",
    "context": "context traffic",
    "expert": "expert traffic",
    "pipeline": "pipeline sends",
    "weights": "weight gathers",
    "gradients": "gradient traffic",
    "offload": "offload",
    "optimizer": "optimizer",
    "stragglers": "stragglers",
}
LONGEST_LIST = 60  # characters; a longer list of buckets is left to the saved plan
_DEGREES = ("dp", "tp", "pp", "cp")
_BRIEF = (
    "ep",
    "etp",
    "virtual_stages",
    "micro_batch",
    "zero",
    "shard_size",
    "recompute",
    "recompute_modules",
    "offload",
    "offload_modules",
    "cuda_graphs",
    "compression",
    "sync",
)


def value_text(value: object) -> str:
    """As it is typed after --fix."""
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def layout_text(layout: Layout, *, brief: bool = False) -> str:
    """The degrees, then every key that differs from its default, in the words of --fix."""
    degrees = " ".join(f"{key}={getattr(layout, key)}" for key in _DEGREES if key == "dp" or getattr(layout, key) > 1)
    keys = {key: value for key, value in vars(layout).items() if key not in _DEGREES and key != "split"}
    shown = {key: value for key, value in keys.items() if value != getattr(Layout, key)}
    if not brief:
        shown = {
            key: value for key, value in keys.items() if key in shown or key in ("micro_batch", "zero", "recompute")
        }
    if len(layout.buckets) > LONGEST_LIST:
        shown["buckets"] = f"({len(layout.bucket_caps_mib)} sizes)"
    if layout.shard_size == layout.replicas:
        shown.pop("shard_size", None)
    return " ".join([degrees, *(f"{key}={value_text(v)}" for key, v in shown.items() if not brief or key in _BRIEF)])


def distinct_texts(rivals: Sequence[tuple[str, Layout]], *others: tuple[str, Layout]) -> list[str]:
    """Each trainer's layout in brief, with the keys that tell it from any other that would read the same."""
    briefs = {layout: layout_text(layout, brief=True) for _, layout in (*rivals, *others)}
    texts = []
    for trainer, layout in rivals:
        alike = [other for name, other in (*rivals, *others) if (name, briefs[other]) == (trainer, briefs[layout])]
        differing = (key for key, value in vars(layout).items() if any(getattr(each, key) != value for each in alike))
        shown = (f"{key}={value_text(getattr(layout, key)) or 'default':.40}" for key in differing if key != "buckets")
        texts.append(" ".join([briefs[layout], *shown]))
    return texts


def why_slower(prediction: Prediction, best: Prediction) -> str:
    """The causes that cost it most against the best."""
    extra = {cause: time_s - best.time_s.get(cause, 0) for cause, time_s in prediction.time_s.items()}
    worst = sorted(extra, key=lambda cause: -extra[cause])[:2]
    shares = {cause: extra[cause] / best.step_time_s for cause in worst}
    named = [f"{CAUSE_NAMES[cause]} +{share:.1%}" for cause, share in shares.items() if share >= 0.0005]
    return ", ".join(named) or "as fast, but no simpler"
