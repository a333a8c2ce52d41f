"""The roofline: how long one kernel takes on one device."""

from __future__ import annotations

from dataclasses import dataclass

from planner.cluster.device import Device
from planner.cost.constants import Constants
from planner.cost.software import has_async_mma
from planner.plan.job import AttentionKernel, Precision

CUDA_CORE_TILE = 64  # without tensor cores a smaller tile still keeps the arithmetic fed
TILE = 128  # rows and columns of the output tile that one SM computes
SPLIT_DEPTH = 4096  # a deeper reduction is split over idle SMs
ALIGNMENT_BYTES = 16  # of a matrix's rows, for the fast tensor-core kernels


@dataclass(frozen=True, eq=False)
class Kernels:
    device: Device
    constants: Constants
    element_bytes: int  # of activations
    flops_per_s: float  # of a large matmul
    fp8_flops_per_s: float
    bytes_per_s: float
    kernel_s: float
    tensor_cores: bool = True

    def stream_s(self, size_bytes: float, kernels: float = 1) -> float:
        """Elementwise kernels that move so many bytes between them."""
        return size_bytes / (self.bytes_per_s * self.constants.streaming) + kernels * self.kernel_s

    def matmul_s(self, rows: float, depth: float, columns: float, count: float = 1, *, fp8: bool = False) -> float:
        """`count` products of rows × depth by depth × columns, in one kernel."""
        constants = self.constants
        tile = TILE if self.tensor_cores else CUDA_CORE_TILE
        tail_waves = 0 if has_async_mma(self.device) else constants.tail_waves  # an H200 shows none
        idle_outputs = tail_waves * self.device.sms * tile * tile
        flops = 2 * (count * rows * columns * depth + idle_outputs * min(depth, SPLIT_DEPTH))
        math_s = flops / (self.fp8_flops_per_s if fp8 else self.flops_per_s)
        operand_bytes = 1 if fp8 else self.element_bytes
        moved_bytes = count * ((rows + columns) * depth * operand_bytes + rows * columns * self.element_bytes)
        memory_s = moved_bytes / (self.bytes_per_s * constants.streaming)
        unhidden = constants.matmul_traffic * self.tensor_cores  # CUDA cores are slow enough to hide every load
        return max(math_s, memory_s) + unhidden * min(math_s, memory_s) + self.kernel_s

    @property
    def conv_rate(self) -> float:
        """Tensor cores need their operands rearranged and padded, which CUDA cores do not."""
        return self.constants.conv_rate if self.tensor_cores else 1.0

    def alignment_slowdown(self, *widths: float) -> float:
        misaligned = self.element_bytes == 2 and any(round(width) * 2 % ALIGNMENT_BYTES for width in widths)
        older = self.constants.old_mma_rate if has_async_mma(self.device) else 1  # it falls back to Ampere's kernels
        return self.constants.misaligned / older if misaligned else 1.0

    def attention_flops_per_s(self, kernel: AttentionKernel) -> float:
        constants, is_new = self.constants, has_async_mma(self.device)
        if kernel in ("flash3", "cudnn"):
            return self.flops_per_s * (constants.flash3_rate if is_new else constants.flash2_rate)
        rate = constants.flash1_rate if kernel == "flash1" else constants.flash2_rate
        return self.flops_per_s * rate * (constants.old_mma_rate if is_new else 1)


def kernels_of(device: Device, precision: Precision, constants: Constants, time_scale: float = 1) -> Kernels:
    """At fp32, matmuls use TF32, at half the 16-bit rate, on the devices that have it: those with bf16."""
    peak_tflops = device.fp16_tflops
    if precision == "fp32":
        peak_tflops = max(device.fp32_tflops, peak_tflops / 2) if device.bf16 else device.fp32_tflops
    throttled = getattr(constants, f"{device.architecture}_sustained", 1)
    tensor_cores = precision != "fp32" or device.bf16
    sustained = constants.sustained * throttled if tensor_cores else 1
    reached = 1e12 * device.matmul_efficiency * sustained / time_scale
    return Kernels(
        device,
        constants,
        element_bytes=4 if precision == "fp32" else 2,
        flops_per_s=peak_tflops * reached,
        fp8_flops_per_s=(device.fp8_tflops * constants.fp8_rate if device.fp8_tflops else peak_tflops) * reached,
        bytes_per_s=device.memory_tb_s * 1e12 / time_scale,
        kernel_s=constants.kernel_s * time_scale,
        tensor_cores=tensor_cores,
    )
