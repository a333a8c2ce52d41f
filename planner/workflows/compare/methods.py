"""The methods that `compare` ranks."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from planner.cost.data_parallel.compression import CODECS
from planner.cost.data_parallel.tensor_exchange import Exchange
from planner.plan.lossy import LOSSY
from planner.targets.pytorch.rules import PYTORCH

Dimension = Literal["architecture", "scheduling", "sharding", "compression", "synchronisation"]
Keys = dict[str, Any]  # of a layout
MERGED = "merged"  # in place of a list of buckets, which depends on the job


class Method(NamedTuple):
    name: str
    dimension: Dimension
    exchange: Exchange | None  # None where a layout can hold it, and the cost model prices that layout
    against: str | None  # the method that it is a remedy for
    keys: Keys | None = None  # the layout keys that switch it on, if a plan can hold it


def _compressed(name: str) -> Method:
    """1-bit Adam compresses the momentum, and so sends it from the optimizer's step."""
    if name in PYTORCH.values("compression"):
        return Method(name, "compression", None, "ddp", {"compression": name})
    exchange = Exchange(schedule="none" if name == "1bit-adam" else "buckets", codec=CODECS[name])
    return Method(name, "compression", exchange, "ddp")


METHODS = (
    Method("bsp-a2a", "scheduling", None, None, {"bucket_mib": 2**20}),
    Method("wfbp-a2a", "scheduling", None, "bsp-a2a", {"buckets": "0.000001"}),
    Method("ddp", "scheduling", None, "bsp-a2a", {}),
    Method("mg-wfbp", "scheduling", None, "bsp-a2a", {"buckets": MERGED}),
    Method("bytescheduler-a2a", "scheduling", Exchange(schedule="priorities"), "bsp-a2a"),
    Method("bsp-ps", "architecture", Exchange("dedicated", "none"), "bsp-a2a"),
    Method("wfbp-ps", "architecture", Exchange("dedicated", "tensors"), "ddp"),
    Method("bytescheduler-ps", "architecture", Exchange("dedicated", "priorities"), "ddp"),
    Method("colocated-ps", "architecture", Exchange("colocated", "tensors"), "ddp"),
    Method("byteps", "architecture", Exchange("byteps", "tensors"), "ddp"),
    Method("gossip", "architecture", Exchange("gossip", sync="gossip"), "ddp"),
    *(_compressed(name) for name in CODECS if name in LOSSY),
    Method("zero-3", "sharding", None, None, {"zero": 3}),
    Method("zero-3-hpz", "sharding", None, "zero-3", {"zero": 3, "local_weights": True}),
    Method("zero++", "compression", None, "zero-3", {"zero": 3, "local_weights": True, "compression": "zero++"}),
    Method("ssp", "synchronisation", Exchange("dedicated", "tensors", sync="ssp"), "wfbp-ps"),
    Method("asp", "synchronisation", Exchange("dedicated", "tensors", sync="asp"), "wfbp-ps"),
    *(Method(name, "synchronisation", None, "ddp", {"sync": name}) for name in ("local-sgd", "diloco")),
)
