"""Exports against DeepSpeed: its config class and pipeline topology, then real steps on gloo."""

import importlib
import json
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import deepspeed
import peft  # noqa: F401  (the ranks are forked, and share these imports)
from checking import check_all, planned_groups, same
from deepspeed.runtime.config import DeepSpeedConfig
from stepping import take_steps
from transformers import Trainer  # noqa: F401


class Watched(dict):
    """DeepSpeed ignores a top-level key that it does not know, so note the ones that it looks up."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.asked = set()

    def get(self, key, default=None):
        self.asked.add(key)
        return super().get(key, default)

    def __getitem__(self, key):
        self.asked.add(key)
        return super().__getitem__(key)

    def __copy__(self):
        return self


def check(case):
    layout, written = case.layout, Watched(json.loads((case.folder / "ds_config.json").read_text()))
    with mock.patch.object(deepspeed.comm, "get_rank", return_value=0):
        config = DeepSpeedConfig(written, mpu=SimpleNamespace(get_data_parallel_world_size=lambda: layout.dp))
    same(set(written) - written.asked - {"sequence_parallel_size"}, set(), "ignored keys")
    zero = config.zero_config
    same(
        (config.train_batch_size, config.train_micro_batch_size_per_gpu),
        (case.job.global_batch, layout.micro_batch),
        "batch",
    )
    same(zero.stage, layout.zero, "the ZeRO stage")
    same(
        (bool(zero.offload_optimizer), bool(zero.offload_param)),
        (layout.offload in ("optimizer", "parameters"), layout.offload == "parameters"),
        "offload",
    )
    same(zero.zero_hpz_partition_size > 1, layout.local_weights, "hpZ")
    same((zero.zero_quantized_weights, zero.zero_quantized_gradients), (layout.compression == "zero++",) * 2, "ZeRO++")
    same(config.expert_parallel_config.autoep_size, layout.ep, "ep")
    compile((case.folder / "planned.py").read_text(), "planned.py", "exec")
    if layout.pp == 1:
        same(max(config.tensor_parallel_config.autotp_size, 1), layout.tp, "tp")
        return
    planned = importlib.import_module("planned")
    for name, axis in {"tp": "model", "dp": "data", "pp": "pipe"}.items():
        for ranks in planned.topology().get_axis_comm_lists(axis):
            same(ranks, planned_groups(layout, ranks[0])[name], name)
    bounds = [0, *(1 + sum(case.blocks[:stage]) for stage in range(1, layout.pp)), sum(case.blocks) + 3]
    same(planned.stage_bounds(inputs=1, heads=2), bounds, "stage bounds")


def step_as_if_large(case):
    """ZeRO-3 keeps small weights and the last billion gathered, which in a tiny model is all of them."""
    if case.traffic is not None and case.layout.zero == 3:
        config = json.loads((path := case.folder / "ds_config.json").read_text())
        config["zero_optimization"] |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
        config["zero_optimization"] |= {"stage3_prefetch_bucket_size": 0}
        path.write_text(json.dumps(config))
    take_steps(case)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # Leave all traffic to gloo: DeepSpeed's shared-memory shortcut takes minutes to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    sys.exit(bool(check_all(check) + check_all(step_as_if_large, "steps")))
