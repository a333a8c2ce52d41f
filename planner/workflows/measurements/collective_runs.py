"""Measured or planned collective calls, one JSON object to a line, and their predicted times."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from planner.cluster.load import changed, cluster_from, load_cluster
from planner.cluster.quantities import Count
from planner.cluster.spec import Cluster
from planner.cost.network.collectives import OPS, allowed_curves, curves_of, pick
from planner.cost.network.nccl_algorithms import ALGORITHMS
from planner.cost.network.nccl_links import Constants
from planner.cost.network.span import Span, span_of
from planner.errors import PlannerError, suggest
from planner.files import Record, validate
from planner.workflows.measurements.rows import read_rows

MAX_BYTES = 2**50

_Bytes = Annotated[float, Field(ge=0, le=MAX_BYTES)]
_OTHER_NAMES = {"collnet": "in-network", "collnetdirect": "in-network", "collnetchain": "in-network",
                "sharp": "in-network", "default": "default"}  # fmt: skip


class _Measured(Record):
    model_config = ConfigDict(extra="ignore")

    points: list[tuple[_Bytes, Annotated[float, Field(gt=0)]]]


class _Row(Record):
    model_config = ConfigDict(extra="ignore")

    cluster: dict[str, Any] | str | None = None
    op: str
    ranks: Count | None = Field(None, gt=0)
    algorithm: str | None = None
    nccl_version: str | float | None = None
    sizes_bytes: list[_Bytes] | None = None
    measured: _Measured | None = None


@dataclass(frozen=True)
class SizeSweep:
    """One operation on one group of ranks, at several sizes."""

    op: str
    ranks: int
    nodes: int
    sizes_bytes: tuple[float, ...]
    measured_us: tuple[float, ...] = ()
    algorithm: str = "default"
    version: tuple[int, ...] = ()  # of NCCL; empty means a current one


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def op_named(name: str) -> str:
    if op := {_squeezed(op): op for op in OPS}.get(_squeezed(name).removesuffix("perf")):
        return op
    raise PlannerError("unknown_op", f"'{name:.60}' is not a collective operation.", suggest(name, OPS))


def algorithm_named(name: str) -> str:
    if algorithm := ({_squeezed(each): each for each in ALGORITHMS} | _OTHER_NAMES).get(_squeezed(name)):
        return algorithm
    remedy = suggest(name, ["default", *ALGORITHMS])
    raise PlannerError("unknown_algorithm", f"'{name:.60}' is not a collective algorithm.", remedy)


def read_sweep(row: Mapping[str, Any], where: str, hardware: Cluster | None = None) -> tuple[Cluster, SizeSweep]:
    """A row's cluster and calls. `hardware` replaces that cluster, but for its node count."""
    keys = validate(_Row, row, where)
    if isinstance(keys.cluster, dict):
        cluster = cluster_from(keys.cluster, where)
    elif not (named := keys.cluster or hardware):
        raise PlannerError("missing_key", f"{where}: 'cluster' is missing.", "Add it, or pass --cluster.")
    else:
        cluster = load_cluster(named)
    points = keys.measured.points if keys.measured and keys.sizes_bytes is None else []
    if not (sizes := keys.sizes_bytes or [size for size, _ in points]):
        raise PlannerError("missing_key", f"{where}: there are no sizes.", "Add 'sizes_bytes' or 'measured.points'.")
    ranks = keys.ranks or cluster.devices
    nodes = min(ranks, cluster.nodes) if isinstance(keys.cluster, dict) else -(-ranks // cluster.devices_per_node)
    version = tuple(map(int, re.findall(r"\d{1,4}", str(keys.nccl_version or ""))[:2]))
    algorithm = algorithm_named(keys.algorithm or "default")
    times = tuple(time for _, time in points)
    sweep = SizeSweep(op_named(keys.op), ranks, nodes, tuple(sizes), times, algorithm, version if version[1:] else ())
    return hardware or cluster, sweep


def spread_span(cluster: Cluster, ranks: int, nodes: int) -> Span:
    """One group alone on the cluster, its ranks spread evenly over `nodes`."""
    if ranks % nodes or ranks // nodes > cluster.installed:
        message = f"{ranks} ranks do not spread evenly over {nodes} node(s) of {cluster.installed} devices."
        raise PlannerError("bad_ranks", message, "Change the ranks or the nodes.")
    if (nodes, ranks // nodes) != (cluster.nodes, cluster.devices_per_node):
        cluster = changed(cluster, nodes=nodes, devices_per_node=ranks // nodes, installed_per_node=cluster.installed)
    return span_of(cluster, ((ranks, 1),))


def predict_us(span: Span, sweep: SizeSweep, constants: Constants | None = None) -> list[float]:
    if span.ranks == 1:
        return [0.0] * len(sweep.sizes_bytes)
    forced = sweep.algorithm != "default" and sweep.op not in ("all_to_all", "send_recv")
    if forced and not curves_of(span, sweep.op, sweep.algorithm, constants):
        usable = ", ".join(name for name in ALGORITHMS if curves_of(span, sweep.op, name))
        message = f"{sweep.algorithm} cannot run {sweep.op} on these {span.ranks} ranks."
        raise PlannerError("unavailable_algorithm", message, f"Use one of: default, {usable}.")
    curves = allowed_curves(span, sweep.op, sweep.algorithm, sweep.version, constants)
    return [pick(curves, size).time_s(size) * 1e6 for size in sweep.sizes_bytes]


@dataclass(frozen=True)
class Answer:
    """A row's predicted times, or why it has none."""

    id: str
    sweep: SizeSweep | None = None
    times_us: tuple[float, ...] = ()
    error: str = ""


def answer_rows(path: Path, hardware: Cluster | None = None) -> list[Answer]:
    answers = []
    for number, (where, row) in enumerate(read_rows(path), 1):
        name = str(row.get("id", number))
        try:
            cluster, sweep = read_sweep(row, where, hardware)
            times_us = predict_us(spread_span(cluster, sweep.ranks, sweep.nodes), sweep)
            answers.append(Answer(name, sweep, tuple(times_us)))
        except PlannerError as error:
            answers.append(Answer(name, error=str(error) if error.message.startswith(where) else f"{where}: {error}"))
    return answers
