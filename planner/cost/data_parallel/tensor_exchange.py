"""A data-parallel step under a method that no layout can hold, such as a parameter server, tensor by tensor.

The passes, the collectives and the contention are the cost model's; only the queue of messages is played here.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import ceil, inf
from typing import Literal, NamedTuple

from planner.cost.data_parallel import bucketing
from planner.cost.data_parallel.architectures import Hosting, Message, ReplicaNetwork
from planner.cost.data_parallel.compression import Bucket, Codec, uncompressed
from planner.cost.data_parallel.gradient_sync import outer_step_s
from planner.cost.data_parallel.gradient_tensors import Tensor, tensors_of
from planner.cost.layer.roofline import Kernels
from planner.cost.pricing import largest_deviation
from planner.cost.step import Step
from planner.plan.lossy import PERIODIC, usual_period

MIB = 2**20
DDP_CAPS_BYTES = (MIB, 25 * MIB)  # of the first bucket, and of the others
# From Shi et al.'s scripts. ByteScheduler has four of its parts in flight, which share one message's latency.
BYTESCHEDULER_PART_BYTES, BYTESCHEDULER_CREDIT_BYTES, BYTEPS_PART_BYTES = 16e6, 64e6, 4.096e6
STALENESS = 3  # steps by which a worker may lead under SSP


class Exchange(NamedTuple):
    """A point in the space of methods."""

    architecture: Literal["all-reduce", "gossip"] | Hosting = "all-reduce"
    schedule: Literal["none", "tensors", "buckets", "priorities"] = "buckets"
    codec: Codec = uncompressed
    sync: str = "synchronous"


class ExchangeCost(NamedTuple):
    step_time_s: float
    exposed_s: float
    coding_s: float
    stragglers_s: float
    sent_bytes: float  # by one device in the mean step


@dataclass(frozen=True)
class Replicas:
    """Whole copies of a model, one on each device. `step` is their layout as the cost model prices it."""

    step: Step
    network: ReplicaNetwork
    servers: int

    @cached_property
    def tensors(self) -> list[Tensor]:
        return list(tensors_of(self.step.pricing))

    @cached_property
    def sizes_bytes(self) -> list[float]:
        """Gradients are fp32 at any precision, since autocast leaves the weights so."""
        return [4 * tensor.elements for tensor in self.tensors]

    @cached_property
    def ready_s(self) -> list[float]:
        """Counted from the end of the last backward pass, and so negative."""
        return [-time_s for time_s in self._before_s("backward_s")]

    @cached_property
    def needed_s(self) -> list[float]:
        """From the start of the next forward pass."""
        return self._before_s("forward_s")

    def _before_s(self, name: str) -> list[float]:
        times_s = [getattr(cost, name) for _, cost in self.step.stages[0].chunks[0].layers]
        starts_s = list(accumulate(times_s, initial=0.0))
        return [starts_s[each.layer] + each.before * times_s[each.layer] for each in self.tensors]

    @cached_property
    def mean_passes_s(self) -> float:
        """At the devices' mean rate. The cost model's own passes are those of the slowest kind."""
        pricing, cluster = self.step.pricing, self.step.pricing.cluster
        rates = [(g.nodes, pricing.kernels_on(g.device or cluster.device).flops_per_s) for g in cluster.groups] or [
            (1, 1)
        ]
        slowest = min(rate for _, rate in rates) * sum(n for n, _ in rates) / sum(n * rate for n, rate in rates)
        return self.step.phases_s["passes"] * slowest

    @cached_property
    def alone_s(self) -> float:
        """One device's step with the same samples and nobody to talk to."""
        return self.mean_passes_s + self.step.phases_s["optimizer"] + self.step.phases_s["host"]

    def period(self, sync: str) -> int:
        pinned = self.step.layout.sync_period
        return pinned if pinned > 1 and sync in PERIODIC else usual_period(sync)


def exchange_cost(replicas: Replicas, exchange: Exchange) -> ExchangeCost:
    """The mean step under the method."""
    return _cost(replicas, exchange, _ends(replicas, exchange))


def merged_ends(replicas: Replicas) -> list[int]:
    """Where each bucket ends, when tensors are merged so that the last all-reduce ends soonest."""

    def message_s(size_bytes: float) -> float:
        return replicas.network.collective("all_reduce", size_bytes).time_s

    return bucketing.optimal_ends(replicas.sizes_bytes, replicas.ready_s, message_s)


def _ends(replicas: Replicas, exchange: Exchange) -> list[int]:
    count, bucket_mib = len(replicas.tensors), replicas.step.layout.bucket_mib
    if exchange.schedule == "buckets":
        return bucketing.ends_under(replicas.sizes_bytes, (bucket_mib * MIB,) if bucket_mib else DDP_CAPS_BYTES)
    return [count] if exchange.schedule == "none" else list(range(1, count + 1))


def _cost(replicas: Replicas, exchange: Exchange, ends: list[int]) -> ExchangeCost:
    pricing, tensors, placement = replicas.step.pricing, replicas.tensors, replicas.step.stages[0].placement
    kernels = pricing.kernels(placement)
    columns = zip(*((each.elements, each.low_rank, each.low_rank < each.elements) for each in tensors), strict=True)
    buckets = [Bucket(n, 4, *rest) for n, *rest in zip(*(bucketing.summed(c, ends) for c in columns), strict=True)]
    known = {bucket: _sent(replicas, exchange, bucket, kernels) for bucket in set(buckets)}
    transfers, codings_s = zip(*(known[bucket] for bucket in buckets), strict=True)
    times_s, stolen_s, sent_bytes = zip(*transfers, strict=True)

    ready_s = [replicas.ready_s[end - 1] for end in ends] if exchange.schedule != "none" else [0.0]
    if exchange.schedule == "priorities":  # a part that is on the wire is not called back
        late_s = bucketing.prioritised_delay_s(ready_s, times_s, replicas.needed_s)
        part_bytes = BYTESCHEDULER_PART_BYTES if exchange.architecture == "all-reduce" else BYTEPS_PART_BYTES
        late_s += min(max(times_s), _message(replicas, exchange, "all_reduce", part_bytes).time_s)
        late_s = min(late_s, bucketing.finish_s(ready_s, times_s))
    else:
        late_s = bucketing.finish_s(ready_s, times_s)
    late_s = max(0, late_s)
    exposed_s = late_s + sum(stolen_s) * max(0, 1 - late_s / sum(times_s))
    if exchange.architecture != "all-reduce":
        exposed_s += replicas.network.round_trip_s

    period = replicas.period(exchange.sync)
    coding_s = sum(codings_s) + outer_step_s(kernels, exchange.sync, sum(each.elements for each in buckets))
    stragglers_s = straggling_s(replicas, exchange.sync)
    step_time_s = replicas.alone_s + stragglers_s + (exposed_s + coding_s) / period
    return ExchangeCost(step_time_s, exposed_s / period, coding_s / period, stragglers_s, sum(sent_bytes) / period)


def _largest_message_bytes(exchange: Exchange) -> float:
    if exchange.architecture not in ("all-reduce", "gossip"):
        return BYTEPS_PART_BYTES
    return BYTESCHEDULER_CREDIT_BYTES if exchange.schedule == "priorities" else inf


def _sent(replicas: Replicas, exchange: Exchange, bucket: Bucket, kernels: Kernels) -> tuple[Message, float]:
    """A bucket's messages together, and the time to encode and decode them. Each part pays a message's latency."""
    coded = exchange.codec(bucket, replicas.network.world.ranks, kernels)
    rows = []
    for op, size_bytes in coded.messages:
        parts = max(1, ceil(size_bytes / _largest_message_bytes(exchange)))
        rows.append([parts * value for value in _message(replicas, exchange, op, size_bytes / parts)])
    return Message(*map(sum, zip(*rows, strict=True))), coded.coding_s


def _message(replicas: Replicas, exchange: Exchange, op: str, size_bytes: float) -> Message:
    if exchange.architecture == "all-reduce":
        return replicas.network.collective(op, size_bytes)
    if exchange.architecture == "gossip":
        return replicas.network.gossiped(size_bytes)
    return replicas.network.served(size_bytes, exchange.architecture, replicas.servers)


def straggling_s(replicas: Replicas, sync: str) -> float:
    """The wait for the slowest device that a worker depends on. Under ASP there is none: the rates add up."""
    if sync == "asp":
        return 0
    span = replicas.network.span
    awaited = min(span.ranks, 2 * span.local if span.nodes > 1 else 2) if sync == "gossip" else span.ranks
    steps = STALENESS + 1 if sync == "ssp" else replicas.period(sync)
    lag = replicas.step.pricing.constants.jitter * largest_deviation(awaited, steps)
    slowest_s = replicas.step.phases_s["passes"] * (1 + lag)
    return slowest_s - replicas.mean_passes_s
