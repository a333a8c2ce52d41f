"""A target: the choices that a trainer offers, and the rules by which it refuses a layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from planner.cluster.spec import Cluster
from planner.model.graph import Model
from planner.plan.job import Choice, Job
from planner.plan.layout import Layout


@dataclass(frozen=True)
class Case:
    """A layout with its inputs. The job's batch, precision and sequence length are filled in."""

    model: Model
    cluster: Cluster
    job: Job
    layout: Layout


JobRule = Callable[[Model, Cluster, Job], str | None]
Rule = Callable[[Case], str | None]  # why the layout cannot run, and what would; None if it can


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    version: str  # the release whose source the rules were read from
    software: str  # its profile in profiles/software
    needs_code: Callable[[Layout], bool]  # whether launching takes more than configuration
    # Values of the layout's named and on-off keys, the trainer's usual one first. A key that is left out keeps
    # Layout's default. Degrees and sizes are bounded by the rules instead.
    offers: Mapping[str, tuple[Choice, ...]]
    # How finely strategies may vary: not at all, by `recompute_layers` and `offload_layers`, or freely.
    per_layer: Literal["none", "leading", "free"]
    uneven_stages: bool
    empty_end_stages: Callable[[Layout], bool]  # whether the embedding or the head may have a chunk to itself
    job_rules: tuple[JobRule, ...]  # whatever the layout
    mesh_rules: tuple[Rule, ...]  # read only dp, tp, pp, cp, ep, etp and cp_kind, so that the search can ask early
    rules: tuple[Rule, ...]  # all the rest
    accepts: Mapping[str, tuple[Choice, ...]] = field(default_factory=dict)  # legal too, but never faster or smaller

    def values(self, key: str) -> tuple[Choice, ...]:
        """Every value of a named or on-off key that the trainer can run."""
        return self.offers.get(key, (getattr(Layout, key),)) + self.accepts.get(key, ())

    def job_objections(self, model: Model, cluster: Cluster, job: Job) -> Iterator[str]:
        return filter(None, (rule(model, cluster, job) for rule in self.job_rules))

    def mesh_objections(self, case: Case) -> Iterator[str]:
        return filter(None, (rule(case) for rule in self.mesh_rules))

    def combination_objections(self, case: Case) -> Iterator[str]:
        return filter(None, (rule(case) for rule in self.rules))
