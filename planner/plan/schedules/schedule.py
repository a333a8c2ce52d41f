"""What every pipeline schedule can tell, and a pipeline that runs under one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import ClassVar, NamedTuple

ANY_COUNT = 2**31
LEAST_EXPOSURE = 0.5  # a rank that is much slower than the others soon uses up the wait that would hide it

Moment = tuple[int, ...]  # micro-batches in flight in each of a rank's chunks


class PassKind(IntEnum):
    FORWARD = 0
    BACKWARD = 1  # for the input's gradient and the weights'
    INPUT_GRADIENT = 2
    WEIGHT_GRADIENT = 3


class Action(NamedTuple):
    kind: PassKind
    chunk: int
    micro_batch: int


class StepWeights(NamedTuple):
    """The closed form of a step: `slowest` × the slowest rank's time for one micro-batch + `fill` × all ranks' time."""

    slowest: float
    fill: float


class Schedule(ABC):
    name: ClassVar[str]
    virtual_stages: ClassVar[range] = range(1, 2)  # the numbers of chunks a rank that it takes
    splits_backward: ClassVar[bool] = False  # it puts weight gradients off, to fill the bubble with
    alternates: ClassVar[bool] = True  # backward passes begin before the last forward pass
    whole_groups: ClassVar[bool] = True  # with several chunks a rank, micro-batches come in multiples of the stages
    only_instead_of: ClassVar[str | None] = None  # a schedule that is as fast and holds less

    @abstractmethod
    def chunks_of(self, rank: int, stages: int, virtual_stages: int) -> Sequence[int]:
        """The chunks that lie on a rank, in the model's order: one of every `stages` consecutive chunks."""

    @abstractmethod
    def rank_of(self, chunk: int, stages: int) -> int:
        """The rank that a chunk lies on."""

    @abstractmethod
    def actions(self, pipeline: Pipeline, rank: int) -> list[Action]:
        """The rank's passes in a step, in order."""

    @abstractmethod
    def moments(self, pipeline: Pipeline, rank: int) -> tuple[Moment, ...]:
        """What is in flight on the rank, at every moment at which its memory may peak."""

    @abstractmethod
    def step_weights(self, pipeline: Pipeline, deferrable_share: float) -> StepWeights:
        """The closed form, for even stages in which weight gradients take this share of both passes."""

    @abstractmethod
    def group(self, pipeline: Pipeline) -> int:
        """Micro-batches that go through one chunk before the rank turns to its next."""

    def period(self, pipeline: Pipeline) -> int:
        """Micro-batches after which the steady state has repeated itself on every rank."""
        return min(pipeline.stages, pipeline.micro_batches)

    def hidden_micro_batches(self, pipeline: Pipeline, rank: int) -> int:
        """Those for which the rank may be slower than the others at no cost, as it would have waited for them."""
        return 0

    def least_micro_batches(self, stages: int) -> int:
        """The fewest that the schedule can run."""
        return 1

    def playable(self, pipeline: Pipeline) -> int:
        """The fewest micro-batches, no fewer than the pipeline's, for which the order of actions is defined."""
        return pipeline.micro_batches

    def most_in_flight(self, pipeline: Pipeline, rank: int) -> int:
        """Micro-batches at the rank's fullest moment, summed over its chunks."""
        return max(map(sum, pipeline.moments(rank)))


class Pipeline(NamedTuple):
    """A schedule with the sizes that it runs at."""

    schedule: Schedule
    stages: int
    virtual_stages: int
    micro_batches: int
    extra: int = 0  # forward passes that a rank runs ahead, beyond what the schedule needs
    asked_group: int = 0  # see `Schedule.group`; 0 leaves it to the schedule

    @property
    def chunks(self) -> int:
        return self.stages * self.virtual_stages

    @property
    def group(self) -> int:
        return self.schedule.group(self)

    def rank_of(self, chunk: int) -> int:
        return self.schedule.rank_of(chunk, self.stages)

    def chunks_of(self, rank: int) -> Sequence[int]:
        return self.schedule.chunks_of(rank, self.stages, self.virtual_stages)

    def hop_after(self, chunk: int) -> int | None:
        """The link that the cut after a chunk crosses; None at the model's ends, or if one rank has both sides.

        Link r joins rank r to the next, and the last link joins the last rank to the first.
        """
        if not 0 <= chunk < self.chunks - 1:
            return None
        sender = self.rank_of(chunk)
        receiver = self.rank_of(chunk + 1)
        if sender == receiver:
            return None
        return sender if receiver == (sender + 1) % self.stages else receiver

    def cuts_on_links(self) -> tuple[int, ...]:
        """For each link, the cuts between chunks that cross it."""
        return _cuts_on_links(self._replace(micro_batches=1))

    def moments(self, rank: int) -> tuple[Moment, ...]:
        return _moments(self, rank)

    def most_in_flight(self, rank: int) -> int:
        return self.schedule.most_in_flight(self, rank)

    def exposure(self, rank: int) -> float:
        """The share of a rank's excess over the mean rank that lengthens the step."""
        hidden = self.schedule.hidden_micro_batches(self, rank)
        return max(LEAST_EXPOSURE, 1 - hidden / self.step_weights().slowest) if hidden else 1

    def step_weights(self, deferrable_share: float = 0) -> StepWeights:
        if self.stages == 1:
            return StepWeights(self.micro_batches, 0)
        return self.schedule.step_weights(self, deferrable_share)


@lru_cache(maxsize=1024)
def _cuts_on_links(pipeline: Pipeline) -> tuple[int, ...]:
    hops = Counter(map(pipeline.hop_after, range(pipeline.chunks)))
    return tuple(hops[link] for link in range(pipeline.stages))


@lru_cache(maxsize=65536)
def _moments(pipeline: Pipeline, rank: int) -> tuple[Moment, ...]:
    return pipeline.schedule.moments(pipeline, rank)
