"""A model as it is saved: inside a plan, or alone as a profile."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import astuple, replace
from functools import cache
from typing import Any, Literal, Self

from pydantic import Field, TypeAdapter, field_serializer, model_validator

from planner.errors import PlannerError
from planner.files import Record, Source
from planner.model.config import model_from_config
from planner.model.graph import MAX_LAYERS, SCAN_KINDS, Body, Layer, Model
from planner.model.hub import HUB_ID

ROLES = ("input", "block", "head")
MAX_SIZE = 2**60
_DETAILS = {
    "attention": ("attention", "sparse_attention"),
    "sparsity": ("sparse_attention", "indexer"),
    "scan": SCAN_KINDS,
}


class LayerRecord(Record):
    name: str
    role: Literal["input", "block", "head"]
    body: int = Field(ge=0, description="its index in `bodies`")
    module: str = Field("", description="its path in the PyTorch model")
    parameters: int | None = Field(None, description="this and the next three are for the reader: `bodies` decides")
    forward_flops: float | None = Field(None, description="per sample")
    saved_bytes: float | None = Field(None, description="per sample, for the backward pass, at 16 bits")
    output_bytes: float | None = Field(None, description="per sample, across a cut after the layer, at 16 bits")


class ModelRecord(Record):
    """The model whole: a config that rebuilds its graph, or the graph itself."""

    name: str
    parameters: int = Field(ge=0)
    source: Source | None = None
    hub_id: str | None = Field(None, pattern=HUB_ID, description="on the Hugging Face hub, with any @revision")
    config: dict[str, Any] | None = Field(None, description="Hugging Face config keys")
    factory: str | None = Field(None, description="the file.py:factory it was traced from")
    default_seq_len: int | None = Field(None, gt=0, description="null for a model without sequences")
    max_seq_len: int | None = Field(None, gt=0)
    fixed_seq_len: bool = Field(False, description="whether the graph holds only at default_seq_len")
    chained: bool = Field(True, description="whether each block takes just the tensor that the one before returns")
    layers: list[LayerRecord] = Field([], max_length=MAX_LAYERS + 2, description="empty if `config` builds them")
    bodies: list[Body] = Field([], description="what the distinct layers compute")

    @field_serializer("bodies")
    def _without_defaults(self, bodies: list[Body]) -> list[Any]:
        return list(_bodies_adapter().dump_python(bodies, mode="json", exclude_defaults=True))

    @model_validator(mode="after")
    def _is_a_graph(self) -> Self:
        if self.layers or self.config is None:
            for fault in self._faults():
                raise ValueError(fault)
        return self

    def _faults(self) -> Iterator[str]:
        roles = [ROLES.index(layer.role) for layer in self.layers]
        if ROLES.index("block") not in roles or roles != sorted(roles):
            yield "layers must be inputs, then at least one block, then heads"
        if len({layer.name for layer in self.layers}) < len(self.layers):
            yield "two layers have the same name"
        for layer in self.layers:
            if layer.body >= len(self.bodies):
                yield f"layer {layer.name!r} has body {layer.body}, but there are {len(self.bodies)} bodies"
        for index, body in enumerate(self.bodies):
            yield from (f"bodies.{index}: {fault}" for fault in _body_faults(body))
        if (total := sum(self.bodies[layer.body].parameters for layer in self.layers)) != self.parameters:
            yield f"parameters is {self.parameters}, but the layers hold {total}"


class Profile(ModelRecord):
    """What `planner profile` saves."""

    format: Literal[1] = 1


@cache
def _bodies_adapter() -> TypeAdapter[list[Body]]:
    return TypeAdapter(list[Body])


def _body_faults(body: Body) -> Iterator[str]:
    if not body.ops:
        yield "it has no operators"
    if not all(0 <= size < MAX_SIZE for size in (body.output.per_token, body.output.fixed)):
        yield "output is negative or too large"
    if any(min(each.forward_s, each.micro_batch) <= 0 or each.backward_s < 0 for each in body.measured):
        yield "a measured time or micro-batch is not positive"
    if body.media and not (0 < body.media.size < MAX_SIZE and 0 <= body.media.tokens < MAX_SIZE):
        yield "media has a size that is zero, negative or too large"
    for op in body.ops:
        positive = [op.width_in, op.width_out, op.parts, op.kernel_area, op.reach, op.rows.at(1)]
        counts = [op.rows.per_token, op.rows.fixed, op.parameters, op.tied_parameters, op.experts, op.saved_bytes or 0]
        counts.append(op.eager_saved)
        for field, kinds in _DETAILS.items():
            if (op.kind in kinds) != (getattr(op, field) is not None):
                yield f"operator {op.name!r} must have `{field}` if and only if its kind is {' or '.join(kinds)}"
        positive += [size for part in (op.scan, op.sparsity) if part for size in astuple(part) if size is not None]
        if heads := op.attention:
            positive += [heads.heads, heads.kv_heads, heads.head_dim, heads.value_dim, heads.keys.at(1)]
            counts += [heads.keys.per_token, heads.keys.fixed, heads.window or 0, heads.score_bytes or 0]
        if min(positive) <= 0 or min(counts) < 0 or max(positive + counts) >= MAX_SIZE:
            yield f"operator {op.name!r} has a size that is zero, negative or too large"


def _heading(model: Model) -> dict[str, Any]:
    names = ("name", "parameters", "config", "factory", "default_seq_len", "max_seq_len", "fixed_seq_len", "chained")
    return {name: getattr(model, name) for name in names}


def _graph(model: Model) -> dict[str, Any]:
    position = {body: index for index, body in enumerate(model.bodies)}
    index_of = {key: position[body] for key, body in {id(each.body): each.body for each in model.layers}.items()}
    layers = [
        LayerRecord(name=x.name, role=x.role, body=index_of[id(x.body)], module=x.module, parameters=x.body.parameters)
        for x in model.layers
    ]
    return {"layers": layers, "bodies": list(model.bodies)}


def _config_rebuilds(model: Model) -> bool:
    traced = any(body.measured or op.saved_bytes is not None for body in model.bodies for op in body.ops)
    if model.config is None or traced:
        return False
    try:
        rebuilt = model_from_config(model.config, model.name, model.name)
    except PlannerError:
        return False
    return _heading(rebuilt) == _heading(model) and _graph(rebuilt) == _graph(model)


def record_of(model: Model) -> ModelRecord:
    graph = {} if _config_rebuilds(model) else _graph(model)
    return ModelRecord(**_heading(model), source=model.source, hub_id=model.hub_id, **graph)


def profile_of(model: Model) -> dict[str, Any]:
    """The JSON of a profile file."""
    profile = Profile(**_heading(model), hub_id=model.hub_id, **_graph(model))
    return {"format": profile.format} | profile.model_dump(mode="json", exclude={"source"})


def model_of(record: ModelRecord) -> Model:
    if record.config is not None and not record.layers:
        model = model_from_config(record.config, record.name, "model.config")
        return replace(model, source=record.source, hub_id=record.hub_id)
    distinct: dict[Body, Body] = {}
    bodies = [distinct.setdefault(body, body) for body in record.bodies]
    return Model(
        record.name,
        tuple(Layer(layer.name, layer.role, bodies[layer.body], layer.module) for layer in record.layers),
        record.default_seq_len,
        record.max_seq_len,
        record.fixed_seq_len,
        record.config,
        record.factory,
        record.source,
        record.chained,
        record.hub_id,
    )
