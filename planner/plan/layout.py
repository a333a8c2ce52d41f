"""The decisions of a plan."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Recompute = Literal["none", "selective", "full"]
Schedule = Literal["gpipe", "1f1b", "interleaved", "zero-bubble"]
DEFAULT_RANK_ORDER = "tp-cp-dp-pp"
RANK_ORDERS = (DEFAULT_RANK_ORDER, "tp-cp-pp-dp")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Decisions that hold for the whole job. `dp × tp × pp × cp` is the number of devices."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1  # a stage's devices are regrouped for its experts into etp × ep × replicas
    etp: int = 1
    virtual_stages: int = 1  # chunks per pipeline rank; chunk c lies on rank c mod pp
    micro_batch: int = 1
    zero: int = 0  # under FSDP2, 2 keeps weights gathered from forward to backward and 3 frees them
    shard_size: int = 1  # ranks that share one copy of the sharded state: a divisor of dp × cp, and 1 at zero 0
    local_weights: bool = False  # ZeRO++'s second copy of the weights, sharded within a node, for the backward pass
    sequence_parallel: bool = False
    cp_kind: Literal["ring", "all-to-all"] = "ring"
    recompute: Recompute | Literal["mixed"] = "none"
    recompute_layers: int = 0  # if above 0, just the first so many blocks of every chunk are fully recomputed
    schedule: Schedule = "1f1b"
    split: str = ""  # blocks per chunk in the model's order, as "9/10/10/11"; empty means balanced
    overlap_grads: bool = True
    overlap_tp: bool = False
    overlap_experts: bool = False  # one micro-batch's all-to-all runs under another's compute
    dispatcher: Literal["all-to-all", "deepep"] = "all-to-all"
    offload: Literal["none", "optimizer", "parameters", "activations"] = "none"  # parameters include the optimizer
    offload_layers: int = 0  # the first so many blocks keep their activations on the host
    loss: Literal["plain", "fused", "chunked"] = "plain"
    rank_order: str = DEFAULT_RANK_ORDER  # innermost first
    all_reduce: str = "default"  # the algorithm that NCCL_ALGO forces for this operation
    all_gather: str = "default"
    reduce_scatter: str = "default"
    in_network: Literal["none", "shards", "replicas", "both"] = "none"  # the data-parallel groups that switches serve
    priority: bool = False  # pipeline, tensor and expert traffic goes ahead of gradients on the network
    bucket_mib: float = 0  # gradient bucket size; 0 is the trainer's default
    compression: str = "none"  # of gradients
    sync: str = "synchronous"
    sync_period: int = 1  # steps between exchanges

    @property
    def devices(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def chunks(self) -> int:
        return self.pp * self.virtual_stages

    @property
    def replicas(self) -> int:
        """Ranks that hold the same dense weights."""
        return self.dp * self.cp

    @property
    def expert_replicas(self) -> int:
        return self.dp * self.cp * self.tp // (self.ep * self.etp)

    def micro_batches(self, global_batch: int) -> int:
        return global_batch // (self.dp * self.micro_batch)


@dataclass(frozen=True)
class Strategy:
    """Decisions for one layer."""

    recompute: Recompute = "none"
    reshard: bool = False  # free the gathered weights after the forward pass, as at zero 3
    offload: bool = False  # keep the saved activations on the host


@dataclass(frozen=True)
class Assignment:
    """A layout with every layer placed: all that the cost model and the exporters need."""

    layout: Layout
    blocks: tuple[int, ...]  # per chunk, in the model's order; the first and the last may be 0
    strategies: tuple[Strategy, ...]  # per layer of the model, inputs and heads included
