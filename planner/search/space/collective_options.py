"""The collective settings that could beat NCCL's own choices for a layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from planner.cost.data_parallel.gradient_sync import two_level_calls
from planner.cost.network.collectives import PRICE_ERROR, in_network_available
from planner.cost.network.process_groups import FORCED_OPS, Call
from planner.cost.network.tuner import tuner_rules
from planner.plan.keys import choices
from planner.plan.layout import TUNED, TWO_LEVEL
from planner.search.partition.objective import Surrogate
from planner.search.space.layouts import Keys, Space
from planner.targets.target import PartialLayout


def collective_settings(space: Space, partial: PartialLayout, surrogate: Surrogate) -> Iterator[Keys]:
    """NCCL takes one algorithm per operation, which every group of the process must then be able to run."""
    calls = list(_calls(surrogate))
    options: dict[str, Sequence[Any]] = {op: algorithms_worth_trying(space, op, calls) for op in FORCED_OPS}
    options["all_reduce"] = [*options["all_reduce"], *[TWO_LEVEL] * two_levels_worth_trying(space, surrogate)]
    options["in_network"] = [kind for kind in space.named("in_network") if _switches_reduce(surrogate, kind)]
    for values in product(*options.values()):
        keys = dict(zip(options, values, strict=True))
        if keys["in_network"] != "none" and TUNED in values:
            continue
        if (keys["in_network"] == "none" and TWO_LEVEL not in values) or space.decided(partial, keys):
            yield keys


def _calls(surrogate: Surrogate) -> Iterator[Call]:
    for placement in dict.fromkeys(surrogate.placements):
        traffic = surrogate.reference(placement).traffic
        costs = (surrogate.cost(placement, each, surrogate.ends) for each in surrogate.pricing.type_counts)
        calls = (*traffic.reductions, *traffic.gathers, *(call for cost in costs for call in cost.calls))
        yield from (call for call in calls if call.group.ranks > 1 and call.size_bytes)


def algorithms_worth_trying(space: Space, op: str, calls: Sequence[Call]) -> list[str]:
    """The default, and the choices that all these calls can run and that shorten one by more than our error."""
    own = list(dict.fromkeys(call._replace(algorithm="default", times=1) for call in calls if call.op == op))
    offered = [call.group.algorithms(op) for call in own] or [("default",)]
    shared = [name for name in offered[0] if name != "in-network" and all(name in each for each in offered)]
    if (pins := choices(space.fix, op)) is not None:
        shared += [TUNED] * (TUNED in pins and tuner_rules(own) is not None)
        return [str(name) for name in pins if name != TWO_LEVEL and (name in shared or not own)]
    if space.cluster.fabric == "efa":  # any choice of ours switches off the tuner of AWS's plugin, which is not priced
        return ["default"]

    def shortens(name: str, share: float, than: str = "default") -> bool:
        pairs = ((call._replace(algorithm=name), call._replace(algorithm=than)) for call in own)
        return any(new.time_s < (1 - share) * old.time_s for new, old in pairs)

    names = ["default", *(name for name in shared[1:] if shortens(name, PRICE_ERROR))]
    is_nccl = not space.cluster.device.architecture.startswith("cdna")
    if is_nccl and all(shortens(TUNED, PRICE_ERROR, than=name) for name in names) and tuner_rules(own) is not None:
        names.append(TUNED)
    return names


def two_levels_worth_trying(space: Space, surrogate: Surrogate) -> bool:
    """Whether the trainer has the hook, and it is pinned or shortens a bucket's reduction by more than our error."""
    pins = choices(space.fix, "all_reduce")
    if not space.target.hooks_ddp or pins is not None:
        return space.target.hooks_ddp and TWO_LEVEL in (pins or ())
    placement = surrogate.placements[0]
    if placement.by_node.copies.ranks == 1:
        return False
    return any(
        sum(each.time_s for each in two_level_calls(placement, surrogate.layout, call.size_bytes))
        < (1 - PRICE_ERROR) * call._replace(times=1).time_s
        for call in surrogate.reference(placement).traffic.reductions
    )


def _switches_reduce(surrogate: Surrogate, kind: str) -> bool:
    if kind == "none":
        return True
    if not surrogate.pricing.cluster.in_network_groups:
        return False
    sharings = (each for placement in surrogate.placements for each in (placement.dense, placement.routed))
    groups = {each.shards if kind == "shards" else each.copies for each in sharings}
    spans = [group.span for group in groups if group.ranks > 1]
    return bool(spans) and all(map(in_network_available, spans))
