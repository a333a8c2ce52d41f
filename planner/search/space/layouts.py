"""The layouts that a trainer can run, decided a few keys at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import product
from math import isqrt
from typing import Any

from planner.cluster.topology import levels
from planner.cost.pricing import Pricing
from planner.plan.keys import choices
from planner.plan.layout import DEFAULT_RANK_ORDER, Layout
from planner.plan.lossy import usual_period
from planner.plan.rules import idle_keys
from planner.plan.schedules import SCHEDULES
from planner.targets.target import PartialLayout, Target

Keys = dict[str, Any]

# Unless a key is pinned, or nothing fits without more:
MOST_STAGES = 64
MOST_CHUNKS = 256
MOST_VIRTUAL_STAGES = 16
LEAST_OFFLOADED_BYTES = 2 * 2**30  # of state per device: freeing less is within the error of the memory model
BYTES_PER_PARAMETER = 16  # of that state
FEW_EXPERTS = 16  # with more, ep alone spreads them thinly enough, and they are too narrow to split
LEAST_CONTEXT_TOKENS = 1024  # per rank; below that, attention is too short to hide its traffic or to fill the device

# The keys that change a layer's kernels and what they wait for, beside the degrees.
SWITCHES = ("sequence_parallel", "overlap_tp", "overlap_experts", "dispatcher", "loss")
# The degree that must be above 1 for a key to have any effect.
_NEEDS = {
    "cp_kind": "cp", "rank_order": "pp", "schedule": "pp", "sequence_parallel": "tp", "overlap_tp": "tp",
    "overlap_experts": "ep", "dispatcher": "ep",
}  # fmt: skip


@cache
def divisors(count: int) -> tuple[int, ...]:
    small = [each for each in range(1, isqrt(count) + 1) if count % each == 0]
    return tuple(sorted({*small, *(count // each for each in small)}))


def thinned(counts: Iterable[int], ratio: float) -> list[int]:
    """The first of these, and each that is at least `ratio` away from the last one kept."""
    kept: list[int] = []
    for count in counts:
        if not kept or max(count / kept[-1], kept[-1] / count) >= ratio:
            kept.append(count)
    return kept


class Space:
    """The legal layouts of one job under one trainer. `wide` lifts the limits above, and tries every degree."""

    def __init__(self, pricing: Pricing, target: Target, fix: Keys, *, wide: bool = False) -> None:
        self.pricing = pricing
        self.target = target
        self.fix = fix
        self.wide = wide
        self.model = pricing.model
        self.cluster = pricing.cluster
        self.job = pricing.job.model_copy(update={"attention": pricing.asked_attention})
        self.root = PartialLayout.empty(target)
        self.tiers = levels(self.cluster)

    def decided(self, partial: PartialLayout, keys: Keys) -> PartialLayout | None:
        """The partial layout with these keys too; None if a rule refuses it."""
        return partial.decided(keys, self.model, self.cluster, self.job)

    def each(self, partial: PartialLayout, **options: Sequence[Any]) -> Iterator[PartialLayout]:
        """The legal ones among all combinations."""
        combinations = (dict(zip(options, values, strict=True)) for values in product(*options.values()))
        return filter(None, (self.decided(partial, keys) for keys in combinations))

    def keeps_pins(self, layout: Layout) -> bool:
        """Whether every pinned key has a value that it is pinned to, or has no effect."""
        free = self.fix.keys() - idle_keys(self.model, layout).keys() - {"split"}
        return all(getattr(layout, key) in (choices(self.fix, key) or ()) for key in free)

    def counts(self, key: str, possible: Sequence[int], usual: Iterable[int] | None = None) -> list[int]:
        """The pinned values that are possible, or else the usual ones."""
        if (pins := choices(self.fix, key)) is not None:
            return [count for count in possible if count in pins]
        return list(possible if usual is None or self.wide else usual)

    def named(self, key: str, keys: Keys | None = None) -> list[Any]:
        """Values of a named key. One that has no effect beside these `keys` keeps its default."""
        pins, default = choices(self.fix, key), getattr(Layout, key)
        if keys is not None and keys.get(degree := _NEEDS[key], 1) == 1:
            return [default] if pins is None or default in pins or self.fix.get(degree) == 1 else []
        if pins is None:
            return list(self.target.offers.get(key, (default,)))
        return [value for value in self.target.values(key) if value in pins]

    def tensor_degrees(self, root: PartialLayout) -> Iterator[PartialLayout]:
        """The legal values of tp. There are none if a pinned key that only the leaves decide can never hold."""
        reductions = [kind for kind in self.named("in_network") if kind == "none" or self.cluster.in_network_groups]
        priorities = self.named("priority") and self.named("priority_streams")
        possible = divisors(self.cluster.devices) if reductions and priorities else ()
        return self.each(root, tp=self.counts("tp", possible))

    def context_degrees(self, partial: PartialLayout) -> Iterator[PartialLayout]:
        possible = divisors(self.cluster.devices // partial.keys["tp"]) if self.model.attentions else (1,)
        usual = (cp for cp in possible if cp == 1 or self.pricing.seq_len >= cp * LEAST_CONTEXT_TOKENS)
        for cp in self.counts("cp", possible, usual):
            yield from self.each(partial, cp=[cp], cp_kind=self.named("cp_kind", {"cp": cp}))

    def pipeline_degrees(self, partial: PartialLayout) -> Iterator[PartialLayout]:
        left = self.cluster.devices // (partial.keys["tp"] * partial.keys["cp"])
        possible = [
            pp for pp in divisors(left) if pp <= self.model.blocks + 2 and self.pricing.global_batch % (left // pp) == 0
        ]
        for pp in self.counts("pp", possible, (pp for pp in possible if pp <= MOST_STAGES)):
            yield from self.each(partial, pp=[pp], dp=self.counts("dp", [left // pp]))

    def expert_degrees(self, partial: PartialLayout) -> Iterator[PartialLayout]:
        if not self.model.experts:
            yield from self.each(partial, ep=self.counts("ep", [1]), etp=[1])
            return
        stage = self.cluster.devices // partial.keys["pp"]
        for etp in self.counts("etp", divisors(stage), dict.fromkeys((1, partial.keys["tp"]))):
            possible = [ep for ep in divisors(stage // etp) if self.model.experts % ep == 0]
            usual = possible if etp == 1 or self.model.experts <= FEW_EXPERTS or "etp" in self.fix else [1]
            yield from self.each(partial, ep=self.counts("ep", possible, usual), etp=[etp])

    def sharding_kinds(self, mesh: PartialLayout) -> Iterator[PartialLayout]:
        """With one replica there is nothing to shard, but a trainer's sharded mode still keeps its state otherwise."""
        zeros = sorted(self.named("zero"))
        if self.pricing.software.sharding == "fsdp" and {2, 3} <= set(zeros):
            if mesh.keys["pp"] > 1:  # weights stay gathered either way
                zeros.remove(3)
            elif self.target.per_layer == "free":  # each layer chooses
                zeros.remove(2)
        lossy = {key: self._allowed(key) for key in ("compression", "sync")}
        offloads = self.named("offload")
        state_bytes = BYTES_PER_PARAMETER * self.model.parameters / self.cluster.devices
        if state_bytes < LEAST_OFFLOADED_BYTES and "offload" not in self.fix and not self.wide:
            offloads = [kind for kind in offloads if kind in ("none", "activations")]
        for partial in self.each(mesh, zero=zeros, offload=offloads, **lossy):
            usual = usual_period(partial.keys["sync"])  # a longer period is always faster, so it is never searched
            periods = [each for each in choices(self.fix, "sync_period") or [usual] if each != 1]
            yield from self.each(partial, sync_period=periods if usual > 1 else [1])

    def _allowed(self, key: str) -> list[str]:
        default = getattr(Layout, key)
        return [value for value in self.named(key) if value == default or value in self.job.allow]

    def shardings(self, partial: PartialLayout) -> Iterator[PartialLayout]:
        """Shard sizes and rank orders. Gradients overlap wherever the trainer can overlap them."""
        keys = partial.keys
        inner = keys["tp"] * keys["cp"]
        orders = self.named("rank_order", keys)
        reorders = self.tiers or 2 * inner <= self.cluster.domain_devices < self.cluster.devices
        unlike = (
            bool(self.cluster.groups) and len(self.cluster.device_kinds) > 1
        )  # every stage would wait for the slowest device
        if len(orders) > 1 and (keys["dp"] == 1 or unlike or not reorders):
            orders = [DEFAULT_RANK_ORDER]
        options = {"shard_size": self._shard_sizes(keys), "local_weights": self.named("local_weights")}
        for placed in self.each(partial, rank_order=orders, **options):
            overlaps = self.named("overlap_grads") or [True] * (keys["dp"] * keys["cp"] == 1)
            if first := next(self.each(placed, overlap_grads=overlaps), None):
                yield first

    def _shard_sizes(self, keys: Keys) -> list[int]:
        """All replicas, or those in one NVLink domain, leaf, pod or site, and some sizes between."""
        if not keys["zero"]:
            return self.counts("shard_size", [1])
        tp, replicas = keys["tp"], keys["dp"] * keys["cp"]
        possible = divisors(replicas)[::-1]
        blocks = [self.cluster.nvlink_domain or 0, self.cluster.domain_devices]
        blocks += [tier.blocks.size for tier in self.tiers]
        aligned = {next((size for size in possible if size * tp <= block), 1) for block in blocks}
        wider = [size for size in possible if size * tp >= self.cluster.domain_devices]
        if self.job.adapter != "none":  # frozen weights are small enough for a few ranks to hold
            wider = [size for size in possible if size > 1]
        each_pass = keys["zero"] > 1 and (keys["pp"] == 1 or self.pricing.software.sharding == "zero")
        usual = {replicas, *(aligned - {1}), *thinned(wider, 2 if each_pass else 16)}
        return self.counts("shard_size", possible, sorted(usual, reverse=True))

    def micro_batches(self, partial: PartialLayout) -> Iterator[PartialLayout]:
        possible = divisors(self.pricing.global_batch // partial.keys["dp"])
        usual = sorted({*thinned(possible, 1.2), possible[-1]})
        return self.each(partial, micro_batch=self.counts("micro_batch", possible, usual))

    def switches(self, partial: PartialLayout) -> Iterator[PartialLayout]:
        """The keys that change a layer's kernels and what they wait for. Tensor traffic overlaps wherever it can."""
        options = {key: self.named(key, partial.keys) for key in ("overlap_experts", "dispatcher")}
        for each in self.each(partial, sequence_parallel=self.named("sequence_parallel", partial.keys), **options):
            overlaps = list(self.each(each, overlap_tp=sorted(self.named("overlap_tp", partial.keys), reverse=True)))
            for overlap in overlaps if self.wide else overlaps[:1]:
                yield from self.each(overlap, loss=self.named("loss"))

    def schedules(self, partial: PartialLayout) -> Iterator[PartialLayout]:
        """The legal numbers of chunks a rank, each with its legal schedules."""
        pp = partial.keys["pp"]
        splits = choices(self.fix, "split")
        possible = range(1, (self.model.blocks + 2) // pp + 1 if pp > 1 else 2)
        if splits and all(splits):
            chunks = {str(split).count("/") + 1 for split in splits}
            counts = self.counts("virtual_stages", [count for count in possible if count * pp in chunks])
        else:
            counts = self.counts("virtual_stages", possible, self._usual_virtual_stages(pp))
        names = self.named("schedule", partial.keys)
        for count in counts:
            taking = [name for name in names if count in SCHEDULES[name].virtual_stages]
            legal = {
                each.keys["schedule"]: each for each in self.each(partial, virtual_stages=[count], schedule=taking)
            }
            yield from (each for name, each in legal.items() if SCHEDULES[name].only_instead_of not in legal)

    def _usual_virtual_stages(self, pp: int) -> list[int]:
        """Up to four, and beyond that the powers of two and those that share the blocks out most evenly."""
        blocks = self.model.blocks
        most = min((blocks + 2) // pp, MOST_VIRTUAL_STAGES, max(1, MOST_CHUNKS // pp)) if pp > 1 else 1
        even = {(blocks + ends) // (pp * size) for ends in (0, 2) for size in range(1, 9)}
        return [count for count in range(1, most + 1) if count <= 4 or count in even or count.bit_count() == 1]
