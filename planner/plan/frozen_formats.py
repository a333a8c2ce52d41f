"""How weights that are not trained are stored, if not in the job's own precision."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

FrozenFormatName = Literal["nf4", "nf4-single", "int8", "fp32"]


@dataclass(frozen=True, eq=False)
class FrozenFormat:
    name: FrozenFormatName
    bits: int
    scale_bytes: float = 0  # per weight

    @property
    def is_quantised(self) -> bool:
        """Whether it holds only the blocks' matrices, which are unpacked for each use."""
        return self.bits < 16

    @property
    def weight_bytes(self) -> float:
        return self.bits / 8 + self.scale_bytes


_ALL = (
    FrozenFormat("nf4", 4, 0.016),  # a doubly quantised scale per 64 weights (the QLoRA paper's 4.127 bits)
    FrozenFormat("nf4-single", 4, 4 / 64),  # the scale stays in fp32
    FrozenFormat("int8", 8),  # LLM.int8(), with one scale a row
    FrozenFormat("fp32", 32),
)
FROZEN_FORMATS: dict[str, FrozenFormat] = {each.name: each for each in _ALL}
