"""Schedules whose chunks go round the ranks in turn. Each rank warms up, alternates and drains."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil

from planner.plan.schedules.schedule import ANY_COUNT, Action, Moment, PassKind, Pipeline, Schedule, StepWeights


class OneForwardOneBackward(Schedule):
    """PipeDream-Flush (arXiv 2006.09503)."""

    name = "1f1b"

    def chunks_of(self, rank: int, stages: int, virtual_stages: int) -> Sequence[int]:
        return range(rank, stages * virtual_stages, stages)

    def rank_of(self, chunk: int, stages: int) -> int:
        return chunk % stages

    def group(self, pipeline: Pipeline) -> int:
        return min(pipeline.asked_group or pipeline.stages, pipeline.micro_batches)

    def period(self, pipeline: Pipeline) -> int:
        return self.group(pipeline)

    def playable(self, pipeline: Pipeline) -> int:
        """With several chunks a rank, the last group counts as whole."""
        if pipeline.virtual_stages == 1:
            return pipeline.micro_batches
        group = self.group(pipeline)
        return ceil(pipeline.micro_batches / group) * group

    def lead(self, pipeline: Pipeline, rank: int) -> int:
        """Forward passes that the rank runs while its first micro-batch goes through the later ranks and back."""
        return pipeline.stages - rank - 1

    def warm_up(self, pipeline: Pipeline, rank: int) -> int:
        """Forward passes before the rank starts to alternate."""
        earlier_chunks = (pipeline.virtual_stages - 1) * self.group(pipeline)
        wanted = self.lead(pipeline, rank) + earlier_chunks + pipeline.extra
        return min(wanted, pipeline.micro_batches * pipeline.virtual_stages)

    def hidden_micro_batches(self, pipeline: Pipeline, rank: int) -> int:
        """In the fill and the drain a rank works ahead while it waits for the later ranks, unless that wait is used."""
        is_waiting = self.alternates and not self.splits_backward and pipeline.micro_batches >= pipeline.stages
        return (pipeline.stages - rank - 1) * is_waiting

    def deferred(self, rank: int) -> int:
        """Weight gradients that the rank puts off, to fill the drain with."""
        return 0

    def actions(self, pipeline: Pipeline, rank: int) -> list[Action]:
        total = pipeline.micro_batches * pipeline.virtual_stages
        warm_up = self.warm_up(pipeline, rank)
        deferred = self.deferred(rank)
        group = self.group(pipeline)
        chunks = pipeline.chunks_of(rank)

        def nth(kind: PassKind, index: int) -> Action:
            turn = index // group % len(chunks)
            chunk = chunks[turn] if kind is PassKind.FORWARD else chunks[-1 - turn]
            return Action(kind, chunk, index // (group * len(chunks)) * group + index % group)

        order = [nth(PassKind.FORWARD, index) for index in range(warm_up)]
        for index in range(total):
            if warm_up + index < total:
                order.append(nth(PassKind.FORWARD, warm_up + index))
            order.append(nth(PassKind.INPUT_GRADIENT if self.splits_backward else PassKind.BACKWARD, index))
            if self.splits_backward and index >= deferred:
                order.append(nth(PassKind.WEIGHT_GRADIENT, index - deferred))
        return order + [nth(PassKind.WEIGHT_GRADIENT, index) for index in range(max(0, total - deferred), total)]

    def most_in_flight(self, pipeline: Pipeline, rank: int) -> int:
        # A pass whose weight gradients are put off also keeps its matmuls' output gradients, about as much again.
        waiting = 2 * self.deferred(rank) + self.splits_backward
        forwards = self.playable(pipeline) * pipeline.virtual_stages
        return min(forwards, self.warm_up(pipeline, rank) + waiting + 1)

    def moments(self, pipeline: Pipeline, rank: int) -> tuple[Moment, ...]:
        held = self.most_in_flight(pipeline, rank)
        turns = range(pipeline.virtual_stages)
        if len(turns) == 1:
            return ((held,),)
        group = self.group(pipeline)
        cycle = group * len(turns)

        def done(passes: int, turn: int) -> int:
            """Of so many passes in one direction, those through the chunk that takes this turn."""
            return passes // cycle * group + min(max(passes % cycle - turn * group, 0), group)

        def after(forwards: int) -> Moment:
            return tuple(done(forwards, turn) - done(forwards - held, turns[-1 - turn]) for turn in turns)

        # Between two changes of chunk the counts move in a straight line, so the extremes lie at the changes.
        last = min(self.playable(pipeline) * len(turns), held + cycle)
        backward_changes = range(held, last, group)
        forward_changes = range(ceil(held / group) * group, last, group)
        return tuple(sorted(set(map(after, {held, last, *backward_changes, *forward_changes}))))

    def step_weights(self, pipeline: Pipeline, deferrable_share: float) -> StepWeights:
        """The bubble is (stages − 1) passes of one chunk, less twice the weight gradients that are put off."""
        deferred_share = deferrable_share * self.splits_backward
        fill = (1 - 2 * deferred_share) / pipeline.virtual_stages
        if pipeline.micro_batches < pipeline.stages:  # a lone group passes through every chunk of every rank in turn
            lone = StepWeights((pipeline.micro_batches - 1) / pipeline.virtual_stages, 1 - deferred_share)
            if lone.slowest + lone.fill * pipeline.stages > pipeline.micro_batches + fill * (pipeline.stages - 1):
                return lone
        return StepWeights(pipeline.micro_batches - max(fill, 0), max(fill, 0))


class GPipe(OneForwardOneBackward):
    """All forward passes, then all backward passes (arXiv 1811.06965)."""

    name = "gpipe"
    alternates = False
    only_instead_of = "1f1b"

    def warm_up(self, pipeline: Pipeline, rank: int) -> int:
        return pipeline.micro_batches * pipeline.virtual_stages


class Interleaved(OneForwardOneBackward):
    """Megatron's 1F1B over several chunks a rank (arXiv 2104.04473)."""

    name = "interleaved"
    virtual_stages = range(2, ANY_COUNT)

    def lead(self, pipeline: Pipeline, rank: int) -> int:
        later_ranks = super().lead(pipeline, rank)
        return 2 * later_ranks if pipeline.virtual_stages > 1 else later_ranks


class ZeroBubble(OneForwardOneBackward):
    """ZB-H1 (arXiv 2401.10241), which PyTorch also interleaves."""

    name = "zero-bubble"
    virtual_stages = range(1, ANY_COUNT)
    splits_backward = True

    def deferred(self, rank: int) -> int:
        return rank
