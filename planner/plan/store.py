"""Loading and saving plans."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from planner.errors import PlannerError
from planner.files import read_document, to_json, validate, write_text
from planner.model.graph import Model
from planner.model.record import model_of
from planner.plan.document import Plan
from planner.plan.layout import Assignment, Strategy
from planner.plan.rules import value_objection
from planner.plan.split import blocks_of


def is_plan(document: dict[str, Any]) -> bool:
    return "layout" in document and "model_type" not in document


def load_plan(path: str | Path) -> Plan:
    """Read a saved plan."""
    path = Path(path)
    document = read_document(path)
    if not is_plan(document):
        raise PlannerError("not_a_plan", f"{path} is not a plan.", "Save one with `planner recommend … -o PLAN`.")
    plan = validate(Plan, document, str(path))
    for key, value in vars(plan.layout).items():
        if objection := value_objection(key, value):
            raise PlannerError("bad_value", f"{path}: layout.{objection}", "Correct it, or plan again.")
    if missing := [key for key in ("global_batch", "precision") if getattr(plan.job, key) is None]:
        raise PlannerError("missing_key", f"{path}: 'job.{missing[0]}' is missing.", "Add it, or plan again.")
    return _with_sources(_with_idle_tower(plan), lambda source: os.path.normpath(path.parent / source))


def _with_idle_tower(plan: Plan) -> Plan:
    """Release 0.1 planned Gemma 3 on text alone, and kept its tower's weights in the embedding's layer."""
    config = plan.model.config or {}
    if config.get("model_type") != "gemma3" or plan.model.layers or plan.job.images is not None:
        return plan
    if not plan.stages or not plan.stages[0].layers:
        return plan
    first, *others = plan.stages
    names = [layer.name for layer in model_of(plan.model).layers if layer.body.media]
    tower = [first.layers[0].model_copy(update={"name": name}) for name in names]
    stages = [first.model_copy(update={"layers": tower + first.layers}), *others]
    return plan.model_copy(update={"stages": stages, "job": plan.job.model_copy(update={"images": 0})})


def plan_json(plan: Plan, folder: Path = Path()) -> str:
    """The text of a plan that lies in `folder`, to which the paths of its inputs are relative."""
    moved = _with_sources(plan, lambda source: Path(os.path.relpath(source, folder)).as_posix())
    return to_json(moved.model_dump(mode="json"))


def save_plan(plan: Plan, path: str | Path) -> None:
    write_text(Path(path), plan_json(plan, Path(path).parent))


def source_files(plan: Plan) -> list[Path]:
    """The files that the plan was made from."""
    files = [Path(part.source.path) for part in (plan.model, plan.cluster) if part.source]
    return [*files, Path(plan.imported.file)] if plan.imported else files


def _with_sources(plan: Plan, move: Callable[[str], str]) -> Plan:
    update = {
        name: part.model_copy(update={"source": part.source.model_copy(update={"path": move(part.source.path)})})
        for name, part in (("model", plan.model), ("cluster", plan.cluster))
        if part.source
    }
    return plan.model_copy(update=update)


def assignment_of(plan: Plan) -> Assignment:
    """The plan's layers in the model's order. Whether they match its model and layout is for the rules to say."""
    layers = sorted((layer for stage in plan.stages for layer in stage.layers), key=lambda layer: layer.chunk)
    chunks = plan.layout.chunks
    if len(plan.stages) != plan.layout.pp or not layers or layers[-1].chunk >= chunks or chunks > len(layers) + 2:
        message = f"The plan's stages do not match its layout, which has pp={plan.layout.pp} and {chunks} chunks."
        raise PlannerError("illegal_layout", message, "Change a layout with `planner estimate PLAN --fix KEY=VALUE`.")
    blocks = [0] * chunks
    for layer in layers:
        blocks[layer.chunk] += layer.role == "block"
    modules = (plan.layout.recompute_modules, plan.layout.offload_modules)
    strategies = tuple(
        Strategy(layer.recompute, layer.reshard, layer.offload, *(modules if layer.role == "block" else ()))
        for layer in layers
    )
    return Assignment(plan.layout, tuple(blocks), strategies)


def stage_objections(plan: Plan, model: Model) -> Iterator[str]:
    """Where an edit has left the stages at odds with the model or the layout."""
    layout, assignment = plan.layout, assignment_of(plan)
    placed = [(layer, rank) for rank, stage in enumerate(plan.stages) for layer in stage.layers]
    placed.sort(key=lambda each: each[0].chunk)
    if [layer.name for layer, _ in placed] != [layer.name for layer in model.layers]:
        yield f"The stages do not hold each layer of {model.name} once and in order."
    elif any(layout.rank_of(layer.chunk) != rank for layer, rank in placed):
        yield "A layer is listed in another stage than the one that its chunk lies on."
    elif assignment.blocks != blocks_of(model, layout):
        held = "/".join(map(str, assignment.blocks))
        yield f"The stages hold {held} blocks, but the layout's split is {layout.split or 'balanced'}."
