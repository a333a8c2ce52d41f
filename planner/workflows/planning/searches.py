"""Sets the search up for a user's inputs."""

from __future__ import annotations

from planner.plan.keys import refusal
from planner.search.branch_and_bound import Searcher
from planner.search.trainers import TrainerSearch
from planner.targets.registry import TARGETS
from planner.workflows.inputs.resolve import Inputs
from planner.workflows.planning.estimate import joint_refusal
from planner.workflows.planning.to_plan import pricing_for


def search_for(inputs: Inputs, *, wide: bool = False, parallel: bool = False) -> TrainerSearch:
    """The search over every trainer that can run the job. It refuses a job that none can run."""
    targets = list(TARGETS.values()) if inputs.job.target == "any" else [TARGETS[inputs.job.target]]
    reasons = {each: next(each.job_objections(inputs.model, inputs.cluster, inputs.job), "") for each in targets}
    if all(reasons.values()):
        raise joint_refusal({target.name: refusal(reason) for target, reason in reasons.items()})
    searchers = [Searcher(pricing_for(inputs, target), target, wide=wide) for target in targets if not reasons[target]]
    return TrainerSearch(searchers, inputs.job.memory_margin, parallel=parallel)
