"""The trainers that can run a job, each with its search, and the one that wins."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from planner.cluster.spec import Cluster
from planner.cost.step import Step, price
from planner.plan.layout import Assignment
from planner.pool import in_background
from planner.search.branch_and_bound import ANY_FIT, ROUGH, THOROUGH, Effort, Goal, Outcome, Searcher
from planner.search.space.layouts import Keys
from planner.targets.target import Target

CONFIGURATION_PREFERRED = 0.02  # a trainer that needs only configuration wins when it is within this of the fastest


class Found(NamedTuple):
    """A priced layout, with the search of the trainer that runs it."""

    searcher: Searcher
    step: Step

    @property
    def target(self) -> Target:
        return self.searcher.target


class TrainerSearch:
    """One job's search under each of several trainers."""

    def __init__(self, searchers: Iterable[Searcher], margin: float, *, parallel: bool = False) -> None:
        """`parallel` lets it fork, to use a second core. The result is the same."""
        self.searchers = list(searchers)
        self.margin = margin
        self.parallel = parallel
        self.outcomes: dict[Searcher, Outcome] = {}

    def moved(self, cluster: Cluster, global_batch: int, fix: Keys | None = None) -> TrainerSearch:
        """The same job on other nodes of the same kind, or with another batch. It shares the kernels' prices."""
        searchers = (Searcher(each.pricing.moved(cluster, global_batch), each.target, fix) for each in self.searchers)
        return TrainerSearch(searchers, self.margin)

    def fastest(self, goal: Goal) -> Found | None:
        """The fastest layout for the goal. Each trainer is searched only for what beats the ones before it."""
        best = None
        for searcher in self.searchers:
            if step := searcher.search(replace(goal, ceiling_s=best.step.time_s) if best else goal).best:
                best = Found(searcher, step)
                if goal.effort is ANY_FIT:
                    break
        return best

    def run(self, effort: Effort = THOROUGH, report: Callable[[float], None] = lambda share: None) -> list[Found]:
        """Every trainer's best, the winner first. Only a trainer that might win is searched thoroughly."""
        first, *others = self.searchers
        goal = Goal(self.margin, ROUGH if others else effort)

        def outcomes_of_others() -> list[tuple[Outcome, list[Assignment]]]:
            outcomes = (searcher.search(goal) for searcher in others)
            return [(each._replace(steps=[]), [step.assignment for step in each.steps]) for each in outcomes]

        with in_background(outcomes_of_others, parallel=self.parallel and bool(others)) as wait:
            self.outcomes[first] = first.search(goal)
            report(0.4)
            for searcher, (outcome, assignments) in zip(others, wait(), strict=True):
                steps = [price(searcher.pricing, each) for each in assignments[:1]]
                self.outcomes[searcher] = outcome._replace(steps=steps)
        report(0.7)
        if goal.effort != effort:
            self._search_again(effort)
        return ranked([Found(searcher, each.best) for searcher, each in self.outcomes.items() if each.best])

    def _search_again(self, effort: Effort) -> None:
        times_s = {searcher: each.best.time_s for searcher, each in self.outcomes.items() if each.best}
        for searcher in sorted(times_s, key=times_s.__getitem__):
            rough, ceiling_s = self.outcomes[searcher], min(times_s.values()) * (1 + CONFIGURATION_PREFERRED)
            if min(rough.bound_s, times_s[searcher]) < ceiling_s:
                outcome = searcher.search(Goal(self.margin, effort, ceiling_s, start=rough.best))
                if outcome.best:
                    self.outcomes[searcher], times_s[searcher] = outcome, outcome.best.time_s


def ranked(entries: list[Found]) -> list[Found]:
    def score_s(entry: Found) -> float:
        return entry.step.time_s * (1 + CONFIGURATION_PREFERRED * entry.target.needs_code(entry.step.layout))

    return sorted(entries, key=score_s)
