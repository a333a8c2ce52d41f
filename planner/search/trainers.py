"""The trainers that can run a job, each with its search, and the one that wins."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from planner.cluster.spec import Cluster
from planner.cost.step import Step
from planner.search.branch_and_bound import ANY_FIT, ROUGH, THOROUGH, Effort, Goal, Outcome, Searcher
from planner.search.space.layouts import Keys
from planner.targets.target import Target

CONFIGURATION_PREFERRED = 0.02  # a trainer that needs only configuration wins when it is within this of the fastest
LOST_BY = 0.02  # a trainer that cannot come so near the fastest is not searched at length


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
        goal = Goal(self.margin, ROUGH if len(self.searchers) > 1 else effort)
        for done, searcher in enumerate(self.searchers, 1):
            outcome = self.outcomes[searcher] = searcher.search(goal)
            if outcome.best:
                goal = replace(goal, lost_s=min(goal.lost_s, outcome.best.time_s * (1 + LOST_BY)))
            report(0.7 * done / len(self.searchers))
        if goal.effort != effort:
            self._search_again(effort)
        return ranked([Found(searcher, each.best) for searcher, each in self.outcomes.items() if each.best])

    @property
    def abandoned(self) -> list[Target]:
        """The trainers whose search was ended because they had lost."""
        return [searcher.target for searcher, outcome in self.outcomes.items() if outcome.abandoned]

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
