"""The inputs of the cost model: a workload, on so many nodes and with so large a batch."""

from __future__ import annotations

from copy import copy
from math import log, sqrt

from planner.cluster.spec import Cluster
from planner.cost.constants import Constants
from planner.cost.network.process_groups import Group, Placement, placer_on
from planner.cost.software import Software
from planner.cost.workload import Workload
from planner.model.graph import Model
from planner.plan.job import Job
from planner.plan.layout import Layout


def largest_deviation(devices: int, steps: int) -> float:
    """How far the slowest device lags over so many steps, in standard deviations of one device's one step.

    The largest of n normal draws lies √(2 ln n) deviations above their mean, and the deviation of a mean over h steps
    is 1/√h of one step's.
    """
    return sqrt(2 * log(devices) / steps)


class Pricing(Workload):
    """A model, a cluster, a job whose defaults are filled in, and the software that runs it."""

    def __init__(
        self, model: Model, cluster: Cluster, job: Job, software: Software, constants: Constants | None = None
    ) -> None:
        assert job.global_batch
        super().__init__(model, cluster, job, software, constants)
        self.cluster = cluster
        self.global_batch = job.global_batch
        self.asked_attention = job.attention
        self.placer = placer_on(cluster, self.constants)

    def moved(self, cluster: Cluster, global_batch: int) -> Pricing:
        """The same job on more, fewer or otherwise wired nodes of the same kind, sharing what is worked out."""
        moved = copy(self)
        moved.cluster = cluster
        moved.global_batch = global_batch
        moved.placer = placer_on(cluster, self.constants)
        moved.job = self.job.model_copy(update={"global_batch": global_batch})
        return moved

    def placements(self, layout: Layout) -> tuple[Placement, ...]:
        """Where each pipeline rank runs."""
        return self.placer.in_segments(layout.segment).place(layout, has_experts=bool(self.model.experts))

    def links(self, layout: Layout) -> tuple[Group, ...]:
        """The links from each pipeline rank to the next, and from the last to the first."""
        return self.placer.in_segments(layout.segment).sends(layout)

    def straggling(self, layout: Layout) -> float:
        """The slowest device's pace over the mean, when all wait for each other once a `sync_period`."""
        return 1 + self.constants.jitter * largest_deviation(layout.devices, layout.sync_period)
