"""A fine-tuning job keeps the plain layout, unless another beats it by more than the comparison's own error."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from planner.cost.confidence import comparison_error
from planner.cost.step import Step
from planner.plan.layout import Layout
from planner.search.branch_and_bound import THOROUGH, Searcher
from planner.search.trainers import Found, TrainerSearch
from planner.workflows.inputs.resolve import Inputs
from planner.workflows.planning.to_plan import pricing_for

# Data parallelism alone, with NCCL left as it is. The micro-batch, the loss and recomputation are still searched.
_AT_DEFAULTS = (
    "tp", "pp", "cp", "ep", "offload", "local_weights", "all_reduce", "all_gather", "reduce_scatter", "in_network",
    "bucket_mib",
)  # fmt: skip


def plain_search(inputs: Inputs, search: TrainerSearch, best: Step) -> tuple[TrainerSearch, list[Found]] | None:
    """The search of the plainest layouts that fit and come within the error of `best`; None if there are none."""
    usual = search.searchers[0]
    for keys in _plain_keys(inputs):
        job = inputs.job.model_copy(update={"fix": keys | inputs.job.fix})
        pricing = pricing_for(replace(inputs, job=job), usual.target)
        plain = TrainerSearch([Searcher(pricing, usual.target)], search.margin)
        entries = plain.run(THOROUGH)
        if entries and entries[0].step.time_s <= best.time_s * (1 + comparison_error(entries[0].step, best)):
            return plain, entries
    return None


def _plain_keys(inputs: Inputs) -> Iterator[dict[str, Any]]:
    """Whole copies first, and then shards over all ranks."""
    keys: dict[str, Any] = {key: getattr(Layout, key) for key in _AT_DEFAULTS} | {"recompute": ["none", "full"]}
    yield keys | {"zero": 0}
    if inputs.cluster.devices > 1:
        yield keys | {"zero": [1, 2, 3], "shard_size": inputs.cluster.devices}
