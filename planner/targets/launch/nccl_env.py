"""The environment that realises a plan's collective choices."""

from __future__ import annotations

from planner.plan.layout import FORCEABLE, TUNED, TWO_LEVEL
from planner.targets.target import Case

# NCCL_ALGO binds every group of the process, and a call that no listed algorithm suits fails. Only these suit all.
UNIVERSAL = ("ring", "tree")


def _nccl_name(name: str) -> str:
    """NCCL's own names have no hyphens or underscores."""
    return name.replace("-", "").replace("_", "")


def _forced(case: Case) -> dict[str, str]:
    choices = {op: getattr(case.layout, op) for op in FORCEABLE}
    return {op: choice for op, choice in choices.items() if choice not in ("default", TUNED, TWO_LEVEL)}


def is_tuned(case: Case) -> bool:
    return any(getattr(case.layout, op) == TUNED for op in FORCEABLE)


def is_for_communication(variable: str) -> bool:
    return variable.startswith(("NCCL_", "CUDA_", "UB_"))


def objections(case: Case) -> list[str]:
    if case.layout.in_network != "none" and not case.cluster.in_network_groups:
        return ["The cluster's switches do not reduce (in_network_groups is 0). Use in_network=none."]
    return []


def environment(case: Case) -> dict[str, str | None]:
    """None unsets a variable. A bare algorithm in NCCL_ALGO would bind every operation, so each is named."""
    forced = _forced(case)
    sets = [f"{_nccl_name(op)}:{_nccl_name(name)}{'' if name in UNIVERSAL else ',ring'}" for op, name in forced.items()]
    variables = {"NCCL_ALGO": ";".join(sets) or None}
    if case.layout.in_network != "none":
        variables["NCCL_COLLNET_ENABLE"] = "1"
    if case.cluster.topology == "rail-only":
        variables |= {"NCCL_CROSS_NIC": "0", "NCCL_PXN_DISABLE": "0"}
    return variables


def notes(case: Case) -> list[str]:
    forced = _forced(case)
    found = ["NCCL_ALGO names operations, which needs NCCL 2.24 or later."] if forced else []
    if forced and case.cluster.fabric == "efa":
        found.append(
            "Any NCCL_ALGO switches the tuner of AWS's NCCL plugin off for every operation. That is not priced."
        )
    if is_tuned(case):
        found.append("nccl.sh builds nccl_tuner.c on each node, which needs a C compiler (CC) and NCCL 2.22 or later.")
    if is_tuned(case) and case.cluster.fabric == "efa":
        found.append("That tuner takes the place of the one in AWS's NCCL plugin, for every call. That is not priced.")
    if case.layout.priority_streams:
        found.append("High-priority streams are not priced: measure what they gain.")
    return found + [
        f"Some groups cannot run {name}, so NCCL_ALGO allows ring for {op} too, and NCCL picks between the two."
        for op, name in forced.items()
        if name not in UNIVERSAL
    ]


def forced_by(setting: str) -> dict[str, str]:
    """The layout keys that a value of NCCL_ALGO stands for. A bare name binds each operation that has it."""
    forced = {}
    for part in setting.lower().split(";"):
        scope, _, names = part.strip().rpartition(":")
        for op, algorithms in FORCEABLE.items():
            for algorithm in algorithms:
                if scope in ("", _nccl_name(op)) and names.removesuffix(",ring") == _nccl_name(algorithm):
                    forced[op] = algorithm
    return forced
