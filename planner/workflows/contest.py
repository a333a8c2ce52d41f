"""The trainers that can run a job, each with its search, and the one that wins."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from math import inf
from typing import NamedTuple

from planner.cluster.spec import Cluster
from planner.cost.step import Step
from planner.plan.keys import refusal
from planner.search.search import ANY_FIT, ROUGH, THOROUGH, Effort, Goal, Outcome, Searcher
from planner.search.space import Keys
from planner.targets.registry import TARGETS
from planner.targets.target import Target
from planner.workflows.estimate import joint_refusal
from planner.workflows.inputs import Inputs
from planner.workflows.plans import pricing_for

CONFIGURATION_PREFERRED = 0.02  # a trainer that needs only configuration wins when it is within this of the fastest


class Entry(NamedTuple):
    searcher: Searcher
    step: Step

    @property
    def target(self) -> Target:
        return self.searcher.target


class Contest:
    def __init__(self, inputs: Inputs, searchers: Iterable[Searcher]) -> None:
        self.inputs, self.searchers = inputs, list(searchers)
        self.margin = inputs.job.memory_margin
        self.outcomes: dict[Searcher, Outcome] = {}

    @classmethod
    def of(cls, inputs: Inputs, *, wide: bool = False) -> Contest:
        """Refuses a job that no trainer can run."""
        names = TARGETS if inputs.job.target == "any" else [inputs.job.target]
        reasons = {
            name: next(TARGETS[name].job_objections(inputs.model, inputs.cluster, inputs.job), "") for name in names
        }
        if all(reasons.values()):
            raise joint_refusal({name: refusal(reason) for name, reason in reasons.items()})
        targets = [TARGETS[name] for name, reason in reasons.items() if not reason]
        return cls(inputs, (Searcher(pricing_for(inputs, target), target, wide=wide) for target in targets))

    def moved(self, cluster: Cluster, global_batch: int | None = None, fix: Keys | None = None) -> Contest:
        """The same job on other nodes of the same kind, or with another batch. It shares the kernels' prices."""
        batch = global_batch or self.inputs.global_batch
        inputs = replace(self.inputs, cluster=cluster, job=self.inputs.job.model_copy(update={"global_batch": batch}))
        return Contest(inputs, (Searcher(s.pricing.moved(cluster, batch), s.target, fix) for s in self.searchers))

    def fastest(self, goal: Goal) -> Entry | None:
        """Each trainer is searched only for what beats the ones before it."""
        best = None
        for searcher in self.searchers:
            if step := searcher.search(replace(goal, ceiling_s=best.step.time_s) if best else goal).best:
                best = Entry(searcher, step)
                if goal.effort is ANY_FIT:
                    break
        return best

    def run(self, effort: Effort = THOROUGH, report: Callable[[float], None] = lambda share: None) -> list[Entry]:
        """Every trainer's best, the winner first. Only a trainer that might win is searched thoroughly."""
        best_s = inf
        for index, searcher in enumerate(self.searchers):
            first = effort if len(self.searchers) == 1 else ROUGH
            outcome = self.outcomes[searcher] = searcher.search(Goal(self.margin, first))
            best_s = min(best_s, outcome.best.time_s if outcome.best else inf)
            report((index + 1) / (len(self.searchers) + 1))
        contenders = [
            s for s in self.searchers if self.outcomes[s].best and len(self.searchers) > 1 and effort != ROUGH
        ]
        for searcher in sorted(contenders, key=lambda each: self.outcomes[each].steps[0].time_s):
            rough = self.outcomes[searcher]
            ceiling_s = best_s * (1 + CONFIGURATION_PREFERRED)
            if min(rough.bound_s, rough.steps[0].time_s) < ceiling_s:
                outcome = searcher.search(Goal(self.margin, effort, ceiling_s, start=rough.best))
                self.outcomes[searcher] = outcome if outcome.best else rough
                best_s = min(best_s, self.outcomes[searcher].steps[0].time_s)
        return ranked([Entry(searcher, each.best) for searcher, each in self.outcomes.items() if each.best])


def ranked(entries: list[Entry]) -> list[Entry]:
    def score_s(entry: Entry) -> float:
        return entry.step.time_s * (1 + CONFIGURATION_PREFERRED * entry.target.needs_code(entry.step.layout))

    return sorted(entries, key=score_s)
