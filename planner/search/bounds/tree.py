"""The space as a tree. Each level decides a few keys, and each node bounds the step time of all below it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple, TypeVar

from planner.cost.layer.layer_cost import overlapped_s
from planner.cost.memory import overhead
from planner.cost.pipeline.p2p import bookkeeping_s, fill_share, send_call
from planner.cost.pipeline.schedules import Shape
from planner.plan.layout import Layout
from planner.plan.split import balanced_blocks
from planner.search.bounds.relaxation import Flow, Frame, Pipeline, bound_s, flow_of
from planner.search.bounds.tables import Passing, Sharding, Totals, floor, scaled
from planner.search.partition.chunk_sizes import Chain
from planner.search.space.layer_strategies import schemes_of
from planner.search.space.layouts import Keys, Space
from planner.targets.target import PartialLayout

HUGE_BATCH = 2**24  # a micro-batch whose fixed costs vanish: no smaller one is quicker per sample
T = TypeVar("T")


class Node(NamedTuple):
    bound_s: float
    partial: PartialLayout
    children: Callable[[], Iterable[Node]] | None  # a leaf has every key but those that the ILP chooses


class Branch(NamedTuple):
    """What is known below a mesh with one kind of sharding."""

    frame: Frame
    shardings: list[tuple[Keys, Sharding]]
    least: Sharding


class Known:
    """What the searches over one space have in common."""

    def __init__(self, space: Space) -> None:
        self.space, self.totals, self.chain = space, Totals(space.pricing), Chain(space.pricing)
        self._memo: dict[tuple[object, ...], Any] = {}

    def once(self, key: tuple[object, ...], compute: Callable[[], T]) -> T:
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]  # type: ignore[no-any-return]

    def children(
        self, level: Callable[[PartialLayout], Iterable[PartialLayout]], partial: PartialLayout
    ) -> list[PartialLayout]:
        return self.once((level.__name__, *partial.keys.values()), lambda: list(level(partial)))

    def only(self, partial: PartialLayout, *names: str) -> PartialLayout:
        """The partial layout less all other keys, so that what follows from these is worked out once."""
        return PartialLayout({name: partial.keys[name] for name in names if name in partial.keys}, partial.waiting)

    def per_sample(self, partial: PartialLayout) -> Passing:
        degrees = ("tp", "cp", "cp_kind", "ep", "etp")
        shape = self.only(partial, *degrees, "pp") if self.space.cluster.groups else self.only(partial, *degrees)

        def compute() -> Passing:
            keys = {"cp": 1, "cp_kind": "ring", "ep": 1, "etp": 1} | shape.keys
            partials = self.space.switches(PartialLayout(shape.keys, self.space.root.waiting))
            tables = [self.totals.passing(keys | each.keys | {"micro_batch": HUGE_BATCH}) for each in partials]
            return scaled(floor(tables), 1 / HUGE_BATCH) if tables else ()

        return self.once(("per sample", *shape.keys.items()), compute)

    def shardings(self, kind: PartialLayout, room_bytes: float) -> list[tuple[Keys, Sharding]]:
        """Those whose state fits the stages' room. Fewer shards only hold more, so none is tried once one fails."""
        fitting, too_few = [], 0
        for each in self.children(self.space.shardings, kind):
            if each.keys["shard_size"] > too_few:
                table = self.once(("table", *each.keys.values()), functools.partial(self.totals.sharding, each.keys))
                if table[1].resident_bytes < room_bytes and table[1].host_fill <= 1:
                    fitting.append((each.keys, table))
                elif not each.keys["local_weights"]:
                    too_few = each.keys["shard_size"]
        return fitting

    def schedules(self, partial: PartialLayout) -> list[tuple[Keys, Flow]]:
        pp, count = partial.keys["pp"], self.micro_batches(partial.keys)

        def compute() -> list[tuple[Keys, Flow]]:
            unasked = PartialLayout.empty(self.space.target, first_key="pp")
            sizes = unasked._replace(keys=self.only(partial, "dp", "pp", "micro_batch").keys)
            chosen = [self.only(each, "virtual_stages", "schedule").keys for each in self.space.schedules(sizes)]
            return [(keys, flow_of(Shape(keys["schedule"], pp, keys["virtual_stages"], count))) for keys in chosen]

        return self.once(("schedules", pp, count), compute)

    def best_flow(self, partial: PartialLayout) -> Flow | None:
        def compute() -> Flow | None:
            flows = [flow for _, flow in self.schedules(partial)]
            return Flow._make(map(min, flows[0], *flows)) if flows else None

        return self.once(("flow", partial.keys["pp"], self.micro_batches(partial.keys)), compute)

    def fewest_blocks(self, layout: Layout, rounds: int, *, uniform: bool) -> tuple[int, int]:
        """Of the common blocks, on any inner rank and on any rank at all."""

        def compute() -> tuple[int, int]:
            blocks, pp = len(self.chain.blocks), layout.pp
            sizes = self.chain.sizes(self.space.target, replace(layout, virtual_stages=rounds))
            fewest = balanced_blocks(blocks, pp, rounds) if uniform else [size.start for size in sizes]
            rare = blocks - sum(self.totals.common.values())
            ranks = [0 if "split" in self.space.fix else max(0, sum(fewest[rank::pp]) - rare) for rank in range(pp)]
            return min(ranks[1:-1], default=0), min(ranks)

        return self.once(("fewest", layout.pp, rounds, layout.rank_order, uniform), compute)

    def micro_batches(self, keys: Keys) -> int:
        return int(self.space.pricing.global_batch // (keys["dp"] * keys["micro_batch"]))


class Tree:
    """For one memory margin. `uniform` keeps to one strategy for all layers."""

    def __init__(self, known: Known, margin: float, *, uniform: bool) -> None:
        self.known, self.space, self.pricing = known, known.space, known.space.pricing
        self.margin, self.uniform = margin, uniform
        self._devices = self.pricing.cluster.device_kinds
        self._rooms_bytes: dict[int, list[float]] = {}
        self.straggling = self.pricing.straggling(Layout(dp=self.pricing.cluster.devices))

    def roots(self) -> Iterator[Node]:
        for partial in self.space.tensor_degrees():
            yield Node(self._spread_s(partial), partial, functools.partial(self._contexts, partial))

    def _spread_s(self, partial: PartialLayout) -> float:
        """The work, spread over all devices with nothing lost. Mixed hardware has no pace until it has stages."""
        keys, cluster = partial.keys, self.pricing.cluster
        if cluster.groups and "pp" not in keys:
            return 0
        if not (table := self.known.per_sample(partial)):
            return inf if "ep" in keys else 0
        ranks = keys["tp"] * keys.get("cp", 1)
        return float(table[0].time_s * ranks * self.pricing.global_batch / cluster.devices * self.straggling)

    def _contexts(self, parent: PartialLayout) -> Iterator[Node]:
        for partial in self.known.children(self.space.context_degrees, parent):
            yield Node(self._spread_s(partial), partial, functools.partial(self._pipelines, partial))

    def _pipelines(self, parent: PartialLayout) -> Iterator[Node]:
        for partial in self.known.children(self.space.pipeline_degrees, parent):
            yield Node(
                self._spread_s(partial) * self._stretch(partial.keys),
                partial,
                functools.partial(self._experts, partial),
            )

    def _stretch(self, keys: Keys) -> float:
        """By the smallest bubble: that of the smallest micro-batches in the most chunks."""
        pp, names = keys["pp"], self.space.named("schedule")
        if "zero-bubble" in names:
            return 1
        rounds = (self.pricing.model.blocks + 2) // pp if "interleaved" in names else 1
        count = self.pricing.global_batch // keys["dp"]
        return float(1 + flow_of(Shape("1f1b", pp, 1, count)).bubble * pp / (count * rounds))

    def _experts(self, parent: PartialLayout) -> Iterator[Node]:
        for partial in self.known.children(self.space.expert_degrees, parent):
            yield Node(
                self._spread_s(partial) * self._stretch(partial.keys),
                partial,
                functools.partial(self._batches, partial),
            )

    def _batches(self, mesh: PartialLayout) -> Iterator[Node]:
        known, per_sample = self.known, self.known.per_sample(mesh)
        for kind in known.children(self.space.sharding_kinds, mesh):
            if not (branch := self._branch(kind)):
                continue
            for partial in known.children(self.space.micro_batches, kind):
                if flow := known.best_flow(partial):
                    table = scaled(per_sample, partial.keys["micro_batch"])
                    least_s = bound_s(branch.frame, known.micro_batches(partial.keys), table, branch.least, flow)
                    yield Node(least_s, partial, functools.partial(self._switches, partial, branch, flow))

    def _branch(self, kind: PartialLayout) -> Branch | None:
        pricing, pp = self.pricing, kind.keys["pp"]
        if pp not in self._rooms_bytes:
            layout = Layout(dp=pricing.cluster.devices // pp, pp=pp)
            self._rooms_bytes[pp] = [overhead.capacity_bytes(pricing, layout, r) * (1 - self.margin) for r in range(pp)]
        shardings = self.known.shardings(kind, sum(self._rooms_bytes[pp]))
        schemes = list(schemes_of(self.space, kind, uniform=self.uniform)) if shardings else []
        if not schemes:
            return None
        mixed = [each for s in schemes if s.leading or len(s.options) > 1 for each in (*s.options, s.leading) if each]
        strategies = {scheme.options[0]: False for scheme in schemes} | dict.fromkeys(mixed, True)
        frame = Frame(
            sum(self.known.totals.common.values()),
            self._rooms_bytes[pp],
            overhead.swelling(pricing),
            self.straggling,
            bookkeeping_s(pricing),
            pricing.constants.step_s * pricing.cluster.calibration.host_scale,
            1e9 * pricing.constants.host_link * max(device.host_gb_s for device in self._devices),
            tuple(strategies.items()),
            self.known.totals.slow_stages(kind.keys) if len(self._devices) > 1 else 0,
        )
        least = floor([table for _, table in shardings])
        return Branch(frame, shardings, (least[0], least[1]))

    def _switches(self, parent: PartialLayout, branch: Branch, flow: Flow) -> Iterator[Node]:
        count = self.known.micro_batches(parent.keys)
        for partial, table in self.known.once(
            ("switches", *parent.keys.values()), functools.partial(self._undominated, parent)
        ):
            least_s = bound_s(branch.frame, count, table, branch.least, flow)
            yield Node(least_s, partial, functools.partial(self._shardings, partial, branch, table, flow))

    def _undominated(self, parent: PartialLayout) -> list[tuple[PartialLayout, Passing]]:
        """Sequence parallelism and the loss cost nothing beyond their tables, so a worse table need not be tried."""
        kept: list[tuple[PartialLayout, Passing]] = []
        for partial in self.space.switches(parent):
            table = self.known.totals.passing(partial.keys)
            rivals = (other for rival, other in kept if all(rival.keys[k] == partial.keys[k] for k in _BUFFERED))
            if not any(all(map(_no_worse, other, table)) for other in rivals):
                kept.append((partial, table))
        return kept

    def _shardings(self, parent: PartialLayout, branch: Branch, table: Passing, flow: Flow) -> Iterator[Node]:
        count = self.known.micro_batches(parent.keys)
        for keys, sharding in branch.shardings:
            least_s = bound_s(branch.frame, count, table, sharding, flow)
            partial = PartialLayout(parent.keys | keys, parent.waiting)
            yield Node(least_s, partial, functools.partial(self._schedules, partial, branch.frame, table, sharding))

    def _schedules(self, parent: PartialLayout, frame: Frame, table: Passing, sharding: Sharding) -> Iterator[Node]:
        count, layout = self.known.micro_batches(parent.keys), Layout(**parent.keys)
        hops_s = self._hops_s(layout) if layout.pp > 1 else []
        for keys, flow in self.known.schedules(parent):
            shape = Shape(keys["schedule"], layout.pp, keys["virtual_stages"], count)
            pipeline = self._pipeline(shape, layout, hops_s, table, frame) if hops_s else None
            least_s = bound_s(frame, count, table, sharding, flow, pipeline)
            yield Node(least_s, PartialLayout(parent.keys | keys, parent.waiting), None)

    def _hops_s(self, layout: Layout) -> list[float]:
        """A send from each stage to the next."""
        pricing, links = self.pricing, self.pricing.placement.sends(layout)
        hops = {link: hop for hop, link in enumerate(links)}
        times_s = {
            link: send_call(pricing, layout, hop, self.known.chain.least_cut).time_s for link, hop in hops.items()
        }
        return [times_s[link] * pricing.constants.send_slowdown for link in links]

    def _pipeline(self, shape: Shape, layout: Layout, hops_s: list[float], table: Passing, frame: Frame) -> Pipeline:
        pp, rounds = shape.stages, shape.rounds
        if rounds > 1 and self.pricing.software.overlap_sends:
            cover_s = table[0].forward_s / (rounds * pp) * table[0].slow_block_s / table[0].block_s
            waits_s = {hop_s: overlapped_s(hop_s, cover_s, fill_share(shape)) for hop_s in set(hops_s)}
            hops_s = [waits_s[hop_s] for hop_s in hops_s]
        fewest = self.known.fewest_blocks(layout, rounds, uniform=self.uniform)
        mean_s = 2 * (rounds * sum(hops_s) - hops_s[-1]) / pp
        return Pipeline(shape, mean_s, rounds * max(hops_s[:-1]), *fewest)


_BUFFERED = ("overlap_tp", "overlap_experts", "dispatcher")  # these take memory outside the layers


def _no_worse(one: Any, other: Any) -> bool:
    return all(
        getattr(one, name) <= getattr(other, name) for name in ("time_s", "held_bytes", "end_bytes", "working_bytes")
    )
