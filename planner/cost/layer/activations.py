"""What an activation policy runs again, and what it still keeps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from planner.cost.layer.operators import kind_of
from planner.cost.layer.operators.kind import OpContext, Transfer
from planner.cost.layer.work import PricedOps, Work
from planner.plan.activations import RECOMPUTABLE, ActivationPolicy


class Retained(NamedTuple):
    """Of one micro-batch through one layer."""

    held_bytes: float  # on the device, from the forward pass to the backward pass
    redo_s: float = 0
    redo_launches: float = 0
    redo_transfers: tuple[Transfer, ...] = ()


def retained(work: Work, policy: ActivationPolicy) -> Retained:
    """What the policy leaves of the layer's saved tensors, and what it must run again for that."""
    if policy.recompute == "none":
        return Retained(work.saved_bytes)
    parts = [_full(part) if policy.recompute == "full" else _selective(part, policy) for part in work.parts]
    return Retained(
        held_bytes=min(work.saved_bytes, sum([part.held_bytes for part in parts])),
        redo_s=sum([part.redo_s for part in parts]),
        redo_launches=sum([part.redo_launches for part in parts]),
        redo_transfers=tuple(transfer for part in parts for transfer in part.redo_transfers),
    )


def _redoing(part: PricedOps, shares: Sequence[float], held_bytes: float, *, with_transfers: bool) -> Retained:
    """The result of running this share of each operator again."""
    redone = [(share, each) for share, each in zip(shares, part.priced, strict=True) if share]
    transfers = (transfer for _, each in redone for transfer in each.transfers if transfer.forward)
    return Retained(
        held_bytes,
        redo_s=part.forward_scale * sum([share * each.cost.forward_s for share, each in redone]),
        redo_launches=sum([share * each.cost.forward_launches for share, each in redone]),
        redo_transfers=tuple(transfers) if with_transfers else (),
    )


def _full(part: PricedOps) -> Retained:
    """Only the layer's input is kept. PyTorch stops at the last saved tensor, which a matmul saves before it runs."""
    count = redone = len(part.priced)
    if part.context.software.early_stop:
        last = max((index for index, each in enumerate(part.priced) if each.cost.saved_bytes), default=count - 1)
        redone = last + (part.priced[last].op.kind != "matmul")
    return _redoing(part, [index < redone for index in range(count)], part.input_bytes, with_transfers=True)


def _selective(part: PricedOps, policy: ActivationPolicy) -> Retained:
    if part.context.software.selective in ("matmuls", "alternate"):
        return _keeping_outputs(part)
    return _dropping_modules(part, policy.modules or _own_modules(part.context))


def _keeping_outputs(part: PricedOps) -> Retained:
    """PyTorch's policies keep the outputs of fused attention and of every matmul, or of every other one."""
    context = part.context
    shard = context.shard
    every = 2 if context.software.selective == "alternate" else 1
    shares = []
    held_bytes = part.input_bytes
    matmuls = 0
    for op, cost, _ in part.priced:
        kind = kind_of(op)
        outputs = kind.kept_outputs(op, context)
        kept = float(outputs)
        if kind.has_weight_matrix and outputs:
            kept = sum(index % every == 0 for index in range(matmuls, matmuls + outputs)) / outputs
            matmuls += outputs
        copies = 1.0
        if op.split == "row" and shard.sequence_parallel and not op.experts:
            copies = 1 / shard.tp
        elif op.split == "row" and shard.tp > 1 and context.software.dtensor:
            copies = 2  # before the sum over the ranks, and after it
        held_bytes += kept * copies * cost.output_bytes
        shares.append(1 - kept)
    return _redoing(part, shares, held_bytes, with_transfers=False)


def _own_modules(context: OpContext) -> frozenset[str]:
    """The modules that the software recomputes when none is named."""
    scores = ["attention"] * (context.job.attention == "unfused")
    cheap = ["norms", "expert_activation", "latent"] * (context.software.selective == "modules")
    return frozenset(scores + cheap)


def _fused_norms(part: PricedOps) -> set[int]:
    """The places of the norms that Transformer Engine runs inside the matmul after them, and so cannot recompute alone.

    Those before latent attention and before a router are modules of their own.
    """
    if not part.context.software.transformer_engine:
        return set()
    ops = [each.op for each in part.priced]
    latent = RECOMPUTABLE["latent"]
    own_norm = {*latent.ops, "q"} if latent.is_in(ops) else set()
    return {index - 1 for index, op in enumerate(ops) if op.split == "column" and op.name not in own_norm}


def _dropping_modules(part: PricedOps, names: frozenset[str]) -> Retained:
    shares, held_bytes = [], 0.0
    latent = "latent" in names and RECOMPUTABLE["latent"].is_in([each.op for each in part.priced])
    dropped_input = False
    fused = _fused_norms(part)
    for index, (op, cost, _) in enumerate(part.priced):
        scores = op.kind == "attention" and "attention" in names
        cheap = "norms" in names and (
            (op.kind in ("layer_norm", "rms_norm") and op.split == "none" and index not in fused)
            or (bool(op.experts) and op.split == "local")
        )
        shares.append(float(scores or cheap or (latent and (op.name in ("q_up", "kv_up") or op.kind == "rope"))))
        if op.kind == "attention" and (scores or latent):
            held_bytes += 0 if latent else 3 * cost.output_bytes
        elif not (dropped_input and op.kind == "matmul"):
            held_bytes += cost.saved_bytes
        dropped_input = cheap
    return _redoing(part, shares, held_bytes, with_transfers=False)
