"""The terminal view of a probe's timings."""

from __future__ import annotations

from planner.cost.network.collectives import bus_factor
from planner.report import text
from planner.workflows.measurements.probe import Probed


def show_timings(probed: Probed) -> None:
    reading = probed.slowest
    text.heading(f"Measured on the slowest {reading.product}")
    rates = f"{text.figure(reading.half_tflops)} TFLOP/s at 16 bits and {text.figure(reading.fp32_tflops)} in fp32"
    text.paragraph(f"Matmuls reach {rates}; memory moves {text.figure(reading.memory_bytes_s / 1e9)} GB/s.", "  ")
    rows = [
        [
            *(
                each.op,
                str(each.ranks),
                str(each.nodes),
                text.seconds(each.times_s[0]),
                text.size(each.sizes_bytes[-1]),
            ),
            text.figure(each.sizes_bytes[-1] / each.times_s[-1] * bus_factor(each.op, each.ranks) / 1e9),
            f"{error:.0%}",
        ]
        for each, error in zip(reading.collectives, probed.errors, strict=True)
    ]
    if rows:
        header = ["collective", "ranks", "nodes", "latency", "largest", "bus GB/s there", "the file's median error"]
        text.table(header, rows, right=range(1, 7))
    else:
        text.paragraph("One rank measures no link. Start several with torchrun.", "  ")
