"""A layout's ranks as a DeviceMesh."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from planner.plan.layout import DEFAULT_RANK_ORDER, Layout


@dataclass(frozen=True)
class Mesh:
    """`whole` has the axes pp, copies, dp_shards, cp and tp. The shard axis of `weights` joins dp_shards and cp."""

    device: torch.device
    whole: DeviceMesh
    weights: DeviceMesh
    stage: int
    data_rank: int


def mesh_of(layout: Layout, device: torch.device) -> Mesh:
    dp_shards = max(layout.shard_size // layout.cp, 1)
    data = {"copies": layout.dp // dp_shards, "dp_shards": dp_shards}
    outer = {"pp": layout.pp} | data if layout.rank_order == DEFAULT_RANK_ORDER else data | {"pp": layout.pp}
    axes = outer | {"cp": layout.cp, "tp": layout.tp}
    options: dict[int | str, Any] = {}
    if layout.priority_streams and dist.get_backend() == "nccl":
        options = {axis: dist.ProcessGroupNCCL.Options(is_high_priority_stream=True) for axis in ("pp", "cp", "tp")}
    whole = init_device_mesh(device.type, tuple(axes.values()), mesh_dim_names=tuple(axes), backend_override=options)
    weights = whole["dp_shards", "cp"]._flatten("shards") if layout.cp > 1 else whole["dp_shards"]
    if data["copies"] > 1 and layout.sync == "synchronous":
        weights = DeviceMesh._concatenate([whole["copies"], weights])
    data_rank = whole.get_local_rank("copies") * dp_shards + whole.get_local_rank("dp_shards")
    return Mesh(device, whole, weights, whole.get_local_rank("pp"), data_rank)


def end_stages(mesh: Mesh) -> dist.ProcessGroup | None:
    """This rank and its peer at the pipeline's other end. Every rank must call it."""
    names = mesh.whole.mesh_dim_names or ()
    with torch.utils._python_dispatch._disable_current_modes():
        ranks = mesh.whole.mesh.movedim(names.index("pp"), -1)
        pairs = ranks[..., [0, -1]].reshape(-1, 2).tolist()
    group: dist.ProcessGroup | None = dist.new_subgroups_by_enumeration(pairs)[0]  # type: ignore[no-untyped-call]
    return group
