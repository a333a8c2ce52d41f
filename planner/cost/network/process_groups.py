"""Where a stage runs: its device, and the groups of ranks that it talks in."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from planner.cluster.device import Device
from planner.cluster.spec import Cluster
from planner.cost.constants import Constants
from planner.cost.network.collectives import buffer_bytes, collective_s, forceable, in_network_available, sm_share
from planner.cost.network.span import Span, send_span, span_of
from planner.plan.layout import DEFAULT_RANK_ORDER, Layout

FORCED_OPS = ("all_reduce", "all_gather", "reduce_scatter")  # the layout has a key for each
BEST = "best"  # in place of an algorithm: the quickest for each call, which bounds any one choice


class Group:
    """The ranks of one communicator. Groups that are placed alike are one object, which remembers its prices."""

    def __init__(self, span: Span, slowdown: float = 1) -> None:
        self.span, self.ranks, self.slowdown = span, span.ranks, slowdown
        self.buffer_bytes = buffer_bytes(span) if span.ranks > 1 else 0.0
        self.sm_share = sm_share(span, "all_gather") if span.ranks > 1 else 0.0
        self._times_s: dict[tuple[str, float, str], float] = {}

    def time_s(self, op: str, size_bytes: float, algorithm: str = "default") -> float:
        if self.ranks == 1 or not size_bytes:
            return 0.0
        key = (op, size_bytes, algorithm)
        if (time_s := self._times_s.get(key)) is None:
            options = self.algorithms(op) if algorithm == BEST else (algorithm,)
            alone_s = min([collective_s(self.span, op, size_bytes, each) for each in options])
            time_s = self._times_s[key] = alone_s * self.slowdown
        return time_s

    def algorithms(self, op: str) -> tuple[str, ...]:
        """Those that a plan can switch on."""
        in_switches = op != "all_gather" and self.span.switch_share <= 1 and in_network_available(self.span)
        return ("default", *forceable(self.span, op), *["in-network"] * in_switches)


class Call(NamedTuple):
    traffic: str
    op: str
    group: Group
    size_bytes: float
    algorithm: str = "default"
    times: float = 1

    @property
    def time_s(self) -> float:
        return self.times * self.group.time_s(self.op, self.size_bytes, self.algorithm)


def algorithm_for(layout: Layout, op: str) -> str:
    return str(getattr(layout, op)) if op in FORCED_OPS else "default"


class Sharing(NamedTuple):
    """The ranks that hold the same weights, as shards × copies."""

    shards: Group
    copies: Group
    local: Group  # the shards within a node


class Site(NamedTuple):
    device: Device
    tensor: Group
    context: Group
    expert: Group
    expert_tensor: Group
    dense: Sharing
    routed: Sharing

    @property
    def groups(self) -> tuple[Group, ...]:
        return (self.tensor, self.context, self.expert, self.expert_tensor, *self.dense[:2], *self.routed[:2])


class Grid(NamedTuple):
    """How stages lie on the ranks. A stage's own ranks are numbered with tp innermost, then cp, then dp."""

    pp: int
    run: int  # consecutive ranks of one stage, and so the distance to the next stage
    runs: int


class Slowdowns(NamedTuple):
    """Of a collective in training, against the same call in a benchmark."""

    nvlink: float
    pcie: float
    rdma: float

    def on(self, span: Span) -> float:
        if span.crosses_network:
            return 1 if span.fabric == "tcp" else self.rdma
        return self.pcie if span.intra in ("pcie", "host") else self.nvlink


class Sites:
    """Places layouts on one cluster."""

    def __init__(self, cluster: Cluster, slowdowns: Slowdowns) -> None:
        self.cluster, self.slowdowns = cluster, slowdowns
        self._groups: dict[Span, Group] = {}
        self._slices: dict[tuple[Grid, int, int], tuple[Group, ...]] = {}
        self._sites: dict[tuple[object, ...], tuple[Site, ...]] = {}
        self._known: dict[tuple[object, ...], Site] = {}
        self._sends: dict[Grid, tuple[Group, ...]] = {}
        self._alone = self._group(span_of(cluster, ((1, 1),)))

    def of(self, layout: Layout, has_experts: bool) -> tuple[Site, ...]:
        """One site per stage; stages that are placed alike share one object."""
        grid, tp, cp, ep, etp = _grid(layout), layout.tp, layout.cp, layout.ep, layout.etp
        key = (grid, tp, cp, layout.shard_size, layout.local_weights, (ep, etp) if has_experts else None)
        if key not in self._sites:
            copies = layout.replicas // layout.shard_size
            dense = self._sharing(grid, layout.shard_size, copies, tp, layout.local_weights)
            routed, experts = [(self._alone,) * grid.pp] * 3, [(self._alone,) * grid.pp] * 2
            if has_experts:  # experts have as many copies as the dense weights, where their replicas allow
                shards = layout.expert_replicas // copies if layout.expert_replicas % copies == 0 else 1
                routed = self._sharing(grid, shards, layout.expert_replicas // shards, ep * etp, layout.local_weights)
                experts = [self._slice(grid, ep, etp), self._slice(grid, etp, 1)]
            columns = zip(self._slice(grid, tp, 1), self._slice(grid, cp, tp), *experts, *dense, *routed, strict=True)
            if self.cluster.groups:
                sites = tuple(self._site(self._slowest_device(grid, stage), row) for stage, row in enumerate(columns))
            else:
                sites = (self._site(self.cluster.device, next(columns)),) * grid.pp
            self._sites[key] = sites
        return self._sites[key]

    def _site(self, device: Device, row: tuple[Group, ...]) -> Site:
        if (key := (id(device), row)) not in self._known:
            self._known[key] = Site(device, row[0], row[1], row[2], row[3], Sharing(*row[4:7]), Sharing(*row[7:]))
        return self._known[key]

    def sends(self, layout: Layout) -> tuple[Group, ...]:
        """From each stage to the next, and from the last to the first."""
        grid = _grid(layout)
        if grid.pp == 1:
            return (self._alone,)
        if grid not in self._sends:
            period = grid.run * grid.pp if grid.runs > 1 else 0
            hops = [(stage * grid.run, grid.run) for stage in range(grid.pp - 1)]
            groups = [self._group(send_span(self.cluster, *hop, period)) for hop in hops]
            back = max(groups, key=lambda group: group.time_s("send_recv", 2**24))  # it crosses all that they cross
            self._sends[grid] = (*groups, back)
        return self._sends[grid]

    def smallest_memory(self, layout: Layout, stage: int) -> tuple[float, float]:
        """GiB of the smallest device of a stage, and of the smallest host."""
        if not self.cluster.groups:
            return self.cluster.device.memory_gib, self.cluster.host_memory_gib
        ranks = self._sample_ranks(_grid(layout), stage)
        memory_gib = min(self.cluster.device_at(rank).memory_gib for rank in ranks)
        return memory_gib, min(map(self.cluster.host_memory_at, ranks))

    def _slowest_device(self, grid: Grid, stage: int) -> Device:
        if not self.cluster.groups:
            return self.cluster.device
        return min(map(self.cluster.device_at, self._sample_ranks(grid, stage)), key=lambda each: each.fp16_tflops)

    def _sample_ranks(self, grid: Grid, stage: int) -> list[int]:
        """The stage's first rank in each group of nodes."""
        ranks, start, period = [stage * grid.run], 0, grid.run * grid.pp
        for group in self.cluster.groups:
            offset = (start - stage * grid.run) % period
            rank = start if offset < grid.run else start + period - offset
            start += group.nodes * self.cluster.devices_per_node
            if rank < min(start, period * grid.runs):
                ranks.append(rank)
        return ranks

    def _sharing(self, grid: Grid, shards: int, copies: int, stride: int, local: bool) -> list[tuple[Group, ...]]:
        within_node = min(shards, max(1, self.cluster.devices_per_node // stride)) if local else 1
        slices = ((shards, stride), (copies, stride * shards), (within_node, stride))
        return [self._slice(grid, *each) for each in slices]

    def _slice(self, grid: Grid, size: int, stride: int) -> tuple[Group, ...]:
        """Per stage, the group of every `stride`-th of its own ranks."""
        if size == 1:
            return (self._alone,) * grid.pp
        key = (grid, size, stride)
        if key not in self._slices:
            inside = min(size, max(1, grid.run // stride))
            inside = inside if size % inside == 0 else 1
            nested = ((inside, stride), (size // inside, stride * inside * grid.pp))
            axes = ((size, stride),) if inside == size else tuple(axis for axis in nested if axis[0] > 1)
            extent = grid.run * (1 + grid.pp * (grid.runs - 1))
            firsts = range(0, grid.pp * grid.run, grid.run) if self.cluster.groups else (0,)
            groups = tuple(self._group(span_of(self.cluster, axes, first, extent)) for first in firsts)
            self._slices[key] = groups * (grid.pp // len(groups))
        return self._slices[key]

    def _group(self, span: Span) -> Group:
        return self._groups.get(span) or self._groups.setdefault(span, _shared_group(span, self.slowdowns.on(span)))


def _grid(layout: Layout) -> Grid:
    if layout.rank_order == DEFAULT_RANK_ORDER or layout.pp == 1:
        return Grid(layout.pp, layout.tp * layout.cp * layout.dp, 1)
    return Grid(layout.pp, layout.tp * layout.cp, layout.dp)


def sites_on(cluster: Cluster, constants: Constants) -> Sites:
    return _sites_on(cluster, Slowdowns(constants.nvlink_slowdown, constants.pcie_slowdown, constants.rdma_slowdown))


_shared_group = lru_cache(maxsize=2**14)(Group)  # between clusters, so that what was priced on one serves the next
_sites_on = lru_cache(maxsize=128)(Sites)
