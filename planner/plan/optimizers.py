"""The optimizers that a job can use: what each keeps for a parameter, and where."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

OptimizerName = Literal[
    "adamw", "adamw-8bit", "adafactor", "sgd", "muon", "adamw-foreach", "adamw-4bit", "paged-adamw", "paged-adamw-8bit"
]


@dataclass(frozen=True, eq=False)
class Optimizer:
    name: OptimizerName
    moments: int = 0  # tensors of the weight's own size and type
    fixed_bytes: float = 0  # per parameter, of state whose type the optimizer chooses, with its scales
    step_copies: int = 0  # tensors of the weight's size and type that all exist at once during its step
    is_paged: bool = False  # its state is in unified memory, which moves to the host when the device is full
    updates_whole_matrices: bool = False  # so its state is sharded by tensor, and each gradient is summed whole
    package: str = ""  # that implements it, if not PyTorch or the trainer

    def state_bytes(self, weight_bytes: float) -> float:
        """Per parameter, beside weights of so many bytes."""
        return self.moments * weight_bytes + self.fixed_bytes


_ALL = (
    Optimizer("adamw", moments=2),
    Optimizer("adamw-foreach", moments=2, step_copies=1),  # PyTorch's unfused step takes every denominator at once
    Optimizer("adamw-8bit", fixed_bytes=2.03, package="bitsandbytes"),
    Optimizer("adamw-4bit", fixed_bytes=1.06, package="torchao"),
    Optimizer("paged-adamw", fixed_bytes=8, is_paged=True, package="bitsandbytes"),
    Optimizer("paged-adamw-8bit", fixed_bytes=2.03, is_paged=True, package="bitsandbytes"),
    Optimizer("adafactor", fixed_bytes=0.01),
    Optimizer("sgd", moments=1),
    Optimizer("muon", moments=1, updates_whole_matrices=True),
)
OPTIMIZERS: dict[str, Optimizer] = {optimizer.name: optimizer for optimizer in _ALL}
