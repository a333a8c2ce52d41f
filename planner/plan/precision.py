"""The precisions that a job can train in: the bytes of each tensor, the matmul rate, and the devices that have it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from planner.cluster.device import Device

PrecisionName = Literal["fp32", "fp16", "bf16", "fp8", "fp8-blockwise", "mxfp8", "nvfp4"]


@dataclass(frozen=True, eq=False)
class Quantisation:
    """How the blocks' matmuls narrow their operands. All else stays in the precision's base type."""

    operand_bytes: float  # per element, with its share of the scales
    peak_tflops: Callable[[Device], float | None]  # None on a device that lacks the format
    cast_bytes: float  # moved per element: it is read in 16 bits, and written plain and transposed
    gathered_bytes: float  # per weight, where the weights are held so
    # Who applies the scales of its blocks: nobody if a tensor has one scale, the tensor cores, or the kernel's code.
    block_scales: Literal["none", "hardware", "software"] = "none"

    def held_bytes(self, device: Device) -> float:
        """Per weight, plain and transposed. Blackwell's matmuls can transpose a tensor that has one scale."""
        transposes = self.block_scales == "none" and device.architecture == "blackwell"
        return self.operand_bytes * (1 if transposes else 2)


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

    @property
    def has_hardware_scales(self) -> bool:
        """Whether the tensor cores apply a scale to each small block, as in mxfp8 and nvfp4."""
        return bool(self.quantisation and self.quantisation.block_scales == "hardware")

    @property
    def operand_bits(self) -> int:
        """Of an element in the blocks' matmuls, without the scales."""
        return int(2 * self.quantisation.operand_bytes) * 4 if self.quantisation else 8 * self.element_bytes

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


def _fp8_since_hopper(device: Device) -> float | None:
    return device.fp8_tflops if device.architecture in ("hopper", "blackwell") else None


def _fp8_on_blackwell(device: Device) -> float | None:
    return device.fp8_tflops if device.fp4_tflops else None


_ALL = (
    Precision("fp32", "fp32", 4),
    Precision("fp16", "fp16", 2),
    Precision("bf16", "bf16", 2),
    Precision("fp8", "bf16", 2, Quantisation(1, lambda device: device.fp8_tflops, cast_bytes=4, gathered_bytes=1)),
    # An fp32 scale for 128 elements.
    Precision("fp8-blockwise", "bf16", 2, Quantisation(1 + 4 / 128, _fp8_since_hopper, 4, 1, "software")),
    # A one-byte scale for 32. The two copies are scaled apart, so they are made from a weight gathered in 16 bits.
    Precision("mxfp8", "bf16", 2, Quantisation(1 + 1 / 32, _fp8_on_blackwell, 4, 2, "hardware")),
    # A one-byte scale for 16, and one for the tensor, which takes a first pass over it.
    Precision("nvfp4", "bf16", 2, Quantisation(9 / 16, lambda device: device.fp4_tflops, 5, 9 / 16, "hardware")),
)
PRECISIONS: dict[str, Precision] = {precision.name: precision for precision in _ALL}
