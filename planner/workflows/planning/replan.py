"""Plans many variants of one job, as `recommend` would, pricing the kernels that they have in common once."""

from __future__ import annotations

from planner.cost.pricing import Pricing
from planner.errors import PlannerError
from planner.plan.document import Plan
from planner.search.branch_and_bound import Searcher
from planner.search.trainers import TrainerSearch
from planner.workflows.inputs.resolve import Inputs
from planner.workflows.planning.recommend import chosen_plan, finished_search
from planner.workflows.planning.searches import search_for

KEPT = 20  # pricings: five trainers for each of a few kinds of job
MOST_USES = 32  # of one pricing, which holds on to the placements of every cluster that it has seen


class Replanner:
    def __init__(self) -> None:
        self._earlier: list[tuple[Inputs, Pricing, int]] = []

    def plan(self, inputs: Inputs) -> Plan | PlannerError:
        """Or why there is none."""
        try:
            return chosen_plan(inputs, *finished_search(inputs, of=self.search, remedies=False))[0]
        except PlannerError as error:
            return error

    def search(self, inputs: Inputs, *, wide: bool = False) -> TrainerSearch:
        fresh = search_for(inputs, wide=wide).searchers
        return TrainerSearch(
            (Searcher(self._shared(inputs, each.pricing), each.target, wide=wide) for each in fresh),
            inputs.job.memory_margin,
        )

    def _shared(self, inputs: Inputs, fresh: Pricing) -> Pricing:
        for index, (earlier, pricing, uses) in enumerate(self._earlier):
            if pricing.software == fresh.software and _same_kernels(earlier, inputs):
                self._earlier[index : index + 1] = [(earlier, pricing, uses + 1)] if uses < MOST_USES else []
                return pricing.moved(inputs.cluster, inputs.global_batch)
        self._earlier = [*self._earlier[1 - KEPT :], (inputs, fresh, 1)]
        return fresh


def _same_kernels(one: Inputs, other: Inputs) -> bool:
    """Whether they differ only in the batch, and in the number and the wiring of their nodes."""
    return (
        one.job.model_copy(update={"global_batch": other.global_batch}) == other.job
        and (one.cluster.device, one.cluster.calibration) == (other.cluster.device, other.cluster.calibration)
        and (one.model is other.model or one.model == other.model)
    )
