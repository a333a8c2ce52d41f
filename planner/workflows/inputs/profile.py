"""`planner profile`: a model's layer graph, read from its config or traced from its code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from planner.errors import PlannerError
from planner.model.graph import Body, Model
from planner.model.load import factory_of, find_document, is_factory, load_model
from planner.plan.job import MAX_SEQ_LEN, Job
from planner.runtime import require

if TYPE_CHECKING:
    from planner.runtime.trace.trace import Trace


class Figures(NamedTuple):
    """One sample through a layer, in 16 bits."""

    forward_flops: float
    saved_bytes: float
    output_bytes: float


@dataclass(frozen=True)
class Profiled:
    model: Model
    seq_len: int | None
    figures: dict[Body, Figures]
    warnings: list[str]

    def document(self) -> dict[str, Any]:
        from planner.model.record import profile_of

        document = profile_of(self.model)
        for record, layer in zip(document["layers"], self.model.layers, strict=True):
            record |= self.figures[layer.body]._asdict()
        return document


def resolve_model(spec: str | Path, seq_len: int | None = None) -> Model:
    """A model from a config or its folder, a profile, a plan, a built-in name, a Hugging Face id or file.py:factory.

    A factory is traced, and so is a config that no reader knows, at `seq_len`. That needs PyTorch.
    """
    if is_factory(spec):
        return _traced(str(spec), None).model
    return _read(spec) or _traced(str(spec), seq_len).model


def _read(spec: str | Path) -> Model | None:
    """None for a config that only transformers' own code can explain, if that is installed."""
    try:
        return load_model(spec)
    except PlannerError as error:
        if error.code != "unknown_architecture" or not (find_spec("torch") and find_spec("transformers")):
            raise
    return None


def traced_note(model: Model) -> str | None:
    """What a report says of a config's model that was traced."""
    if not (model.config and model.traced):
        return None
    name = (model.config.get("architectures") or [model.config.get("model_type")])[0]
    return f"The layers were traced from transformers' code for {name}, and not read from the config alone."


def profile(
    spec: str,
    *,
    seq_len: int | None = None,
    from_code: bool = False,
    measure: bool = False,
    progress: Callable[[float], None] = lambda share: None,
) -> Profiled:
    if (seq_len or 0) > MAX_SEQ_LEN:
        raise PlannerError("over_limit", f"--seq-len is over the limit of {MAX_SEQ_LEN:,} tokens.", "Shorten it.")
    warnings = []
    model = None if from_code or measure or is_factory(spec) else _read(spec)
    if model is None:
        trace = _traced(spec, seq_len)
        model = trace.model
        warnings = trace.warnings
        if measure:
            from planner.runtime.trace.measure import measure as measured

            model = measured(trace, progress)
    model = _at_length(model, seq_len) if seq_len else model
    return Profiled(model, model.default_seq_len, {body: figures_of(body, model) for body in model.bodies}, warnings)


def _at_length(model: Model, seq_len: int) -> Model:
    if model.default_seq_len is None:
        raise PlannerError("bad_value", f"{model.name} has no sequences.", "Leave out --seq-len.")
    if model.fixed_seq_len and seq_len != model.default_seq_len:
        message = f"{model.name}'s graph holds only at {model.default_seq_len} tokens."
        raise PlannerError("bad_value", message, "Trace its code again with this --seq-len.")
    if seq_len > (model.max_seq_len or seq_len):
        raise PlannerError("bad_value", f"{model.name} has {model.max_seq_len} positions.", "Shorten --seq-len.")
    return replace(model, default_seq_len=seq_len)


def _traced(spec: str, seq_len: int | None) -> Trace:
    require("Tracing a model")
    factory, config, name, source = spec, None, spec, None
    hub_id = None
    if not is_factory(spec):
        found = find_document(spec)
        config, name, source = found.document, found.name, found.source
        hub_id = found.hub_id
        if "model_type" not in config:  # a profile or a plan says where its model came from
            saved = load_model(spec)
            factory, config, name = factory_of(saved) or "", saved.config, saved.name
        if not (config or factory):
            raise PlannerError("untraceable", f"{spec} names no config and no factory.", "Pass one of those.")

    from planner.runtime.trace.trace import trace_config, trace_factory
    from planner.runtime.user_module import FactoryFile

    if config is None:
        return trace_factory(FactoryFile.named(factory), seq_len)
    trace = trace_config(config, name, seq_len)
    return replace(trace, model=replace(trace.model, source=source, hub_id=hub_id))


def figures_of(body: Body, model: Model, *, unfused: bool = False) -> Figures:
    """Saved tensors are as traced, or else as the cost model counts them for transformers' own code."""
    from planner.cluster.device import load_device
    from planner.cost.constants import fitted_constants
    from planner.cost.layer.operators import kind_of, op_cost
    from planner.cost.layer.operators.kind import OpContext, Shard
    from planner.cost.layer.roofline import kernels_of
    from planner.cost.software import software_named

    seq_len = model.default_seq_len or 0
    job = Job(seq_len=model.default_seq_len, precision="bf16", attention="unfused" if unfused else "flash2")
    flops = sum(kind_of(op).forward_flops(op, job) for op in body.ops)
    kernels = kernels_of(load_device("h100-sxm"), job.arithmetic, fitted_constants())  # any device would do
    context = OpContext(kernels, software_named("pytorch"), job, Shard(), "trained", in_block=True)
    return Figures(flops, sum(op_cost(op, context).saved_bytes for op in body.ops), 2 * body.output.at(seq_len))
