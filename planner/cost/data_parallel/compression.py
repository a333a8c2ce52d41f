"""What a compressor sends for one bucket of gradients, and what encoding and decoding it cost the device.

Messages that cannot be summed are all-gathered, so their bytes and their decoding both grow with the ranks.
"""

from __future__ import annotations

from collections.abc import Callable
from math import log2
from typing import NamedTuple

from planner.cost.layer.roofline import Kernels
from planner.plan.lossy import CASTS

DENSITY = 0.01  # the share of the gradients that top-k and random-k keep
INDEX_BYTES = 4
# Encoding and decoding, in seconds for up to 2^20 elements and in proportion above, as Espresso's scheduler prices
# them (bytedance/byteps, branch Espresso). Its GPU is not named: a V100 is assumed, and others scale by bandwidth.
PROFILED_ELEMENTS, PROFILED_BYTES_PER_S = 2**20, 0.9e12
RANDOM_S, SIGN_S, LEVELS_S, SCATTER_S = (54e-6, 34e-6), (130e-6, 140e-6), (450e-6, 170e-6), 34e-6
SELECTION_S = 5e-10  # exact top-k on a V100, per element and bit of their count (HKBU-HPML/ddl-benchmarks)
# Counted in PyTorch's hook: the residual is added, the input kept, read twice and rebuilt, and the residual taken.
POWERSGD_MOVED_BYTES = 44  # per element
# One QR with the small kernels around it. On two V100s, GRACE's PowerSGD takes 73 ms more than no coding at an
# assumed batch of 128 (sands-lab/grace-data), for two of these on each of ResNet-50's 54 matrices.
ORTHOGONALISATION_S = 0.68e-3
# Kept per parameter: an fp32 residual, or for DiLoCo the last common weights and the outer momentum.
STATE_BYTES = {"sign": 4, "1bit-adam": 4, "top-k": 4, "random-k": 4, "powersgd": 4, "diloco": 8}


class Bucket(NamedTuple):
    elements: float
    element_bytes: float
    low_rank: float = 0  # the values that PowerSGD sends for it
    matrices: float = 0  # that PowerSGD factorises


def _slowness(kernels: Kernels) -> float:
    return PROFILED_BYTES_PER_S / kernels.bytes_per_s


def _profiled_s(kernels: Kernels, time_s: float, elements: float) -> float:
    return time_s * max(1.0, elements / PROFILED_ELEMENTS * _slowness(kernels))


class Coded(NamedTuple):
    messages: tuple[tuple[str, float], ...]  # collectives with the size of their whole buffer, one after another
    coding_s: float


Codec = Callable[[Bucket, int, Kernels], Coded]


def uncompressed(bucket: Bucket, ranks: int, kernels: Kernels) -> Coded:
    return Coded((("all_reduce", bucket.elements * bucket.element_bytes),), 0)


def cast(bucket: Bucket, ranks: int, kernels: Kernels) -> Coded:
    moved_bytes = 2 * bucket.elements * (bucket.element_bytes + 2)
    return Coded((("all_reduce", 2 * bucket.elements),), kernels.stream_s(moved_bytes, 2))


def int8(bucket: Bucket, ranks: int, kernels: Kernels) -> Coded:
    """PyTorch's hook gathers the scales and then the bytes. It widens, shifts, scales and adds each rank's."""
    coding_s = kernels.stream_s(bucket.elements * (41 + 33 * ranks), 6 + 4 * ranks)
    return Coded((("all_gather", 8 * ranks), ("all_gather", ranks * bucket.elements)), coding_s)


def gathered(bits: float, costs_s: tuple[float, float]) -> Codec:
    """A quantiser whose every message each rank decodes."""

    def codec(bucket: Bucket, ranks: int, kernels: Kernels) -> Coded:
        coding_s = _profiled_s(kernels, costs_s[0] + ranks * costs_s[1], bucket.elements)
        return Coded((("all_gather", ranks * (bucket.elements * bits / 8 + 4)),), coding_s)

    return codec


def top_k(bucket: Bucket, ranks: int, kernels: Kernels) -> Coded:
    kept = max(1, DENSITY * bucket.elements)
    coding_s = SELECTION_S * _slowness(kernels) * bucket.elements * log2(bucket.elements + 1)
    coding_s += _profiled_s(kernels, RANDOM_S[0] + ranks * SCATTER_S, bucket.elements)
    return Coded(
        (("all_gather", ranks * kept * bucket.element_bytes), ("all_gather", ranks * kept * INDEX_BYTES)), coding_s
    )


def random_k(bucket: Bucket, ranks: int, kernels: Kernels) -> Coded:
    """All ranks draw the same indices, so the values can be summed."""
    size_bytes = max(1, DENSITY * bucket.elements) * bucket.element_bytes
    return Coded((("all_reduce", size_bytes),), _profiled_s(kernels, sum(RANDOM_S), bucket.elements))


def powersgd(bucket: Bucket, ranks: int, kernels: Kernels) -> Coded:
    """Three sums in turn: the tensors that are not factorised, the left factors and the right ones."""
    sums = 3 if bucket.matrices else 1
    device_s = kernels.stream_s(POWERSGD_MOVED_BYTES * bucket.elements, 0)
    coding_s = device_s + ORTHOGONALISATION_S * bucket.matrices
    return Coded((("all_reduce", bucket.low_rank * bucket.element_bytes / sums),) * sums, coding_s)


def one_bit_adam(bucket: Bucket, ranks: int, kernels: Kernels) -> Coded:
    """Each rank sums one part of all ranks' signs, and compresses that sum again for all to gather."""
    coding_s = _profiled_s(kernels, LEVELS_S[0] * (1 + 1 / ranks) + 2 * LEVELS_S[1], bucket.elements)
    return Coded((("all_to_all", bucket.elements / 8), ("all_gather", bucket.elements / 8)), coding_s)


CODECS: dict[str, Codec] = {
    "none": uncompressed,
    **dict.fromkeys(CASTS, cast),
    "int8": int8,
    "qsgd": gathered(8, LEVELS_S),  # 64 levels and a sign, in a byte
    "sign": gathered(1, SIGN_S),
    "1bit-adam": one_bit_adam,
    "top-k": top_k,
    "random-k": random_k,
    "powersgd": powersgd,
}
