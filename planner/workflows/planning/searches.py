"""Sets the search up for a user's inputs."""

from __future__ import annotations

from planner.plan.keys import refusal
from planner.search.branch_and_bound import Searcher
from planner.search.trainers import TrainerSearch
from planner.workflows.inputs.resolve import Inputs
from planner.workflows.planning.estimate import joint_refusal
from planner.workflows.planning.to_plan import pricing_for


def search_for(inputs: Inputs, *, wide: bool = False, parallel: bool = False) -> TrainerSearch:
    """The search over every trainer that can run the job. It refuses a job that none can run."""
    targets = [*inputs.targets, *inputs.last_resorts]
    reasons = {each: next(each.job_objections(inputs.model, inputs.cluster, inputs.job), "") for each in targets}
    if all(reasons.values()):
        raise joint_refusal({target.name: refusal(reason) for target, reason in reasons.items()})
    able = [target for target in targets if not reasons[target]]
    usual = [target for target in able if target in inputs.targets]
    searchers = [Searcher(pricing_for(inputs, each), each, wide=wide) for each in (able if wide else usual or able)]
    return TrainerSearch(searchers, inputs.job.memory_margin, parallel=parallel)
