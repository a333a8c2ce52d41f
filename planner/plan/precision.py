"""The precisions that a job can train in: the bytes of each tensor, the matmul rate, and the devices that have it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from planner.cluster.device import Device

PrecisionName = Literal["fp32", "fp16", "bf16", "fp8"]


@dataclass(frozen=True, eq=False)
class Quantisation:
    """How the blocks' matmuls narrow their operands. All else stays in the precision's base type."""

    operand_bytes: float  # per element, with its share of the scales
    peak_tflops: Callable[[Device], float | None]  # None on a device that lacks the format
    cast_bytes: float  # moved per element: it is read in 16 bits, and written plain and transposed


@dataclass(frozen=True, eq=False)
class Precision:
    name: PrecisionName
    base: Literal["fp32", "fp16", "bf16"]  # the type of activations, and of weights outside quantised matmuls
    element_bytes: int  # of the base type
    quantisation: Quantisation | None = None

    @property
    def is_mixed(self) -> bool:
        """Whether the passes run in a narrower type than the optimizer."""
        return self.element_bytes < 4

    def runs_on(self, device: Device) -> bool:
        if self.quantisation:
            return bool(self.quantisation.peak_tflops(device))
        return device.bf16 or self.base != "bf16"

    def uses_tensor_cores(self, device: Device) -> bool:
        """At fp32 only TF32 does, which came with bf16."""
        return self.is_mixed or device.bf16

    def base_tflops(self, device: Device) -> float:
        """The peak rate of a matmul in the base type. TF32 has half the 16-bit rate."""
        if self.is_mixed:
            return device.fp16_tflops
        return max(device.fp32_tflops, device.fp16_tflops / 2) if device.bf16 else device.fp32_tflops


_ALL = (
    Precision("fp32", "fp32", 4),
    Precision("fp16", "fp16", 2),
    Precision("bf16", "bf16", 2),
    Precision("fp8", "bf16", 2, Quantisation(1, lambda device: device.fp8_tflops, cast_bytes=4)),
)
PRECISIONS: dict[str, Precision] = {precision.name: precision for precision in _ALL}
