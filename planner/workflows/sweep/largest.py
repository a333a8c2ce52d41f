"""The longest sequence, or the largest micro-batch, with which some layout still fits."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

from planner.errors import PlannerError
from planner.plan.job import MAX_SEQ_LEN
from planner.search.space.layouts import divisors
from planner.workflows.inputs.resolve import Inputs
from planner.workflows.planning.nothing_fits import fitting

KEYS = ("job.seq_len", "layout.micro_batch")
LEAST_STEP = 128  # tokens
STEPS_PER_DOUBLING = 16  # so a length is found to 6%, about the error of the memory model
MOST_MICRO_BATCH = 4096

InputsAt = Callable[[dict[str, Any]], Inputs | PlannerError]


def largest_at(key: str, inputs_at: InputsAt) -> dict[str, int]:
    """The keys that set the largest value that fits, or else the least value. `inputs_at` adds keys to the job's."""
    inputs = inputs_at({})
    if isinstance(inputs, PlannerError):
        return {key: 1 if key == "layout.micro_batch" else LEAST_STEP}
    trials = _lengths(inputs) if key == "job.seq_len" else _micro_batches(inputs)

    def fails(keys: dict[str, int]) -> bool:
        tried = inputs_at(keys)
        try:
            return isinstance(tried, PlannerError) or fitting(tried) is None
        except PlannerError:
            return True

    return trials[max(0, bisect_left(trials, True, key=fails) - 1)]


def _lengths(inputs: Inputs) -> Sequence[dict[str, int]]:
    """Round lengths, which any usual degree of cp or tp divides."""
    if not inputs.job.seq_len or inputs.model.fixed_seq_len:
        raise PlannerError("bad_usage", f"{inputs.model.name} has no length to choose.", "Use --largest micro_batch.")
    most = inputs.model.max_seq_len or MAX_SEQ_LEN
    lengths = [min(LEAST_STEP, most)]
    while lengths[-1] < most:
        doubling = 1 << lengths[-1].bit_length() - 1
        lengths.append(min(most, lengths[-1] + max(LEAST_STEP, doubling // STEPS_PER_DOUBLING)))
    return [{"job.seq_len": length} for length in lengths]


def _micro_batches(inputs: Inputs) -> Sequence[dict[str, int]]:
    """Those that divide each device's share of the batch. A batch that nobody asked for is two of them a device."""
    devices = inputs.cluster.devices
    if "global_batch" in inputs.assumed:
        sizes = range(1, MOST_MICRO_BATCH + 1)
        return [{"layout.micro_batch": size, "job.global_batch": 2 * size * devices} for size in sizes]
    share, left = divmod(inputs.global_batch, devices)
    return [{"layout.micro_batch": size} for size in divisors(inputs.global_batch if left else share)]
