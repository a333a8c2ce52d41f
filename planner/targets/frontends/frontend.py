"""A front end: what its config can say of the jobs and layouts that Accelerate and DeepSpeed run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from planner.model.graph import Model
from planner.plan.job import Job
from planner.targets.target import Release


@dataclass(frozen=True, eq=False)
class Frontend:
    name: str  # as --target takes it, and pip
    title: str
    release: Release  # whose source the rules were read from
    job_objection: Callable[[Model, Job, str], str | None]  # on the trainer of this name
    losses: Callable[[Job], tuple[str, ...]]
    has_cp: bool = False
    shards_over_all: bool = False  # it cannot keep several copies of the sharded state
    liger_is_whole: bool = False  # one switch turns on all of Liger's kernels, and the chunked loss with them
