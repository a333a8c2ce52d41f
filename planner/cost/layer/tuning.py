"""Which of a layer's weights a job trains, adapts or leaves as they are, where that differs between its modules."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from planner.model.graph import Layer, Model, Op
from planner.model.modules import ALL_LINEAR, is_called, is_linear, lies_in, modules_of, weighted_modules
from planner.plan.job import Job

# "adapted": frozen weights beside trained adapters; "passed": frozen, but gradients flow through; "frozen": neither.
Training = Literal["trained", "adapted", "passed", "frozen"]


@dataclass(frozen=True)
class TunedOp(Op):
    """An operator whose training is its own, and not its layer's."""

    trained_share: float = 0  # of its parameters
    adapted_widths: tuple[int, ...] = ()  # the output width of each part that has an adapter

    @property
    def training(self) -> Training:
        return "trained" if self.trained_share else "adapted" if self.adapted_widths else "passed"


def training_of(op: Op, of_layer: Training) -> Training:
    return op.training if isinstance(op, TunedOp) and of_layer != "frozen" else of_layer


def trained_share(op: Op, of_layer: Training) -> float:
    """The share of the operator's own parameters that are trained."""
    if training_of(op, of_layer) != "trained":
        return 0
    return op.trained_share if isinstance(op, TunedOp) else 1


def adapted_widths(op: Op, of_layer: Training) -> tuple[float, ...]:
    """The output width of each of the operator's parts that has an adapter."""
    if isinstance(op, TunedOp):
        return op.adapted_widths * (of_layer != "frozen")
    return (op.width_out / op.parts,) * op.parts * (of_layer == "adapted" and is_linear(op))


def adapter_parameters(op: Op, of_layer: Training, job: Job) -> float:
    """LoRA adds two thin matrices beside each adapted part, and DoRA also a magnitude for each output."""
    return sum([job.adapter_rank * (op.width_in + width) + job.dora * width for width in adapted_widths(op, of_layer)])


def is_tuned_by_name(model: Model, job: Job) -> bool:
    is_partly_frozen = any(op.is_frozen for body in model.bodies for op in body.ops)
    return bool(job.adapter_targets or job.trained or job.frozen or is_partly_frozen)


def tied_paths(model: Model) -> tuple[str, ...]:
    """The modules that share one weight: the tokens' table, and those that use it again."""
    modules = list(weighted_modules(model))
    again = [path for op, path in modules if op.tied_parameters]
    table = [path for op, path in modules if op.kind == "embedding"][:1]
    return (*table, *again) if again else ()


def tuned_ops(model: Model, layer: Layer, job: Job, tied: tuple[str, ...]) -> tuple[TunedOp, ...]:
    """The layer's operators, each with what the job's lists of names do to it. `tied` is from `tied_paths`."""
    return tuple(_tuned(model, layer, op, job, tied) for op in layer.body.ops)


def _tuned(model: Model, layer: Layer, op: Op, job: Job, tied: tuple[str, ...]) -> TunedOp:
    share = 0.0
    widths = []
    for module in modules_of(model, layer, op) if op.parameters or op.tied_parameters else ():
        paths = tied if module.path in tied and job.adapter == "none" else (module.path,)  # PEFT trains a copy
        if any(lies_in(path, job.frozen) for path in paths):
            continue
        trains_all = job.adapter == "none" and not (job.trained or op.is_frozen)
        if trains_all or any(lies_in(path, job.trained) for path in paths):
            share += module.share
        elif job.adapter != "none" and _is_target(layer, op, module.path, job):
            widths.append(round(op.width_out * module.share))
    return TunedOp(**vars(op), trained_share=round(share, 12), adapted_widths=tuple(widths))


def _is_target(layer: Layer, op: Op, path: str, job: Job) -> bool:
    names = job.adapter_targets or [ALL_LINEAR]
    if ALL_LINEAR in names and layer.role == "block" and is_linear(op):
        return True
    return (is_linear(op) or op.kind == "embedding") and any(is_called(path, name) for name in names)
