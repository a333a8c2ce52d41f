"""Schedules that send the model down the ranks and back up, so that each rank has an early chunk and a late one.

A rank's order is written as words such as "F0": a kind of pass (F forward, B backward, I the input's gradient alone,
W the weights' gradients), and 0 for the rank's early chunk or 1 for its late one. Each word takes the next micro-batch.
"""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Sequence

from planner.plan.schedules.schedule import Action, Moment, PassKind, Pipeline, Schedule, StepWeights

_KINDS = {"F": PassKind.FORWARD, "B": PassKind.BACKWARD, "I": PassKind.INPUT_GRADIENT, "W": PassKind.WEIGHT_GRADIENT}
# What a pass adds to its chunk's micro-batches in flight. One whose weight gradients are put off also keeps its
# matmuls' output gradients, about as much again.
_HOLDS = {PassKind.FORWARD: 1, PassKind.BACKWARD: -1, PassKind.INPUT_GRADIENT: 1, PassKind.WEIGHT_GRADIENT: -2}
FORWARD = 1 / 3  # of a chunk's two passes, in the closed forms
BACKWARD = 1 - FORWARD
SETTLED_PERIODS = 3  # with more micro-batches than so many a stage, nothing new is ever in flight


class VShaped(Schedule):
    virtual_stages = range(2, 3)
    splits_backward = True
    whole_groups = False

    @abstractmethod
    def words(self, stages: int, rank: int, micro_batches: int) -> list[str]:
        """The rank's order."""

    @abstractmethod
    def idle(self, pipeline: Pipeline, weight: float) -> float:
        """The bubble for each stage after the first, in both passes of a chunk, of which `weight` can be put off."""

    def step_weights(self, pipeline: Pipeline, deferrable_share: float) -> StepWeights:
        fill = self.idle(pipeline, min(deferrable_share, FORWARD)) / 2
        return StepWeights(pipeline.micro_batches - fill, fill)

    def chunks_of(self, rank: int, stages: int, virtual_stages: int) -> Sequence[int]:
        return (rank, 2 * stages - 1 - rank)[:virtual_stages]

    def rank_of(self, chunk: int, stages: int) -> int:
        return chunk if chunk < stages else 2 * stages - 1 - chunk

    def group(self, pipeline: Pipeline) -> int:
        return 1

    def period(self, pipeline: Pipeline) -> int:
        return pipeline.stages

    def playable(self, pipeline: Pipeline) -> int:
        return max(pipeline.micro_batches, self.least_micro_batches(pipeline.stages))

    def actions(self, pipeline: Pipeline, rank: int) -> list[Action]:
        chunks = pipeline.chunks_of(rank)
        done: Counter[str] = Counter()
        actions = []
        for word in self.words(pipeline.stages, rank, pipeline.micro_batches):
            letter = word[0]
            turn = word[1]
            parts = [f"I{turn}", f"W{turn}"] if letter == "B" else [word]
            if (micro_batch := done[parts[0]]) < pipeline.micro_batches:
                actions.append(Action(_KINDS[letter], chunks[int(turn)], micro_batch))
            done.update(parts)
        return actions

    def moments(self, pipeline: Pipeline, rank: int) -> tuple[Moment, ...]:
        played = pipeline._replace(micro_batches=min(self.playable(pipeline), SETTLED_PERIODS * pipeline.stages))
        in_flight = dict.fromkeys(pipeline.chunks_of(rank), 0)
        most_late: dict[int, int] = {}  # in the late chunk, by the count in the early one
        for action in self.actions(played, rank):
            in_flight[action.chunk] += _HOLDS[action.kind]
            early, late = in_flight.values()
            most_late[early] = max(late, most_late.get(early, 0))
        return tuple(
            (early, late)
            for early, late in sorted(most_late.items())
            if all(other < late for more, other in most_late.items() if more > early)
        )


class ZeroBubbleV(VShaped):
    """ZB-V (arXiv 2401.10241, section 6)."""

    name = "zero-bubble-v"

    def words(self, stages: int, rank: int, micro_batches: int) -> list[str]:
        later = stages - rank - 1
        filling = 2 * stages - 1  # with fewer micro-batches, the passes of the missing ones are left out
        alternating = ["I0", "W0", "F1", "I1", "W1"]
        return (
            ["F0"] * (2 * later + 1)
            + ["F1", "F0"] * rank
            + ["F1", "I1", "W1"] * (later + 1)
            + ["F0", *alternating] * (max(micro_batches, filling) - filling + rank)
            + alternating * later
            + ["I0", "I1"] * rank
            + ["I0", "W0"] * (later + 1)
            + ["W1"] * rank
            + ["W0"] * rank
        )

    def idle(self, pipeline: Pipeline, weight: float) -> float:
        if pipeline.micro_batches >= 2 * pipeline.stages - 1:
            return max(2 * (BACKWARD - 2 * weight), BACKWARD - weight)
        # The first micro-batch goes down and up both ways, and the others' forward passes fill some of that wait.
        others = min(pipeline.micro_batches, pipeline.stages) - 1
        return 2 * (1 - weight) - 2 * FORWARD * others / (pipeline.stages - 1)


class DualPipeV(VShaped):
    """DeepSeek-V3's DualPipe (arXiv 2412.19437), folded in half. PyTorch runs each overlapped pair in turn."""

    name = "dualpipe-v"

    def least_micro_batches(self, stages: int) -> int:
        return 2 * stages

    def words(self, stages: int, rank: int, micro_batches: int) -> list[str]:
        later = stages - rank - 1
        words = (
            ["F0"] * (2 * later)
            + ["F0", "F1"] * (rank + 1)
            + ["I1", "W1", "F1"] * later
            + ["F0", "B1", "F1", "B0"] * (micro_batches - 2 * stages + rank + 1)
            + ["B1", "F1", "B0"] * later
        )
        drain = "10" * (rank + 1)  # its second half puts its weight gradients off
        waiting = deque(drain[rank + 1 :])
        words += [f"B{turn}" for turn in drain[: rank + 1]] + [f"I{turn}" for turn in waiting]
        for _ in range(later):
            words += [f"W{waiting.popleft()}", "I0"]
            waiting.append("0")
        return words + [f"W{turn}" for turn in waiting]

    def idle(self, pipeline: Pipeline, weight: float) -> float:
        return max(2 * BACKWARD - 3 * weight - FORWARD / (pipeline.stages - 1), 1 - 2 * weight)
