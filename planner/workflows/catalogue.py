"""What is built in, as rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from planner.cluster.builtin import builtin_clusters, instances
from planner.cluster.device import Device, builtin_devices, load_device
from planner.cluster.load import load_cluster
from planner.cluster.spec import Calibration, Cluster
from planner.errors import PlannerError, suggest
from planner.files import Record
from planner.model.load import builtin_models, load_model
from planner.plan.job import Job
from planner.plan.keys import LAYOUT_KEYS
from planner.plan.layout import MEANINGS, Layout
from planner.targets.frontends.registry import FRONTENDS
from planner.targets.registry import TARGETS

Row = dict[str, Any]
_NOT_SET = (
    "format",
    "assumed",
    "source",
    "fix",
    "teacher_model",
)  # written by the planner, or given by a flag of its own
_GUESSED = ("devices_per_node", "host_memory_gib", "intra_node", "nics_per_node", "nic_gbps", "fabric")


def _models() -> Iterator[Row]:
    for name in builtin_models():
        model = load_model(name)
        yield {"name": name, "parameters": model.parameters, "blocks": model.blocks, "experts": model.experts}


def _devices() -> Iterator[Row]:
    keys = ("name", "memory_gib", "fp16_tflops", "fp8_tflops", "memory_tb_s", "scale_up_gb_s")
    return ({key: getattr(load_device(name), key) for key in keys} for name in builtin_devices())


def _clusters() -> Iterator[Row]:
    keys = ("devices_per_node", "intra_node", "nics_per_node", "nic_gbps", "fabric")
    for name in (*builtin_clusters(), *instances()):
        cluster = load_cluster(name)
        yield {"name": name, "device": cluster.device.name} | {key: getattr(cluster, key) for key in keys}


def _targets() -> Iterator[Row]:
    varies = {
        "none": "the same for all",
        "leading": "the first N blocks",
        "recompute": "per layer",
        "free": "per layer",
    }
    for target in TARGETS.values():
        yield {"name": target.name, "version": target.releases[0].version, "recomputation": varies[target.per_layer]}
    for frontend in FRONTENDS.values():
        yield {"name": frontend.name, "version": frontend.release.version, "recomputation": varies["none"]}


def _keys() -> Iterator[Row]:
    """A key that the loader guesses, or takes from a built-in device, is shown without a default."""
    parts: dict[str, type[Record]] = {
        "job": Job,
        "cluster": Cluster,
        "cluster.device": Device,
        "cluster.calibration": Calibration,
    }
    for part, record in parts.items():
        for name, field in record.model_fields.items():
            if name not in _NOT_SET:
                constant = isinstance(field.default, bool | int | float | str)
                default = field.default if constant and name not in _GUESSED and record is not Device else None
                yield {"name": f"{part}.{name}", "flag": "--set", "default": default, "meaning": field.description}
    for name, meaning in (
        ("job.batch_tokens", "tokens per step, in place of job.global_batch"),
        ("cluster.devices", "devices in all, in place of cluster.nodes"),
        ("cluster.groups.N.KEY", "a key of one node group, counted from 0"),
        ("model.KEY", "any key of the model's Hugging Face config, or its name"),
    ):
        yield {"name": name, "flag": "--set", "default": None, "meaning": meaning}
    for name in LAYOUT_KEYS:
        yield {"name": name, "flag": "--fix", "default": getattr(Layout, name), "meaning": MEANINGS[name]}


KINDS: dict[str, Callable[[], Iterator[Row]]] = {
    "models": _models,
    "devices": _devices,
    "clusters": _clusters,
    "targets": _targets,
    "keys": _keys,
}


def rows_of(kind: str) -> list[Row]:
    if kind not in KINDS:
        raise PlannerError("bad_usage", f"There is no list of '{kind}'.", suggest(kind, KINDS))
    return list(KINDS[kind]())
