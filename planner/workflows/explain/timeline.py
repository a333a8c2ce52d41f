"""What each pipeline rank does during a step, stream by stream: the data behind the page's timeline and the trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from planner.cost.data_parallel.gradient_sync import tasks_of
from planner.cost.pipeline.stage import Chunk
from planner.cost.pipeline.timeline import MOST_PASSES, Pass, played_passes
from planner.cost.step import Step
from planner.plan.schedules.schedule import PassKind, Pipeline

COMPUTE, EXCHANGE, GATHER = "compute", "gradient exchange", "weight gather"  # streams; the rest are kinds of traffic
PASS_KINDS = {
    PassKind.FORWARD: "forward",
    PassKind.BACKWARD: "backward",
    PassKind.INPUT_GRADIENT: "backward",
    PassKind.WEIGHT_GRADIENT: "weight gradient",
}
FOLDED = "folded"


class Slice(NamedTuple):
    rank: int
    stream: str
    kind: str  # a kind of pass, a phase of the step, a kind of traffic or FOLDED
    start_s: float
    end_s: float
    micro_batch: int | None = None
    chunk: int | None = None


@dataclass(frozen=True)
class Activity:
    """In the step's own time. Micro-batches beyond a budget are folded into one slice on each rank."""

    slices: list[Slice]
    step_s: float
    micro_batches: int
    folded: int  # micro-batches
    fold_s: float  # how long they take
    fold_at_s: float


def activity_of(step: Step, wanted: int, most: int = MOST_PASSES, ranks: Iterable[int] | None = None) -> Activity:
    """With about `wanted` passes on each rank, and `most` at the most."""
    pipeline, phases_s = step.pipeline, step.phases_s
    passes_s = phases_s["passes"] + phases_s["stragglers"]
    pace = passes_s / phases_s["passes"]  # stragglers stretch every pass alike
    shown = _shown(pipeline, wanted, most)
    passes = list(played_passes(shown, step.durations)) if shown.micro_batches else []
    played_s, folded = max((each.end_s for each in passes), default=0), pipeline.micro_batches - shown.micro_batches
    fold_s = max(0, passes_s - pace * played_s) if folded else 0
    pace = (passes_s - fold_s) / played_s if passes else pace  # the price extrapolates from a few groups
    forwards_s = max((each.end_s for each in passes if each.kind is PassKind.FORWARD), default=0)
    fold_at_s = pace * (played_s / 2 if pipeline.schedule.alternates else forwards_s)
    by_rank: dict[int, list[Pass]] = {rank: [] for rank in (range(pipeline.stages) if ranks is None else ranks)}
    for each in passes:
        if each.rank in by_rank:
            by_rank[each.rank].append(each._replace(start_s=pace * each.start_s, end_s=pace * each.end_s))
    slices = []
    for rank, own in by_rank.items():
        before = [each for each in own if each.start_s < fold_at_s * (1 - 1e-9)]
        after = [
            each._replace(
                micro_batch=each.micro_batch + folded, start_s=each.start_s + fold_s, end_s=each.end_s + fold_s
            )
            for each in own[len(before) :]
        ]
        start_s = before[-1].end_s if before else fold_at_s
        slices += [Slice(rank, COMPUTE, FOLDED, start_s, start_s + fold_s)] if fold_s else []
        slices += _passes(step, rank, before + after)
        slices += _once_a_step(step, rank, after[-1].end_s if after else start_s + fold_s, passes_s)
    return Activity(slices, step.time_s, pipeline.micro_batches, folded, fold_s, fold_at_s)


def _shown(pipeline: Pipeline, wanted: int, most: int) -> Pipeline:
    """The pipeline with the micro-batches that are drawn. Two periods show the fill, the steady state and the drain."""
    schedule = pipeline.schedule
    each = pipeline.virtual_stages * (2 + schedule.splits_backward)  # a rank's passes for one micro-batch
    period = schedule.period(pipeline)
    affordable = min(most, MOST_PASSES // pipeline.stages) // each
    count = min(pipeline.micro_batches, max(wanted // each, 2 * period), affordable)
    while count and schedule.playable(pipeline._replace(micro_batches=count)) != count:
        count -= 1
    return pipeline._replace(micro_batches=count)


def _passes(step: Step, rank: int, passes: list[Pass]) -> Iterator[Slice]:
    """The cost model prices a layer's calls and does not time each, so a pass shows their sum by kind of traffic."""
    chunks = step.stages[rank].chunks
    shares = [_busy_shares(chunk, step.layout.zero == 3) for chunk in chunks]
    for _, kind, chunk, micro_batch, start_s, end_s in passes:
        turn = chunk // step.pipeline.stages
        yield Slice(rank, COMPUTE, PASS_KINDS[kind], start_s, end_s, micro_batch, chunk)
        for traffic, share in shares[turn][kind is not PassKind.FORWARD].items():
            yield Slice(rank, traffic, traffic, start_s, start_s + share * (end_s - start_s), micro_batch, chunk)
        send = chunks[turn].forward_send if kind is PassKind.FORWARD else chunks[turn].backward_send
        if send and kind is not PassKind.WEIGHT_GRADIENT:
            yield Slice(rank, "pipeline", "pipeline", max(start_s, end_s - send.time_s), end_s, micro_batch, chunk)


def _busy_shares(chunk: Chunk, reshards: bool) -> tuple[dict[str, float], dict[str, float]]:
    """Of the forward and of the backward pass, by kind of traffic."""
    busy_s = defaultdict[str, float](float)
    for call in (call for _, cost in chunk.layers for call in cost.calls if call.time_s):
        busy_s[call.traffic] += call.time_s
    forward, backward = {}, {}
    for traffic, time_s in busy_s.items():
        if traffic == "gradients":
            backward[traffic] = min(1, time_s / chunk.backward_s)
        elif traffic == "weights" and not reshards:
            forward[traffic] = min(1, time_s / chunk.forward_s)
        else:
            forward[traffic] = backward[traffic] = min(1, time_s / (chunk.forward_s + chunk.backward_s))
    return forward, backward


def _once_a_step(step: Step, rank: int, done_s: float, passes_s: float) -> Iterator[Slice]:
    """The rank has ended its passes at `done_s`, and the last rank at `passes_s`."""
    stage, start_s = step.stages[rank], passes_s
    if (hidden_s := stage.traffic.gather_s - stage.gather_s) > 0:  # under the first forward passes
        yield Slice(rank, GATHER, "weights", 0, min(hidden_s, passes_s))
    for phase, time_s in step.phases_s.items():
        end_s = start_s + (0 if phase in ("passes", "stragglers") else time_s)
        if phase == "gradients":
            tied_s = step.tied_call.time_s if step.tied_call else 0
            for task in tasks_of(stage.traffic, min(stage.reduce_s, end_s - tied_s - done_s)):
                if done_s + task.end_s > 0:
                    yield Slice(rank, EXCHANGE, "gradients", max(0, done_s + task.start_s), done_s + task.end_s)
            if tied_s and rank in (0, step.pipeline.stages - 1):
                yield Slice(rank, EXCHANGE, "embedding", end_s - tied_s, end_s)
        elif own_s := min(end_s - start_s, {"optimizer": stage.update_s, "weights": stage.gather_s}.get(phase, time_s)):
            yield Slice(rank, GATHER if phase == "weights" else COMPUTE, phase, start_s, start_s + own_s)
        start_s = end_s
