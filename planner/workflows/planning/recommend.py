"""Searches, and writes the winner up with its baselines, its runners-up and any advice."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from planner.cost.step import Step
from planner.plan.describe import layout_text, why_slower
from planner.plan.document import Alternative, Plan, Prediction, Search
from planner.search.branch_and_bound import ROUGH, THOROUGH, Goal, Outcome, mesh_of, score_s
from planner.targets.registry import TARGETS
from planner.workflows.inputs.resolve import Inputs
from planner.workflows.planning import baselines, consent
from planner.workflows.planning.advice import advice_for
from planner.workflows.planning.contest import Contest, Entry
from planner.workflows.planning.estimate import priced
from planner.workflows.planning.merge import with_best_buckets
from planner.workflows.planning.network_hints import unused_notes
from planner.workflows.planning.nothing_fits import failure
from planner.workflows.planning.to_plan import plan_of, prediction_of

TOP = 3  # runners-up of the winning trainer, the fallback among them
ROOMIER = (0.85, 0.95)  # of the winner's memory, the most that a fallback may need: by choice, and failing that
OPTIMAL_GAP = 0.01

Report = Callable[[float], None]


def _quiet(share: float) -> None:
    pass


def recommend_plan(inputs: Inputs, top: int = TOP, report: Report = _quiet, *, parallel: bool = False) -> Plan:
    """`report` hears the share of the work that is done. `parallel` lets it fork, to use a second core."""
    of = partial(Contest.of, parallel=parallel)
    contest, entries = finished_contest(inputs, lambda share: report(0.6 * share), of=of)
    plan, step = chosen_plan(contest, entries, top, report)
    notes = [*plan.notes, *unused_notes(step, TARGETS[plan.trainer]), *consent.allowed_notes(inputs.job, step.layout)]
    return plan.model_copy(update={"advice": advice_for(contest, step), "notes": notes})


def chosen_plan(contest: Contest, entries: list[Entry], top: int = TOP, report: Report = _quiet) -> tuple[Plan, Step]:
    """The best of a finished contest's finalists. All that `recommend` adds to it is advice."""
    plan, step = _best_finalist(contest, entries, top, report)
    if not plan.lossy:
        return plan, step
    job = contest.inputs.job
    exact = Contest.of(replace(contest.inputs, job=consent.without_lossy(job)))
    if not (rivals := exact.run(THOROUGH)):
        return plan, step
    rival, rival_step = _best_finalist(exact, rivals, top, _quiet)
    if step.time_s > rival_step.time_s * (1 - consent.WORTH) and not consent.is_pinned(job):
        return rival.model_copy(update={"job": job}), rival_step
    against = {"lossless_step_time_s": rival_step.time_s, "break_even_step_ratio": rival_step.time_s / step.time_s}
    marked = plan.lossy.model_copy(update=against | {"against": "the best lossless plan"})
    return plan.model_copy(update={"lossy": marked}), step


def _best_finalist(contest: Contest, entries: list[Entry], top: int, report: Report) -> tuple[Plan, Step]:
    inputs = contest.inputs
    searcher, margin = entries[0].searcher, contest.margin
    with baselines.searched(contest, entries[0]) as wait:
        skipped = frozenset([mesh_of(vars(entries[0].step.layout))])
        runners_up = searcher.search(Goal(margin, ROUGH, skip=skipped, meshes=max(top, TOP) - 1)).steps
        finalists = [entries[0].step, *runners_up]
        fallback = _fallback(Entry(searcher, leader := min(finalists, key=score_s)))
        report(0.8)
        uniform, apart = wait()
    own = [e.step for e in (*uniform, *apart) if e.searcher is searcher and baselines.is_finalist(e, contest)]
    best = min(leader, *own, fallback or leader, key=lambda step: step.time_s)
    if best is not leader:
        fallback = _fallback(Entry(searcher, best))
    report(0.9)
    # The baselines get their best buckets too, or that gain would pass for the search's.
    uniform, apart = ([e._replace(step=with_best_buckets(e.step, e.target)) for e in each] for each in (uniform, apart))
    tuned = (e.step for e in (*uniform, *apart) if e.searcher is searcher and baselines.is_finalist(e, contest))
    best = min(with_best_buckets(best, searcher.target), *tuned, best, key=lambda step: step.time_s)
    step = priced(inputs, searcher.target, best.assignment)  # as `estimate` would, with every rule
    plan = plan_of(inputs, searcher.target.name, step)
    slower = [each for each in (*finalists, *own) if each.time_s >= step.time_s]
    alternatives = list(_alternatives(plan, top, slower, fallback, entries[1:]))
    search = _search(
        contest.outcomes[searcher],
        sum(outcome.bounded for outcome in contest.outcomes.values()),
        min((entry.step.time_s for entry in uniform), default=None),
        apart[-1].step.time_s if apart else None,
    )
    alternatives.sort(key=lambda each: each.prediction.step_time_s)
    notes = [*plan.notes, *_passed_over(step, finalists)]
    return plan.model_copy(update={"search": search, "alternatives": alternatives, "notes": notes}), step


def _passed_over(best: Step, finalists: list[Step]) -> Iterator[str]:
    fastest = min(finalists, key=lambda step: step.time_s)
    if (gain := best.time_s / fastest.time_s - 1) >= 0.0005:
        layout = layout_text(fastest.layout, brief=True)
        yield f"{layout} is predicted to be {gain:.1%} faster, which is too little for a less simple plan."


def finished_contest(
    inputs: Inputs, report: Report = _quiet, *, of: Callable[..., Contest] = Contest.of, remedies: bool = True
) -> tuple[Contest, list[Entry]]:
    """With each trainer's best, the winner first. The usual limits on the space are lifted before giving up."""
    consent.require_periodic(inputs.job)
    usual = of(inputs)
    for contest in (usual, of(inputs, wide=True)):
        if entries := contest.run(THOROUGH, report):
            return contest, entries
    raise failure(usual, remedies=remedies)


def _fallback(winner: Entry) -> Step | None:
    steps = (winner.searcher.search(Goal(1 - share * winner.step.fill, ROUGH)).best for share in ROOMIER)
    return next(filter(None, steps), None)


def _search(outcome: Outcome, candidates: int, uniform_s: float | None, separate_s: float | None) -> Search:
    return Search(
        status="optimal" if outcome.gap <= OPTIMAL_GAP else "feasible",
        gap=outcome.gap,
        best_uniform_step_time_s=uniform_s,
        separate_step_time_s=separate_s,
        candidates=candidates,
        solved=outcome.solved,
    )


def _alternatives(
    plan: Plan, top: int, finalists: list[Step], fallback: Step | None, others: list[Entry]
) -> Iterator[Alternative]:
    best, seen = plan.prediction, {mesh_of(vars(plan.layout))}
    if fallback and top:
        yield _alternative(plan.trainer, fallback, "fallback", best)
        top -= 1
    for step in sorted(finalists, key=lambda each: each.time_s):
        mesh = mesh_of(vars(step.layout))
        if mesh not in seen and len(seen) <= top and not (fallback and fallback.layout == step.layout):
            seen.add(mesh)
            yield _alternative(plan.trainer, step, "runner-up", best)
    yield from (_alternative(entry.target.name, entry.step, "trainer", best) for entry in others)


def _alternative(trainer: str, step: Step, kind: str, best: Prediction) -> Alternative:
    prediction = prediction_of(step)
    faster = kind == "trainer" and prediction.step_time_s < best.step_time_s
    why = "barely faster, and it needs code of your own" if faster else why_slower(prediction, best)
    return Alternative(trainer=trainer, layout=step.layout, prediction=prediction, kind=kind, why=why)
