"""The logs of Hugging Face's Trainer and of DeepSpeed, which often share a file."""

from __future__ import annotations

import re
from itertools import pairwise

from planner.workflows.measurements.logs.log import (
    NUMBER,
    Interval,
    Log,
    LogFormat,
    Size,
    by_step,
    intervals_of,
    last_number,
    number,
    stated,
)

FORGOTTEN = 15  # steps after which tqdm's moving mean gives the first under 1% of its weight
CLOCKED_S = 20  # from here on, the bar's whole seconds are fine enough
DILUTED = 50  # steps over which a mean may include the warm-up

_ENGINE_STEP = re.compile(rf"(?:global_step=|\b\d{{1,9}}/)(\d{{1,9}}), (?:RunningAvg\S+ Curr)?SamplesPerSec=({NUMBER})")
_PIPELINE_STEP = re.compile(rf"steps: (\d{{1,9}}) loss: \S+ iter time \(s\): ({NUMBER}) samples/sec: ({NUMBER})")
_BAR = re.compile(
    rf"(?:([A-Za-z)]: +)\d{{1,3}}%\|[^|\n]*\| *)?"
    rf"(?<!\d)(\d{{1,9}})/(\d{{1,9}}) \[([\d:]{{4,12}})<[\d:?]+, *({NUMBER})(s/it|it/s)"
)
_ENTRY = re.compile(r"\{[^{}]{0,2000}?train_runtime[^{}]{0,2000}\}")
_IS = r"""['"]? *[:=] *['"]?"""


def _clock_s(clock: str) -> float:
    return float(sum(float(part or 0) * 60**place for place, part in enumerate(reversed(clock.split(":")))))


def _engine_intervals(text: str, size: Size) -> list[Interval]:
    skipped = {int(step) for step in re.findall(r"OVERFLOW!(?s:.{0,600}?)global_step=(\d{1,9})", text)}
    rates = [(int(step), number(rate)) for step, rate in _ENGINE_STEP.findall(text)]
    times = [(step, size.global_batch / rate) for step, rate in rates if rate and step not in skipped]
    return intervals_of(times or ((int(step), number(time)) for step, time, _ in _PIPELINE_STEP.findall(text)))


def _bar_intervals(text: str) -> list[Interval]:
    """From the training's progress bar: the first that has no title. Evaluation draws others later."""
    bars = [bar for bar in _BAR.findall(text) if not bar[0] and number(bar[4])]
    total = last_number("Total optimization steps = ", text) or (int(bars[0][2]) if bars else 0)
    bars = [bar for bar in bars if int(bar[2]) == total]
    means_s = by_step((int(bar[1]), number(bar[4]) ** (1 if bar[5] == "s/it" else -1)) for bar in bars)
    clocks_s = by_step((int(bar[1]), _clock_s(bar[3])) for bar in bars)
    if late := [Interval(FORGOTTEN, time_s) for step, time_s in means_s.items() if step >= FORGOTTEN]:
        return late
    steps = [step for step in clocks_s if step >= 2]
    if len(steps) > 1 and (span_s := clocks_s[steps[-1]] - clocks_s[steps[0]]) >= CLOCKED_S:
        return [Interval(steps[-1] - steps[0], span_s / (steps[-1] - steps[0]))]
    return []


def _step_of(entry: str, size: Size) -> float | None:
    """The entry's step. A printed one has none, but its tokens give it, if they make whole batches."""
    steps = (last_number(f"num_input_tokens_seen{_IS}", entry) or 0) / size.global_batch / size.seq_len
    is_whole = abs(steps - round(steps)) <= 1e-3 * steps  # it prints four digits
    return last_number(rf"""['"]step{_IS}""", entry) or (round(steps) if is_whole else None)


def _entry_intervals(text: str, size: Size) -> list[Interval]:
    """From Trainer's own figures, which all count from the start: between its entries, or else over the whole run."""
    entries = [(_step_of(entry, size), last_number(f"train_runtime{_IS}", entry)) for entry in _ENTRY.findall(text)]
    clocks_s = by_step((int(step), clock_s) for step, clock_s in entries if step and clock_s)
    between = [
        Interval(step - before, (clock_s - before_s) / (step - before))
        for (before, before_s), (step, clock_s) in pairwise(clocks_s.items())
        if clock_s > before_s
    ]
    runtimes = re.findall(rf"train_runtime{_IS}(\d[\d:]{{0,12}}(?:\.\d+)?(?:e\+\d\d)?)", text)
    rate = last_number(f"train_samples_per_second{_IS}", text)
    if between or not (runtimes and rate):
        return between
    runtime_s = _clock_s(runtimes[-1])
    steps = round(runtime_s * rate / size.global_batch)
    return [Interval(steps, runtime_s / steps)] if steps >= DILUTED else []


def _implied_batch(text: str) -> float | None:
    """The batch that two rates give, where they have the digits for it."""
    samples, steps = (last_number(f"train_{unit}_per_second{_IS}", text) for unit in ("samples", "steps"))
    if samples and steps and samples / steps * 0.0005 / steps < 0.4:
        return samples / steps
    return None


def _read(text: str, size: Size) -> Log:
    log = Log()
    log.intervals = _engine_intervals(text, size) or _bar_intervals(text) or _entry_intervals(text, size)
    batch = last_number(r"Total train batch size \(.{0,60}\) = |\btrain_batch_size \.+ ", text)
    micro_batch = last_number(r"Instantaneous batch size per device = |train_micro_batch_size_per_gpu[ .]+", text)
    accumulation = last_number(r"Gradient Accumulation steps = |gradient_accumulation_steps \.+ ", text)
    log.job = stated(
        global_batch=batch or _implied_batch(text),
        trained_parameters=last_number("Number of trainable parameters = ", text),
        data_ranks=batch / micro_batch / accumulation if batch and micro_batch and accumulation else None,
    )
    log.layout = stated(micro_batch=micro_batch)
    if (zero := last_number(r"zero_optimization_stage \.+ ", text)) is not None:
        log.layout["zero"] = int(zero)
    if peaks := re.findall(f"MaxMemAllocated=({NUMBER})GB", text):
        log.peak_memory_gib = max(map(number, peaks)) or None
        log.memory_kind = "allocated"
    return log


_START = re.compile(r"\*\*\* Running training \*\*\*|DeepSpeed info: version")
_STEPS = re.compile("|".join((_ENGINE_STEP.pattern, _PIPELINE_STEP.pattern, r"\{'loss': ", "train_runtime")))
PROGRESS_BAR = re.compile(r"(?<![A-Za-z)]: )(?<![A-Za-z)]:  )(?<![A-Za-z)]:   )(?<!\d)\d{1,3}%\|[^|\n]*\| *\d+/\d+ \[")
TRAINER = LogFormat("Trainer or DeepSpeed", ("accelerate", "deepspeed"), _START, _STEPS, _read)
