"""`planner compare`: the ways to exchange a data-parallel job's gradients, side by side."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Annotated, Literal

from pydantic import Field

from planner.cluster.load import assumptions
from planner.cluster.spec import Cluster
from planner.cost.constants import fitted_constants
from planner.cost.data_parallel.architectures import ReplicaNetwork
from planner.cost.data_parallel.compression import STATE_BYTES
from planner.cost.data_parallel.tensor_exchange import ExchangeCost, Replicas, exchange_cost
from planner.cost.memory.overhead import GIB
from planner.cost.network.collectives import bus_factor
from planner.cost.pricing import Pricing
from planner.cost.software import software_named
from planner.cost.step import Step, price
from planner.errors import PlannerError
from planner.plan.activations import Recompute
from planner.plan.keys import refusal
from planner.plan.layout import Layout
from planner.plan.lossy import LOSSY, PERIODIC
from planner.plan.rules import shape_objections
from planner.plan.split import implied_assignment
from planner.search.refine.buckets import merged_buckets
from planner.search.space.layouts import divisors
from planner.targets.registry import TARGETS, objections
from planner.targets.target import Case
from planner.workflows.compare.methods import MERGED, METHODS, Dimension, Keys, Method
from planner.workflows.inputs.resolve import Inputs
from planner.workflows.planning.estimate import with_dividing_batch

PINNABLE = ("micro_batch", "recompute", "bucket_mib", "sync_period")
SPEEDS_GBPS = (0.1, 0.4, 1, 2.5, 10, 25, 50, 100, 200, 400, 800, 1600)
PAYS = 0.01  # of the step: a smaller gain is none

Pays = Literal["always", "never", "below", "above"]


@dataclass(frozen=True)
class Ranked:
    name: str
    dimension: Dimension
    lossless: bool
    step_time_s: float
    scaling_efficiency: Annotated[float, Field(description="one device's step alone, over this one")]
    samples_per_s: float
    sent_bytes: Annotated[float, Field(description="by one device in the mean step")]
    exposed_s: Annotated[float, Field(description="what traffic adds to one device's step")]
    coding_s: Annotated[float, Field(description="what compression adds")]
    stragglers_s: Annotated[float, Field(description="what waiting for the slowest device adds")]
    peak_memory_gib: Annotated[float, Field(description="with error feedback's residual")]
    fits: bool
    against: Annotated[str | None, Field(description="the method that `pays` compares it with")]
    pays: Annotated[Pays | None, Field(description="where it gains 1%, from 0.1 to 1,600 Gb/s; null on one node")]
    threshold_gbps: Annotated[float | None, Field(description="the link speed of `below` and `above`")]
    targets: Annotated[list[str], Field(description="the trainers that can launch it for this job")]
    fix: Annotated[Keys | None, Field(description="the layout keys for that")]
    break_even_step_ratio: Annotated[float | None, Field(description="if lossy: the best lossless step over its own")]
    convergence: Annotated[str | None, Field(description="if lossy: what its sources show")]


@dataclass(frozen=True)
class Comparison:
    model: str
    devices: int
    nodes: int
    servers: Annotated[int, Field(description="extra machines for parameter servers")]
    jitter: Annotated[float, Field(description="the deviation of one device's step, as a share of it")]
    global_batch: int
    micro_batch: int
    recompute: str
    single_device_step_time_s: Annotated[float, Field(description="one device's step alone")]
    gradient_bytes: Annotated[float, Field(description="in fp32")]
    model_intensity: Annotated[float, Field(description="multiply-adds per sample and trained parameter")]
    communication_to_computation: Annotated[float, Field(description="1 / (model_intensity × samples per device)")]
    communication_to_computation_time: Annotated[float, Field(description="all gradients' all-reduce over the passes")]
    limiting_link: Annotated[str, Field(description="the link that paces that all-reduce")]
    varied_link: Annotated[str | None, Field(description="the cluster key that `pays` varies")]
    methods: Annotated[list[Ranked], Field(description="the fastest first")]
    notes: list[str]


@dataclass(frozen=True)
class Setup:
    """One job on one network."""

    replicas: Replicas

    @cached_property
    def _sharded_pricing(self) -> Pricing:
        pricing = self.replicas.step.pricing
        return Pricing(pricing.model, pricing.cluster, pricing.job, software_named("deepspeed"), pricing.constants)

    def keys(self, method: Method) -> Keys:
        """The layout keys that switch the method on for this job."""
        keys = dict(method.keys or {})
        if keys.get("buckets") == MERGED:
            keys["buckets"] = merged_buckets(self.replicas)
        if method.name in PERIODIC:
            keys["sync_period"] = self.replicas.period(method.name)
        takes_own_buckets = keys.keys() & {"zero", "sync", "buckets", "bucket_mib"}
        if (bucket_mib := self.replicas.step.layout.bucket_mib) and not takes_own_buckets:
            keys["bucket_mib"] = bucket_mib
        return keys

    def step(self, method: Method) -> Step:
        """The method's layout as `estimate` prices it: under DeepSpeed if it shards, and otherwise under DDP."""
        keys = self.keys(method)
        plain = self.replicas.step.layout
        common: Keys = {"shard_size": plain.dp if keys.get("zero") else 1, "sync_period": 1, "bucket_mib": 0}
        pricing = self._sharded_pricing if keys.get("zero") else self.replicas.step.pricing
        return _step(pricing, replace(plain, **common | keys))

    def cost(self, method: Method) -> ExchangeCost:
        if method.exchange:
            return exchange_cost(self.replicas, method.exchange)
        step = self.step(method)
        causes_s = step.causes_s()
        calls = step.calls(step.stages[0])
        coding_s = step.stages[0].traffic.coding_s
        slow_devices_s = self.replicas.step.phases_s["passes"] - self.replicas.mean_passes_s
        return ExchangeCost(
            step_time_s=step.time_s,
            exposed_s=causes_s.get("weights", 0) + causes_s.get("gradients", 0) - coding_s,
            coding_s=coding_s,
            stragglers_s=step.phases_s["stragglers"] + slow_devices_s,
            sent_bytes=sum(call.times * call.size_bytes * bus_factor(call.op, call.group.ranks) for call in calls),
        )


def _step(pricing: Pricing, layout: Layout) -> Step:
    return price(pricing, implied_assignment(pricing.model, layout))


def replicas_of(inputs: Inputs, servers: int | None = None, jitter: float | None = None) -> Replicas:
    """The largest micro-batch that fits, with recomputation only if none does without; failing that, under ZeRO-3."""
    cluster, saved = inputs.cluster, inputs.plan.job.fix if inputs.plan else {}
    implied = vars(Layout(dp=cluster.devices))  # a pin that says so, or that came with a plan, asks for nothing
    pins = {key: value for key, value in inputs.job.fix.items() if value != saved.get(key)}
    fix: Keys = {key: value for key, value in pins.items() if key in PINNABLE or value != implied[key]}
    if cluster.devices == 1:
        raise PlannerError("bad_usage", "One device has nobody to exchange gradients with.", "Use two or more.")
    for key, value in fix.items():
        if key not in PINNABLE or isinstance(value, list) or value == "mixed":
            message = f"compare is for pure data parallelism, and cannot pin {key} to {value}."
            raise PlannerError("bad_usage", message, f"Pin only {', '.join(PINNABLE)}, each to one value.")
    plain = Layout(dp=cluster.devices, **fix)
    if reason := next(shape_objections(inputs.model, cluster.devices, inputs.global_batch, plain), None):
        raise refusal(reason)
    constants = fitted_constants() if jitter is None else replace(fitted_constants(), jitter=jitter)
    pricing = Pricing(inputs.model, cluster, inputs.job, software_named("pytorch"), constants)
    sizes = [plain.micro_batch] if "micro_batch" in fix else divisors(inputs.global_batch // cluster.devices)[::-1]
    kinds: list[Recompute] = [fix["recompute"]] if "recompute" in fix else ["none", "full"]
    layouts = [replace(plain, micro_batch=size, recompute=kind) for kind in kinds for size in sizes]
    sharded = Pricing(inputs.model, cluster, inputs.job, software_named("deepspeed"))
    fitting = chain(
        (each for each in layouts if _step(pricing, each).fits()),
        (each for each in layouts if _step(sharded, replace(each, zero=3, shard_size=each.dp)).fits()),
    )
    step = _step(pricing, next(fitting, layouts[-1]))
    network = ReplicaNetwork(pricing)
    replicas = Replicas(step, network, servers or network.span.nodes)
    if not replicas.tensors:
        raise PlannerError("bad_value", "The job trains no parameters.", "Freeze fewer layers.")
    return replicas


def compare(inputs: Inputs, servers: int | None = None, jitter: float | None = None) -> Comparison:
    """`servers` is by default one for each node, and `jitter` the cost model's own."""
    inputs = with_dividing_batch(inputs, Layout(dp=inputs.cluster.devices))
    setup = Setup(replicas := replicas_of(inputs, servers, jitter))
    pricing, layout, network = replicas.step.pricing, replicas.step.layout, replicas.network
    methods = [each for each in METHODS if network.span.nodes > 1 or "local_weights" not in (each.keys or {})]
    across_sites = any(tier.name == "site" for tier in network.span.tiers)
    methods = [each for each in methods if each.name != "zero++" or inputs.job.adapter == "none"]
    link = "wan_gbps" if across_sites else "nic_gbps" if network.span.crosses_network else None
    elsewhere = [_at_speed(replicas, link, gbps) for gbps in SPEEDS_GBPS] if link else []
    times_s = {method.name: [other.cost(method).step_time_s for other in elsewhere] for method in methods}
    ranked = [_ranked(inputs, setup, method, times_s) for method in methods]
    lossless_s = min((not each.fits, each.step_time_s) for each in ranked if each.lossless)[1]
    ranked = [
        each if each.lossless else replace(each, break_even_step_ratio=lossless_s / each.step_time_s) for each in ranked
    ]
    gradient_bytes = sum(replicas.sizes_bytes)
    all_reduce_s = network.collective("all_reduce", gradient_bytes).time_s
    intensity = pricing.model_flops() / 2 / (gradient_bytes / 4)
    return Comparison(
        model=inputs.model.name,
        devices=layout.devices,
        nodes=inputs.cluster.nodes,
        servers=replicas.servers if link else 0,
        jitter=pricing.constants.jitter,
        global_batch=inputs.global_batch,
        micro_batch=layout.micro_batch,
        recompute=layout.recompute,
        single_device_step_time_s=replicas.alone_s,
        gradient_bytes=gradient_bytes,
        model_intensity=intensity,
        communication_to_computation=layout.dp / (inputs.global_batch * intensity),
        communication_to_computation_time=all_reduce_s / replicas.step.phases_s["passes"],
        limiting_link=network.limit,
        varied_link=link,
        methods=sorted(ranked, key=lambda each: round(each.step_time_s, 9)),
        notes=list(assumptions(inputs.cluster)),
    )


def _at_speed(replicas: Replicas, link: str, gbps: float) -> Setup:
    pricing = replicas.step.pricing
    changes: dict[str, object] = {link: gbps}
    if link == "nic_gbps":
        changes["groups"] = tuple(group.model_copy(update={link: None}) for group in pricing.cluster.groups)
    cluster: Cluster = pricing.cluster.model_copy(update=changes)
    moved = pricing.moved(cluster, pricing.global_batch)
    return Setup(Replicas(_step(moved, replicas.step.layout), ReplicaNetwork(moved), replicas.servers))


def _ranked(inputs: Inputs, setup: Setup, method: Method, times_s: dict[str, list[float]]) -> Ranked:
    outcome = setup.cost(method)
    step = setup.step(method)
    peak_bytes = step.stages[0].peak_bytes
    if method.exchange:
        peak_bytes += STATE_BYTES.get(method.name, 0) * sum(setup.replicas.sizes_bytes) / 4
    case = Case(inputs.model, inputs.cluster, inputs.job, step.layout)
    names = [] if method.exchange else ["deepspeed"] if step.layout.zero else ["accelerate", "pytorch"]
    waits_s = outcome.exposed_s + outcome.coding_s + outcome.stragglers_s
    targets = [name for name in names if TARGETS[name] in inputs.targets and not objections(TARGETS[name], case)]
    pays, threshold_gbps = _pays(times_s[method.name], times_s[method.against] if method.against else [])
    lossy = LOSSY.get(method.name)
    return Ranked(
        name=method.name,
        dimension=method.dimension,
        lossless=lossy is None,
        step_time_s=outcome.step_time_s,
        scaling_efficiency=1 - waits_s / outcome.step_time_s,
        samples_per_s=inputs.global_batch / outcome.step_time_s,
        sent_bytes=outcome.sent_bytes,
        exposed_s=outcome.exposed_s,
        coding_s=outcome.coding_s,
        stragglers_s=outcome.stragglers_s,
        peak_memory_gib=peak_bytes / GIB,
        fits=peak_bytes <= step.capacity_bytes(0),
        against=method.against,
        pays=pays,
        threshold_gbps=threshold_gbps,
        targets=targets,
        fix={"zero": 0} | setup.keys(method) if targets else None,
        break_even_step_ratio=None,
        convergence=lossy.convergence if lossy else None,
    )


def _pays(own_s: list[float], others_s: list[float]) -> tuple[Pays | None, float | None]:
    """The last speed at which the gain crosses PAYS, interpolated between its neighbours."""
    if not others_s:
        return None, None
    gains = [1 - own / other - PAYS for own, other in zip(own_s, others_s, strict=True)]
    last = max((index for index, gain in enumerate(gains) if (gain > 0) != (gains[-1] > 0)), default=None)
    if last is None:
        return "always" if gains[-1] > 0 else "never", None
    low, high = SPEEDS_GBPS[last : last + 2]
    threshold_gbps = low * (high / low) ** (gains[last] / (gains[last] - gains[last + 1]))
    return "above" if gains[-1] > 0 else "below", float(f"{threshold_gbps:.2g}")
