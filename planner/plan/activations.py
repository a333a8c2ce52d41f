"""The activation policy of a block: for each of its modules, whether it is kept, recomputed or offloaded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from planner.model.graph import Op

Recompute = Literal["none", "selective", "full"]


@dataclass(frozen=True)
class Module:
    """A part of a block, known by the names of its operators."""

    ops: tuple[str, ...] = ()
    prefix: str | None = None  # of more operators' names
    # Recomputing it frees its "output", which the next operator had saved, or all that it saved "inside".
    frees: Literal["output", "inside"] = "inside"

    def owns(self, op: Op) -> bool:
        return op.name in self.ops or (self.prefix is not None and op.name.startswith(self.prefix))

    def is_in(self, ops: Sequence[Op]) -> bool:
        return any(map(self.owns, ops))


RECOMPUTABLE = {
    "attention": Module(("attention", "cross_attention")),
    "latent": Module(("q_up", "kv_up"), frees="output"),
    "norms": Module(frees="output"),
    "expert_activation": Module(("expert_glu", "expert_activation"), frees="output"),
}


class ActivationPolicy(NamedTuple):
    recompute: Recompute = "none"
    modules: frozenset[str] = frozenset()  # that `selective` recomputes; with none named, the trainer's own choice


KEEP_ALL = ActivationPolicy()
