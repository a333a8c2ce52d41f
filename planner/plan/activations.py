"""The activation policy of a block: for each of its modules, whether it is kept, recomputed or offloaded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from planner.model.graph import Model, Op

Recompute = Literal["none", "selective", "full"]


@dataclass(frozen=True)
class BlockModule:
    """A part of a block, known by the names of its operators."""

    ops: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()  # of more operators' names
    # Recomputing it frees its "output", which the next operator had saved, or all that it saved "inside".
    frees: Literal["output", "inside"] = "inside"

    def owns(self, op: Op) -> bool:
        return op.name in self.ops or op.name.startswith(self.prefixes)

    def is_in(self, ops: Sequence[Op]) -> bool:
        return any(map(self.owns, ops))


_ATTENTION = BlockModule(("attention", "cross_attention"))
_EXPERT_ACTIVATION = ("expert_glu", "expert_activation")
RECOMPUTABLE = {
    "attention": _ATTENTION,
    "latent": BlockModule(("q_up", "kv_up"), frees="output"),
    "norms": BlockModule(("attention_norm", "mlp_norm"), frees="output"),
    "mlp": BlockModule(("gate_up", "up", "glu", "activation", "activation_dropout", "down")),
    "expert_activation": BlockModule(_EXPERT_ACTIVATION, frees="output"),
    "shared_experts": BlockModule(prefixes=("shared_",)),
    "experts": BlockModule(("router", "dispatch", "combine", "latent_down", "latent_up"), ("expert_", "shared_")),
}
# Offloading a module moves what its operators saved to the host.
OFFLOADABLE = {
    "norms": RECOMPUTABLE["norms"],
    "qkv": BlockModule(("qkv",)),
    "attention": _ATTENTION,
    "projection": BlockModule(("attention_out",)),
    "expert_input": BlockModule(("expert_gate_up", "expert_up")),
    "expert_activation": BlockModule(_EXPERT_ACTIVATION),
}
MODULE_KEYS = {"recompute_modules": RECOMPUTABLE, "offload_modules": OFFLOADABLE}  # of a layout


def modules_in(model: Model, known: Mapping[str, BlockModule]) -> list[str]:
    """Those of these modules that some layer of the model has."""
    return [name for name, module in known.items() if any(module.is_in(body.ops) for body in model.bodies)]


def module_names(text: str) -> frozenset[str]:
    """The modules in a layout's `norms+mlp`."""
    return frozenset(filter(None, text.split("+")))


def modules_text(names: Iterable[str], known: Mapping[str, BlockModule]) -> str:
    """The modules as a layout spells them: in the table's order, with any unknown one last."""
    chosen = set(names)
    return "+".join([*(name for name in known if name in chosen), *sorted(chosen - known.keys())])


class ActivationPolicy(NamedTuple):
    recompute: Recompute = "none"
    recompute_modules: str = ""  # under `selective`; with none named, the trainer's own choice
    offload_modules: str = ""


KEEP_ALL = ActivationPolicy()
