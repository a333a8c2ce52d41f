"""Whether a saved plan still holds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from planner import __version__
from planner.cluster.load import load_cluster
from planner.errors import PlannerError
from planner.files import source_of, to_json
from planner.model.record import record_of
from planner.plan.describe import layout_text, value_text
from planner.plan.document import Plan, Prediction
from planner.plan.store import assignment_of, load_plan
from planner.workflows.inputs.profile import resolve_model
from planner.workflows.inputs.resolve import Inputs, inputs_of, with_settings
from planner.workflows.planning.estimate import estimate_plan, step_of
from planner.workflows.planning.recommend import TOP, recommend_plan
from planner.workflows.planning.to_plan import prediction_of

GONE = "is gone."
ROUNDING = 1e-7  # saved figures have nine digits


class Finding(NamedTuple):
    kind: str  # planner, input, launch, fit, prediction, beaten or decision
    message: str


class Verdict(NamedTuple):
    findings: list[Finding]
    fresh: Plan | None  # None if nothing can be planned any more


def check_plan(path: Path, tolerance: float, *, exact: bool) -> Verdict:
    """What no longer holds of the saved plan, and the plan that would be made today."""
    saved = load_plan(path)
    findings, fresh = _compared(saved, tolerance, exact=exact)
    kinds = {finding.kind for finding in findings}
    if saved.planner_version != __version__ and kinds & _planners_doing(saved, inputs_changed="input" in kinds):
        cause = "The planner changed too" if "input" in kinds else "The planner changed, not your inputs"
        versions = f"{saved.planner_version} made this plan, and {__version__} checks it"
        findings.insert(0, Finding("planner", f"{cause}: {versions}."))
    return Verdict(findings, fresh)


def check_fit(path: Path) -> Verdict:
    """Whether the plan's own layout launches and fits on its inputs as they now are. The fresh plan keeps it."""
    saved = load_plan(path)
    inputs, findings = _present_inputs(saved)
    gone = [finding for finding in findings if finding.message.endswith(GONE)]
    try:
        fresh = estimate_plan(inputs)
    except PlannerError as error:
        return Verdict([*gone, Finding("launch", f"It no longer launches: {error}")], None)
    if not fresh.prediction.fits:
        return Verdict([*gone, _unfit(fresh.prediction)], None)
    return Verdict(gone, fresh)


def _unfit(prediction: Prediction) -> Finding:
    if prediction.headroom_gib >= 0:
        return Finding("fit", f"It does not fit: each host needs {prediction.host_memory_gib:,.0f} GiB.")
    return Finding("fit", f"It does not fit: its headroom is {prediction.headroom_gib:.1f} GiB.")


def _planners_doing(saved: Plan, *, inputs_changed: bool) -> set[str]:
    """The kinds of finding that only a change of the planner explains. An estimate never claimed to win or to fit."""
    explained = {
        "prediction": True,
        "launch": not saved.imported,
        "fit": saved.prediction.fits and not inputs_changed,
        "beaten": saved.search is not None and not inputs_changed,
        "decision": saved.search is not None and not inputs_changed,
    }
    return {kind for kind, is_explained in explained.items() if is_explained}


def _compared(saved: Plan, tolerance: float, *, exact: bool) -> Verdict:
    inputs, findings = _present_inputs(saved)
    findings += _repriced(saved, tolerance + ROUNDING)
    try:
        fresh = recommend_plan(inputs, max(TOP, sum(each.kind != "trainer" for each in saved.alternatives)))
    except PlannerError as error:
        return Verdict([*findings, Finding("fit", f"Planning again fails: {error}")], None)
    old_s, new_s = saved.prediction.step_time_s, fresh.prediction.step_time_s
    differences = list(_differences(saved, fresh))
    if differences and new_s < _present_s(saved, old_s) * (1 - tolerance - ROUNDING):
        gain = _present_s(saved, old_s) / new_s - 1
        findings.append(
            Finding("beaten", f"A fresh plan is {gain:.1%} faster: {fresh.trainer}, {layout_text(fresh.layout)}.")
        )
    if exact:
        findings += [Finding("decision", difference) for difference in differences]
    return Verdict(findings, fresh)


def _present_inputs(saved: Plan) -> tuple[Inputs, list[Finding]]:
    """The plan's inputs, with those whose files have changed read again."""
    inputs, findings = inputs_of(saved), []
    reread: dict[str, tuple[str, dict[str, str]]] = {}
    for part, source in (("model", saved.model.source), ("cluster", saved.cluster.source)):
        if source is None:
            continue
        if not Path(source.path).is_file():
            findings.append(Finding("input", f"The {part} file {source.path} {GONE}"))
            if part == "model":
                inputs = replace(inputs, model=replace(inputs.model, source=None))
            else:
                inputs = replace(inputs, cluster=inputs.cluster.model_copy(update={"source": None}))
        elif source_of(Path(source.path)).sha256 != source.sha256:
            before = _contents(inputs_of(saved), part)
            if part == "model":
                inputs = replace(inputs, model=resolve_model(inputs.model.factory or source.path, saved.job.seq_len))
            else:
                inputs = replace(inputs, cluster=load_cluster(source.path))
            reread[part] = (source.path, before)
    if again := {key: value for key, value in saved.overrides.items() if key.partition(".")[0] in reread}:
        inputs = with_settings(inputs, again)
    for part, (path, before) in reread.items():
        if keys := [key for key, value in _contents(inputs, part).items() if value != before[key]]:
            findings.append(Finding("input", f"The {part} file {path} has changed: {', '.join(keys)}."))
    return inputs, findings


def _contents(inputs: Inputs, part: str) -> dict[str, str]:
    """What the model's or the cluster's file says, key by key, whatever its comments and spacing."""
    record = record_of(inputs.model) if part == "model" else inputs.cluster
    keys = record.model_dump(mode="json", exclude={"source", "assumed"})
    return {key: to_json(value, sort_keys=True) for key, value in keys.items()}


def _present_s(saved: Plan, otherwise_s: float) -> float:
    try:
        return step_of(saved).time_s
    except PlannerError:
        return otherwise_s


def _repriced(saved: Plan, tolerance: float) -> Iterator[Finding]:
    try:
        now = prediction_of(step_of(saved))
    except PlannerError as error:
        yield Finding("launch", f"It no longer launches: {error}")
        return
    if not now.fits:
        yield _unfit(now)
    for key in ("step_time_s", "peak_memory_gib"):
        old, new = getattr(saved.prediction, key), getattr(now, key)
        if abs(new - old) > tolerance * abs(old):
            moved = f" ({new / old - 1:+.1%})" if old else ""
            yield Finding("prediction", f"prediction.{key} has moved: {old:.4g} -> {new:.4g}{moved}")


def _differences(saved: Plan, fresh: Plan) -> Iterator[str]:
    if saved.trainer != fresh.trainer:
        yield f"trainer: {saved.trainer} -> {fresh.trainer}"
    for key, old in vars(saved.layout).items():
        if old != (new := getattr(fresh.layout, key)):
            yield f"layout.{key}: {value_text(old) or 'balanced'} -> {value_text(new) or 'balanced'}"
    if saved.layout != fresh.layout:
        return
    try:
        same = assignment_of(saved) == assignment_of(fresh)
    except PlannerError:
        same = False
    placed = {layer.name: layer for stage in fresh.stages for layer in stage.layers}
    for layer in () if same else (layer for stage in saved.stages for layer in stage.layers):
        for key in ("chunk", "recompute", "reshard", "offload"):
            if (old := getattr(layer, key)) != (new := getattr(placed.get(layer.name), key, None)):
                yield f"{layer.name}.{key}: {value_text(old)} -> {value_text(new)}"
