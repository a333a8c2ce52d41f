"""An explanation in the terminal, and the sentences that the page shares with it."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from planner.plan.describe import CAUSE_NAMES, layout_text, value_text
from planner.plan.layout import Layout
from planner.report import text
from planner.report.terminal.budget import budget_text
from planner.report.terminal.lossy import lossy_text
from planner.report.terminal.plan import (
    caveat_notes,
    field,
    memory_text,
    show_alternatives,
    show_guesses,
    speed_text,
    stages_text,
    step_text,
    title_text,
)
from planner.workflows.explain.explain import Explained, Explanation, WhatIf

TIER_NAMES = {
    "device": "a device's in-node link",
    "node": "a node's NICs",
    "leaf": "a leaf's uplinks",
    "pod": "a pod's links to the core",
    "site": "a site's WAN link",
}
NOTICEABLE = 0.005  # of the step


def show_explanation(explained: Explained) -> None:
    plan, _, explanation = explained
    show_guesses(plan)
    text.paragraph(title_text(plan), bold=True)
    field("Layout", layout_text(plan.layout))
    field("LOSSY", lossy_text(plan))
    field("Stages", stages_text(plan))
    field("Step", step_text(plan.prediction))
    field("Speed", speed_text(plan))
    field("Memory", memory_text(plan.prediction))
    field("Run", budget_text(plan.budget))
    text.heading("What bounds the step")
    for sentence in bound_sentences(explained):
        text.paragraph(sentence, "  ")
    text.line()
    shares = [(cause, time_s, time_s / plan.prediction.step_time_s) for cause, time_s in plan.prediction.time_s.items()]
    rows = [
        [CAUSE_NAMES[cause], text.seconds(time_s), f"{share:.1%}", "#" * round(40 * share)]
        for cause, time_s, share in shares
        if share >= 0.001
    ]
    text.table(["", "", "", ""], rows, right=(1, 2))
    show_alternatives(explanation.alternatives, plan.prediction)
    text.heading(f"What would help most: samples per second{baseline_text(explanation)}, each planned again")
    for each in explanation.what_if:
        text.paragraph(f"{each.text}: {outcome_text(each, explanation)}", f"  {gain_text(each):>7}  ")
    notes = all_notes(explained)
    if notes:
        text.line()
    for note in notes:
        text.paragraph(note, "Note: ")


def bound_sentences(explained: Explained) -> Iterator[str]:
    plan, step, explanation = explained
    bound, causes_s, step_s = explanation.bound, plan.prediction.time_s, plan.prediction.step_time_s
    overheads = [
        c for c, time_s in causes_s.items() if c not in (bound.cause, "compute") and time_s >= NOTICEABLE * step_s
    ]
    named = " and ".join(f"{CAUSE_NAMES[cause]} ({causes_s[cause] / step_s:.1%})" for cause in overheads[:2])
    further = (
        f" Of the {'overheads' if bound.cause == 'compute' else 'other overheads'}, most goes to {named}."
        if named
        else ""
    )
    yield f"The largest part of the step is {CAUSE_NAMES[bound.cause]}, at {bound.share:.0%}.{further}"
    if plan.layout.pp > 1:
        times_s = [stage.micro_batch_s for stage in plan.stages]
        yield (
            f"Stage {bound.slowest_stage} sets the pace, with {text.seconds(max(times_s))} for each of "
            f"{bound.micro_batches:,} micro-batches; the quickest of the {len(times_s)} takes "
            f"{text.seconds(min(times_s))}."
        )
    memory_gib = plan.stages[bound.fullest_stage].memory_gib
    kind = max(memory_gib, key=memory_gib.__getitem__)
    who = f"Memory is tightest on stage {bound.fullest_stage}, which needs" if plan.layout.pp > 1 else "A device needs"
    yield f"{who} {step.fill:.0%} of its memory; the largest part is {kind}, at {memory_gib[kind]:.1f} GiB."
    if link := max(explanation.links, key=lambda each: each.utilisation, default=None):
        traffic = max(link.busy_s, key=link.busy_s.__getitem__)
        yield (
            f"The busiest link is {TIER_NAMES[link.tier]}, in use for {link.utilisation:.1%} of the step, "
            f"most of all by {CAUSE_NAMES.get(traffic, traffic)}."
        )


def stage_name(rank: int, layout: Layout) -> str:
    return f"stage {rank}" if layout.pp > 1 else "a device"


def baseline_text(explanation: Explanation) -> str:
    """Says what the gains are over, when that is not the plan itself."""
    rate = explanation.prediction.samples_per_s
    bases = (e.prediction.samples_per_s / e.speedup for e in explanation.what_if if e.prediction and e.speedup)
    return " over the recommended layout" if abs(next(bases, rate) / rate - 1) > 0.0005 else ""


def gain_text(what_if: WhatIf) -> str:
    return "" if what_if.speedup is None else f"{what_if.speedup - 1:+z.1%}"


def outcome_text(what_if: WhatIf, explanation: Explanation) -> str:
    if not what_if.layout:
        return what_if.reason or ""
    layout = layout_text(what_if.layout, brief=True)
    same = (what_if.trainer, layout) == (explanation.trainer, layout_text(explanation.layout, brief=True))
    return "the same layout" if same else f"{what_if.trainer}, {layout}"


def settings_text(what_if: WhatIf) -> str:
    return " ".join(f"--set {shlex.quote(f'{key}={value_text(v)}')}" for key, v in what_if.settings.items())


def all_notes(explained: Explained) -> list[str]:
    plan, _, explanation = explained
    unused = [
        f"{plan.trainer} has no switch for {each.needs}, which would save {each.gain:.1%} of the step."
        for each in explanation.unused
    ]
    return [*(each.text for each in plan.advice), *explanation.notes, *unused, *caveat_notes(plan.prediction)]
