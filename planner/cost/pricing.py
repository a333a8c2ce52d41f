"""The inputs of the cost model, with what has been worked out from them so far."""

from __future__ import annotations

from collections import Counter
from copy import copy
from math import log, sqrt
from typing import Any

from planner.cluster.device import Device
from planner.cluster.spec import Cluster
from planner.cost.constants import Constants, fitted_constants
from planner.cost.layer.kinds import Unit, units_of
from planner.cost.layer.operators import Setting, Shard
from planner.cost.layer.roofline import Kernels, kernels_of
from planner.cost.layer.work import Work, work_of
from planner.cost.memory.model_state import Parameters, State, parameters_of, state_of, uses_autocast
from planner.cost.network.process_groups import Site, sites_on
from planner.cost.software import Software
from planner.model.graph import Model
from planner.plan.job import Job
from planner.plan.layout import Layout


class Pricing:
    """A model, a cluster, a job whose defaults are filled in, and the software that runs it."""

    def __init__(
        self, model: Model, cluster: Cluster, job: Job, software: Software, constants: Constants | None = None
    ) -> None:
        assert job.global_batch and job.precision
        self.model, self.cluster, self.software = model, cluster, software
        self.job = job.model_copy(update={"attention": job.attention or software.attention_on(cluster.device)})
        self.asked_attention = job.attention
        self.constants = constants or fitted_constants()
        self.global_batch, self.seq_len = job.global_batch, job.seq_len or 0
        self.element_bytes = 4 if job.precision == "fp32" else 2
        self.units = units_of(model, job)
        self.unit_counts = Counter(self.units)
        # Under autocast the stream is fp32 if it starts from a table of weights, and not if from a matmul.
        self._from_table = any(op.kind in ("embedding", "add") for op in model.layers[0].body.ops)
        self.placement = sites_on(cluster, self.constants)
        self.collective_launch_s = self.constants.collective_launch_s * cluster.calibration.host_scale
        self.memo: dict[tuple[object, ...], Any] = {}
        self._kernels: dict[int, tuple[Device, Kernels]] = {}

    def moved(self, cluster: Cluster, global_batch: int) -> Pricing:
        """The same job on more, fewer or otherwise wired nodes of the same kind, sharing what is worked out."""
        moved = copy(self)
        moved.cluster, moved.placement, moved.global_batch = cluster, sites_on(cluster, self.constants), global_batch
        moved.job = self.job.model_copy(update={"global_batch": global_batch})
        for placement in (self.placement, moved.placement):  # the memo's keys hold the ids of their sites
            self.memo["keeps", id(placement)] = placement
        return moved

    def sites(self, layout: Layout) -> tuple[Site, ...]:
        return self.placement.of(layout, bool(self.model.experts))

    def kernels(self, device: Device) -> Kernels:
        """One object for equal devices, found by identity because a device's hash is slow."""
        if id(device) not in self._kernels:
            scale = self.cluster.calibration.compute_scale
            equal = next((kernels for other, kernels in self._kernels.values() if other == device), None)
            kernels = equal or kernels_of(device, self.job.precision or "bf16", self.constants, scale)
            self._kernels[id(device)] = device, kernels
        return self._kernels[id(device)][1]

    def straggling(self, layout: Layout) -> float:
        """A synchronous step goes at the pace of its slowest device: the expected largest of so many normal draws."""
        return 1 + self.constants.jitter * sqrt(2 * log(layout.devices))

    def launch_s(self, layout: Layout) -> float:
        constants, software = self.constants, self.software
        launch_s = constants.wrapped_launch_s if software.wrapped_kernels else constants.launch_s
        if software.dtensor and layout.tp > 1 and not self.job.compile:
            launch_s += constants.dtensor_launch_s
        return launch_s * self.cluster.calibration.host_scale

    def tp_of(self, unit: Unit, layout: Layout) -> int:
        return layout.tp if unit.role == "block" or self.software.split_vocabulary else 1

    def cut_bytes(self, elements: float, layout: Layout) -> float:
        """Per rank, of a tensor between two layers with so many elements per sample."""
        ways = layout.cp * (layout.tp if layout.sequence_parallel else 1)
        element_bytes = 4 if self._from_table and uses_autocast(self.software, self.job, layout) else self.element_bytes
        return elements * layout.micro_batch * element_bytes / ways

    def work(self, unit: Unit, device: Device, layout: Layout) -> Work:
        tp = self.tp_of(unit, layout)
        shard = Shard(
            layout.micro_batch,
            tp,
            layout.cp,
            layout.cp_kind == "ring",
            layout.sequence_parallel and tp > 1,
            uses_autocast(self.software, self.job, layout),
            layout.loss if unit.has_loss else "plain",
        )
        key = (unit, self.kernels(device), shard)
        if key not in self.memo:
            self.memo[key] = self._scaled(self._work(unit, device, shard, layout), unit, device)
        work: Work = self.memo[key]
        if not unit.routed_ops:
            return work
        shard = shard._replace(ep=layout.ep, etp=layout.etp)
        if (key, shard) not in self.memo:
            self.memo[key, shard] = work.joined(self._scaled(self._work(unit, device, shard), unit, device))
        with_experts: Work = self.memo[key, shard]
        return with_experts

    def _work(self, unit: Unit, device: Device, shard: Shard, dense_in: Layout | None = None) -> Work:
        """Of the dense operators if their layout is given, and otherwise of the routed ones."""
        setting = Setting(self.kernels(device), self.software, self.job, shard, unit.training, unit.role == "block")
        if dense_in is None:
            return work_of(unit.routed_ops, setting, 0)
        return work_of(unit.dense_ops, setting, self.cut_bytes(unit.input.at(self.seq_len), dense_in))

    def _scaled(self, work: Work, unit: Unit, device: Device) -> Work:
        """A layer that was timed on this device keeps the ratio of that time to the roofline's, at any shape."""
        for timed in unit.body.measured:
            if timed.device == device.name and timed.precision == self.job.precision:
                job = self.job.model_copy(update={"seq_len": timed.seq_len, "adapter": "none"})
                setting = Setting(
                    self.kernels(device), self.software, job, Shard(timed.micro_batch), "trained", unit.role == "block"
                )
                modelled = work_of(unit.body.ops, setting, 0)
                return work.scaled(timed.forward_s / modelled.forward_s, timed.backward_s / modelled.backward_s)
        return work

    def parameters(self, unit: Unit, layout: Layout) -> tuple[Parameters, Parameters]:
        """The dense and the routed ones."""
        key = ("parameters", unit, layout.tp, layout.pp > 1, layout.ep, layout.etp)
        if key not in self.memo:
            self.memo[key] = (
                parameters_of(unit.dense_ops, unit, self.job, self.tp_of(unit, layout), layout.pp > 1),
                parameters_of(unit.routed_ops, unit, self.job, layout.etp, layout.pp > 1, layout.ep),
            )
        counts: tuple[Parameters, Parameters] = self.memo[key]
        return counts

    def state(self, unit: Unit, site: Site, layout: Layout) -> State:
        counts = self.parameters(unit, layout)
        key = (id(counts), id(site), layout.zero, layout.offload, layout.local_weights, layout.compression, layout.sync)
        state: State | None = self.memo.get(key)
        if state is None:
            common = (self.kernels(site.device), self.software, self.job, layout, self.cluster.devices_per_node)
            state = state_of(counts[0], site.dense, *common)
            if unit.routed_ops:
                state = State(*map(sum, zip(state, state_of(counts[1], site.routed, *common), strict=True)))
            self.memo[key] = state
        return state
