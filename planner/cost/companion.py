"""The frozen model that reads every sample beside the trained one: DPO's reference, or a teacher.

Its layers are dealt out over the trained model's, so that a step stays a sum over those.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from planner.cost.layer.layer_types import LayerType
from planner.model.graph import Body, Model
from planner.model.load import load_model
from planner.model.record import model_of
from planner.plan.job import Job


class Companion(NamedTuple):
    """What runs with one layer of the trained model."""

    bodies: tuple[tuple[Body, float], ...] = ()  # each with the number of times
    has_own_weights: bool = False  # a reference has none if it is the trained model with its adapters switched off

    @property
    def parameters(self) -> float:
        return sum(times * body.parameters for body, times in self.bodies) * self.has_own_weights


def teacher_of(job: Job) -> Model:
    assert job.teacher
    return model_of(job.teacher_model) if job.teacher_model else load_model(job.teacher)


def companions_of(model: Model, job: Job, layer_types: tuple[LayerType, ...]) -> dict[LayerType, Companion]:
    """The companion of each type of layer; none for a task that runs one model."""
    if job.objective.companion is None:
        return {}
    if job.objective.companion == "reference":
        return {each: Companion(((each.body, 1),), job.adapter == "none") for each in set(layer_types)}
    own_counts = Counter(layer.role for layer in model.layers)
    counts = Counter((layer.role, layer.body) for layer in teacher_of(job).layers)
    by_role = {
        role: tuple((body, count / own_counts[role]) for (its_role, body), count in counts.items() if its_role == role)
        for role in own_counts
    }
    return {each: Companion(by_role[each.role], has_own_weights=True) for each in set(layer_types)}
