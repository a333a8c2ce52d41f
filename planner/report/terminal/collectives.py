"""Collective times by algorithm and size, and predicted beside measured sweeps."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median

from planner.report import text
from planner.workflows.measurements.collective_runs import Answer
from planner.workflows.measurements.collectives import Crossover, Survey, Timing


def _cell(timing: Timing) -> str:
    return f"{text.seconds(timing.time_us / 1e6)} ({text.figure(round(timing.bus_gb_s, 2))})"


def _changes(crossovers: list[Crossover], only: Timing) -> str:
    if not crossovers:
        return f"{only.algorithm}/{only.protocol} at every size."
    steps = (f"{each.above} from {text.size(each.size_bytes)}" for each in crossovers)
    return f"{', then '.join([crossovers[0].below, *steps])}."


def show_surveys(surveys: Sequence[Survey], notes: Sequence[str]) -> None:
    for index, survey in enumerate(surveys):
        if index:
            text.line()
        where = f"{survey.nodes:,} NVLink domains or nodes" if survey.nodes > 1 else "one node or NVLink domain"
        text.paragraph(f"{survey.op} on {survey.ranks:,} ranks in {where}; slowest link: {survey.link}", bold=True)
        text.paragraph("Predicted time (bus bandwidth in GB/s)")
        names = [timing.algorithm for timing in survey.sizes[0].algorithms]
        rows = [
            [text.size(row.size_bytes), *map(_cell, row.algorithms), row.default.algorithm, row.best.algorithm]
            for row in survey.sizes
        ]
        text.table(["size", *names, "default", "best"], rows, right=range(len(names) + 1))
        text.paragraph(f"NCCL's default: {_changes(survey.default_crossovers, survey.sizes[0].default)}")
        if survey.best_crossovers != survey.default_crossovers:
            text.paragraph(f"The best: {_changes(survey.best_crossovers, survey.sizes[0].best)}")
    if any(each.algorithm in ("two-level", "halving-doubling") for one in surveys for each in one.sizes[0].algorithms):
        text.paragraph("NCCL has no two-level or halving-doubling algorithm: they are priced for comparison.")
    for note in notes:
        text.paragraph(note)


def show_answers(answers: Sequence[Answer]) -> None:
    rows, errors = [], []
    for answer in answers:
        if not answer.sweep:
            text.warn(answer.error)
            continue
        sweep = answer.sweep
        for index, (size, time_us) in enumerate(zip(sweep.sizes_bytes, answer.times_us, strict=True)):
            measured = ["", ""]
            if sweep.measured_us:
                errors.append(time_us / sweep.measured_us[index] - 1)
                measured = [text.seconds(sweep.measured_us[index] / 1e6), f"{errors[-1]:+.0%}"]
            rows.append(
                [answer.id, sweep.op, str(sweep.ranks), text.size(size), text.seconds(time_us / 1e6), *measured]
            )
    text.table(["id", "op", "ranks", "size", "predicted", "measured", "error"], rows, right=range(2, 7))
    if errors:
        text.paragraph(f"Median error {median(map(abs, errors)):.1%} over {len(errors)} times.")
