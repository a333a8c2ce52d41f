"""The methods of `compare`, the fastest first."""

from __future__ import annotations

from planner.report import text
from planner.workflows.compare.compare import PAYS, SPEEDS_GBPS, Comparison, Ranked
from planner.workflows.inputs.resolve import Inputs


def show_comparison(comparison: Comparison, inputs: Inputs) -> None:
    devices = " and ".join(device.name for device in inputs.cluster.device_kinds)
    nodes = text.counted(comparison.nodes, "node")
    text.paragraph(f"{comparison.model} on {comparison.devices:,} × {devices} ({nodes}), data-parallel", bold=True)
    for name, value in _fields(comparison, inputs).items():
        text.paragraph(value, f"  {name:<11}")
    text.line()
    header = ["method", "step", "efficiency", "sent", "memory", "break-even", "pays", "launch"]
    text.table(header, [_row(each) for each in comparison.methods], right=(1, 2, 3, 4, 5))
    text.line()
    notes = [
        "* is lossy or stale. Break-even is how many more steps it may need before the best lossless method is as "
        "quick; whether it needs them is not predicted. `recommend` uses it only under --allow NAME.",
        "Sent is per device and step. 'compare only': no trainer can launch it for this job.",
    ]
    if comparison.varied_link:
        notes.append(
            f"Pays: where it gains {PAYS:.0%} on the method named, as {comparison.varied_link} goes from "
            f"{SPEEDS_GBPS[0]:g} to {SPEEDS_GBPS[-1]:,}. Server methods use {comparison.servers:,} more machines, "
            "colocated-ps none."
        )
    if not all(each.fits for each in comparison.methods):
        notes.append("! does not fit the device. `planner recommend` also tries tensor and pipeline parallelism.")
    for note in (*notes, *comparison.notes):
        text.paragraph(note)


def _fields(comparison: Comparison, inputs: Inputs) -> dict[str, str]:
    job, fitting = inputs.job, [each for each in comparison.methods if each.lossless and each.fits]
    launched = next((each for each in fitting if each.targets), None)
    best = "no lossless method fits"
    if fitting:
        best = f"{fitting[0].name}, {text.seconds(fitting[0].step_time_s)} a step, of the lossless methods"
    if launched and launched is not fitting[0]:
        best += f"; {launched.name}, {text.seconds(launched.step_time_s)}, of those that a trainer can launch"
    samples = f"sequences of {job.seq_len:,} tokens" if job.seq_len else "samples"
    assumed = f" (assumed: {', '.join(inputs.assumed)})" if inputs.assumed else ""
    return {
        "Best": best,
        "Job": f"{comparison.global_batch:,} {samples}, {job.precision}, {job.optimizer}, "
        f"micro_batch={comparison.micro_batch} recompute={comparison.recompute}{assumed}",
        "Alone": f"{text.seconds(comparison.single_device_step_time_s)} a step on one device; "
        f"{text.size(comparison.gradient_bytes)} of gradients",
        "Intensity": f"{text.figure(comparison.model_intensity)} multiply-adds per parameter and sample",
        "Ratio": f"communication to computation {comparison.communication_to_computation:.2g} by count, "
        f"{comparison.communication_to_computation_time:.2g} by time; the limit is {comparison.limiting_link}",
    }


def _row(method: Ranked) -> list[str]:
    ratio = method.break_even_step_ratio
    pays = f"{method.pays} {method.threshold_gbps:,g} Gb/s" if method.threshold_gbps else method.pays
    return [
        method.name if method.lossless else f"{method.name} *",
        text.seconds(method.step_time_s),
        f"{method.scaling_efficiency:.1%}",
        text.size(method.sent_bytes),
        f"{'' if method.fits else '! '}{method.peak_memory_gib:,.1f} GiB",
        "" if ratio is None else f"{ratio - 1:+,.0%}" if ratio > 1 else "no gain",
        f"{pays}, vs {method.against}" if pays else "",
        ", ".join(method.targets) or "compare only",
    ]
