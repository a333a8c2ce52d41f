"""Fits the scales of activations and of state to peaks that were measured, and to runs that fitted or did not."""

from __future__ import annotations

from collections.abc import Sequence
from math import erfc, sqrt
from statistics import median
from typing import NamedTuple

import numpy as np

from planner.cluster.spec import Calibration
from planner.cost.memory.overhead import GIB
from planner.cost.step import Step
from planner.workflows.measurements.fit import Array

# In logarithms: how far a code base's scale usually lies from ours, and one run's peak from the corrected model.
ACTIVATION_SPREAD = 0.35
STATE_SPREAD = 0.1
PEAK_NOISE = 0.03
EDGE_NOISE = 0.04  # whether a run near the capacity fails also depends on fragmentation
STRAY = 1e-4  # the likelihood of an observation that no scale explains
ACTIVATION_SCALES = (0.4, 6.0)
STATE_SCALES = (0.7, 2.0)  # sharding leaves little to save; a second copy of everything is the worst
GRID = 81
OVER = 1.01  # the least that a failed run is priced at, of its device

_LEFT_OUT = {"allocated": ("slack", "context"), "reserved": ("context",), "device": ()}


class Seen(NamedTuple):
    """What one run showed of its memory."""

    step: Step  # priced under the calibration that the fit starts from
    oom: bool
    peak_gib: float | None
    kind: str
    is_bound: bool  # whether the peak was at least that


def _peaks_bytes(step: Step, kind: str, activations: Array, state: Array) -> list[Array]:
    """Each stage's peak, with its activations and its state so many times as large."""
    pricing = step.pricing
    peaks = []
    for stage in step.stages:
        parts = stage.memory_bytes
        activation_bytes = parts["activations"] + parts["temporaries"]
        state_bytes = parts["weights"] + parts["gradients"] + parts["optimizer"]
        if kind != "allocated":
            activation_bytes *= pricing.activation_reserve / pricing.calibration.activation_scale
            state_bytes *= pricing.state_reserve / pricing.calibration.state_scale
        now_bytes = sum(size for name, size in parts.items() if name not in _LEFT_OUT[kind])
        peaks.append(now_bytes + (activations - 1) * activation_bytes + (state - 1) * state_bytes)
    return peaks


def _fill(step: Step, activations: Array, state: Array) -> Array:
    peaks = _peaks_bytes(step, "device", activations, state)
    return np.max([peak / step.capacity_bytes(rank) for rank, peak in enumerate(peaks)], axis=0)  # type: ignore[no-any-return]


def _above(scores: Array) -> Array:
    """The chance that a normal draw lies below each score."""
    knots = np.linspace(-6, 6, 241)
    return np.interp(scores, knots, [erfc(-knot / sqrt(2)) / 2 for knot in knots])


def _log_likelihood(seen: Seen, activations: Array, state: Array) -> Array:
    overflow = np.log(_fill(seen.step, activations, state)) / EDGE_NOISE
    if seen.peak_gib:
        peak_bytes = np.max(_peaks_bytes(seen.step, seen.kind, activations, state), axis=0)
        score = np.log(peak_bytes / GIB / seen.peak_gib) / PEAK_NOISE
        if not seen.is_bound:
            return _student(score)
        return np.log(STRAY + _above(score) * _above(overflow if seen.oom else -overflow))
    return np.log(STRAY + _above(overflow if seen.oom else -overflow))


def _student(scores: Array) -> Array:
    """The log density of Student's t with four degrees of freedom, whose tails allow for a surprise."""
    return -2.5 * np.log1p(scores**2 / 4)


def _is_informative(seen: Seen) -> bool:
    """Whether it says more than that a run which we price as fitting did fit."""
    return seen.oom or bool(seen.peak_gib) or seen.step.fill > 1


def fitted_memory(start: Calibration, runs: Sequence[Seen]) -> Calibration:
    """The mean scales, given the runs, with the uncertainty that is left."""
    if not any(map(_is_informative, runs)):
        return start
    axes = (
        np.geomspace(*ACTIVATION_SCALES, GRID) / start.activation_scale,
        np.geomspace(*STATE_SCALES, GRID) / start.state_scale,
    )
    activations, state = (each.ravel() for each in np.meshgrid(*axes))
    log_density = _student(np.log(activations) / ACTIVATION_SPREAD) + _student(np.log(state) / STATE_SPREAD)
    log_density += sum(_log_likelihood(seen, activations, state) for seen in runs)
    weights = np.exp(log_density - log_density.max())
    weights /= weights.sum()
    means = [np.exp([weights @ np.log(each)]) for each in (activations, state)]
    means = _with_failures_over(runs, *means)

    def spread(seen: Seen) -> float:
        logs = np.log(_fill(seen.step, activations, state))
        return float(np.sqrt(weights @ (logs - weights @ logs) ** 2 + EDGE_NOISE**2))

    return start.model_copy(
        update={
            "activation_scale": round(start.activation_scale * float(means[0][0]), 3),
            "state_scale": round(start.state_scale * float(means[1][0]), 3),
            "memory_spread": round(median(map(spread, runs)), 3),
        }
    )


def _with_failures_over(runs: Sequence[Seen], activations: Array, state: Array) -> list[Array]:
    """The activations' scale, raised until no failed run fits, if every other run then still does."""
    raised = activations * np.geomspace(1, 2, GRID)
    agrees = np.ones(GRID, dtype=bool)
    for seen in runs:
        fill = _fill(seen.step, raised, state)
        agrees &= fill >= OVER if seen.oom else fill <= 1
    return [raised[agrees][:1] if agrees.any() else activations, state]
