"""What a job trains for: the sequences in a sample, and the model that runs beside the trained one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

TaskName = Literal["pretrain", "sft", "dpo", "distill"]


@dataclass(frozen=True, eq=False)
class Task:
    name: TaskName
    fine_tunes: bool = True  # it starts from a checkpoint
    sequences: int = 1  # in one sample
    companion: Literal["reference", "teacher"] | None = None  # a frozen model that also reads every sample
    logit_copies: float = 0  # 16-bit tensors of the logits' size that an unchunked loss holds beyond cross-entropy's


_ALL = (
    Task("pretrain", fine_tunes=False),
    Task("sft"),
    Task("dpo", sequences=2, companion="reference", logit_copies=2),  # the reference's logits, in fp32
    # In fp32, for both models: the logits, their quotient by the temperature and their log-softmax. The divergence
    # makes three more, against cross-entropy's three and a half in all.
    Task("distill", companion="teacher", logit_copies=11),
)
TASKS: dict[str, Task] = {task.name: task for task in _ALL}
