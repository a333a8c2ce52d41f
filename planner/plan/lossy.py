"""The methods that change what training computes, and what is published about how they converge."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from planner.errors import PlannerError, suggest
from planner.plan.layout import Layout


class LossyMethod(NamedTuple):
    key: Literal["compression", "sync"]  # of the layout
    change: str
    convergence: str
    period: int = 1  # steps between exchanges, unless sync_period is pinned


NO_RATE = "No rate is quoted here"
POWERSGD_RANK = 4
POWERSGD_WARMUP_STEPS = 1000  # PyTorch's default
_ERROR_FEEDBACK = (
    "With error feedback it converges at plain SGD's rate (Stich, Cordonnier and Jaggi, NeurIPS 2018). "
    "That is an analysis of SGD, not of Adam."
)
_DELAYED = (
    "SGD on a smooth non-convex loss, with gradient variance sigma^2 and no update more than tau updates old, "
    "reaches an eps-stationary point in O(sigma^2/eps^2 + tau/eps) updates (Koloskova, Stich and Jaggi, NeurIPS 2022)."
)
LOSSY = {
    "fp16": LossyMethod("compression", "gradients are summed in fp16, where small ones vanish", f"{NO_RATE}."),
    "bf16": LossyMethod("compression", "gradients are summed in bf16, with 8 significant bits", f"{NO_RATE}."),
    "int8": LossyMethod("compression", "gradients are rounded to 8 bits, without error feedback", f"{NO_RATE}."),
    "qsgd": LossyMethod("compression", "gradients are rounded at random to 64 levels", f"{NO_RATE}."),
    "sign": LossyMethod("compression", "only each gradient's sign is sent, with error feedback", f"{NO_RATE}."),
    "1bit-adam": LossyMethod(
        "compression",
        "after an uncompressed warm-up, Adam's variance is frozen and its momentum is sent as signs",
        f"{NO_RATE}. Its authors measured the same convergence speed as Adam's, if the variance has settled.",
    ),
    "top-k": LossyMethod("compression", "the largest 1% of the gradients are sent", _ERROR_FEEDBACK),
    "random-k": LossyMethod("compression", "a random 1% of the gradients are sent", _ERROR_FEEDBACK),
    "powersgd": LossyMethod(
        "compression",
        f"after {POWERSGD_WARMUP_STEPS:,} uncompressed steps, each matrix is sent at rank {POWERSGD_RANK}, "
        "with error feedback",
        f"{NO_RATE}. Its authors measured test results on a par with SGD's, on convolutional networks and LSTMs "
        "(Vogels et al., NeurIPS 2019).",
    ),
    "zero++": LossyMethod("compression", "weights are gathered in 8 bits and gradients reduced in 4", f"{NO_RATE}."),
    "local-sgd": LossyMethod(
        "sync",
        "replicas train apart, and average their weights every sync_period steps",
        "Over T steps on n replicas it keeps synchronous SGD's rate while the period is of order T^0.5 / n^1.5 at "
        "most, or T^0.25 / n^0.75 if their data differ in distribution (from the round counts in Shen et al., "
        "arXiv 2006.06377). That is an analysis of SGD, not of Adam.",
        period=8,
    ),
    "diloco": LossyMethod(
        "sync",
        "replicas train apart, and take one outer Nesterov step together every sync_period steps",
        f"{NO_RATE}. Its authors measured 8 replicas doing as well as synchronous training on C4, while sending "
        "500 times less (Douillard et al., arXiv 2311.08105).",
        period=100,
    ),
    "gossip": LossyMethod("sync", "each node averages its weights with one other node a step", f"{NO_RATE}."),
    "ssp": LossyMethod("sync", "a worker may run a few steps ahead of the slowest", _DELAYED),
    "asp": LossyMethod("sync", "workers never wait for each other", _DELAYED),
}
PERIODIC = tuple(name for name, method in LOSSY.items() if method.period > 1)
CASTS = ("fp16", "bf16")


def lossy_name(layout: Layout) -> str | None:
    return next((name for name in (layout.compression, layout.sync) if name in LOSSY), None)


def usual_period(sync: str) -> int:
    return LOSSY[sync].period if sync in LOSSY else 1


def allowed_names(typed: Iterable[str]) -> list[str]:
    """Case, hyphens and underscores do not matter, and `all` stands for every name."""

    def bare(name: str) -> str:
        return re.sub(r"[-_\s]", "", name.lower())

    known = {bare(name): [name] for name in LOSSY} | {"all": list(LOSSY), "zeropp": ["zero++"], "none": []}
    names = []
    for name in typed:
        if bare(name) not in known:
            remedy = suggest(name.lower(), [*LOSSY, "all"])
            raise PlannerError("unknown_method", f"--allow: there is no lossy or stale method '{name}'.", remedy)
        names += known[bare(name)]
    return list(dict.fromkeys(names))
