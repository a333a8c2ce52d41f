"""Fits a few scales to a few measurements, moving each only as far as the evidence pushes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from planner.cluster.spec import Calibration

Array = NDArray[np.float64]

STEP = 0.02  # in a scale's logarithm, for the slopes
LIMIT = float(np.log(99))  # within what a cluster file accepts


def _huber(scores: Array) -> float:
    """Squares within one deviation and straight beyond, so that an outlier or a broken link does not rule the rest."""
    size = np.abs(scores)
    return float(np.sum(np.where(size < 1, size**2 / 2, size - 0.5)))


def fit_scales(
    start: Calibration, spreads: Mapping[str, float], scores: Callable[[Calibration], Sequence[float]]
) -> Calibration:
    """The most likely scales: reweighted Gauss-Newton steps on their logarithms.

    `spreads` says how far each scale's logarithm usually lies from `start`, and `scores` gives each measurement's
    error in its own standard deviations.
    """
    centre, spread = np.log([getattr(start, key) for key in spreads]), np.array(list(spreads.values()))

    def calibration(logs: Array, digits: int = 12) -> Calibration:
        scales = (float(f"{scale:.{digits}g}") for scale in np.exp(logs))
        return start.model_copy(update=dict(zip(spreads, scales, strict=True)))

    def residuals(logs: Array) -> Array:
        return np.concatenate([scores(calibration(logs)), (logs - centre) / spread])

    logs, now = centre, residuals(centre)
    for _ in range(20):
        slopes = np.array([(residuals(logs + STEP * axis) - now) / STEP for axis in np.eye(len(logs))]).T
        move = np.zeros_like(logs)
        for _ in range(10):
            weights = np.maximum(1, np.abs(now + slopes @ move)) ** -0.5
            move = np.linalg.lstsq(slopes * weights[:, None], -now * weights, rcond=None)[0]
        move /= max(1, np.abs(move).max())
        trials = (np.clip(logs + share * move, -LIMIT, LIMIT) for share in (1, 0.5, 0.2))
        better = ((trial, then) for trial in trials if _huber(then := residuals(trial)) < _huber(now) - 1e-3)
        if not (found := next(better, None)):
            break
        logs, now = found
    return calibration(logs, 4)
