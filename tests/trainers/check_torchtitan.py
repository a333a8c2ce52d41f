"""Exports against torchtitan: its parser and meshes, and the model built, split and sharded on the meta device."""

import logging
import sys
import warnings
from unittest import mock

import torch
from checking import check_all, fake_world, planned_groups, same
from torchtitan.components.quantization import float8
from torchtitan.config import ConfigManager
from torchtitan.distributed import ParallelDims, parallel_dims, utils

SCHEDULES = {"gpipe": "GPipe", "1f1b": "1F1B", "interleaved": "Interleaved1F1B", "zero-bubble": "InterleavedZeroBubble"}


def check_meshes(case, dims, rank):
    axes = {"tp": "tp", "cp": "cp", "pp": "pp", "dp": "batch", "copies": "dp_replicate", "shards": "fsdp", "ep": "ep"}
    for name, axis in axes.items():
        mesh = dims.get_optional_mesh(axis)
        same([rank] if mesh is None else mesh.mesh.tolist(), planned_groups(case.layout, rank)[name], name)


def check_model(case, config, dims, rank):
    spec, layout = config.model_spec, case.layout
    spec.model.update_from_config(config=config)
    with torch.device("meta"):
        model = spec.model.build()
    model.verify_module_protocol()
    own = [weight for name, weight in model.named_parameters() if "lora_" not in name and "mtp" not in name]
    same(sum(weight.numel() for weight in own), case.parameters, "parameters")
    trained = {"lora_" in name for name, weight in model.named_parameters() if weight.requires_grad}
    same(trained, {case.job.adapter == "lora"}, "whether just adapters are trained")
    keys = {"parallel_dims": dims, "training": config.training, "parallelism": config.parallelism}
    keys |= {"compile_config": config.compile, "ac_config": config.activation_checkpoint, "dump_folder": ""}
    if layout.pp == 1:
        spec.parallelize_fn(model, **keys)
        return
    keys |= {"device": torch.device("cpu"), "model_config": spec.model, "parallelize_fn": spec.parallelize_fn}
    schedule, parts, *_ = spec.pipelining_fn(model, loss_fn=None, **keys)
    stage = planned_groups(layout, rank)["pp"].index(rank)
    starts = [sum(case.blocks[:chunk]) for chunk in range(len(case.blocks) + 1)]
    planned = [list(range(starts[chunk], starts[chunk + 1])) for chunk in range(stage, len(case.blocks), layout.pp)]
    same([list(map(int, part.layers)) for part in parts], planned, "this rank's blocks")
    same(type(schedule).__name__, f"Schedule{SCHEDULES[layout.schedule]}", "the schedule")
    same(schedule._n_microbatches * layout.micro_batch * layout.dp, case.job.global_batch, "the global batch")


def check(case):
    assert case.arguments[:2] == ["-m", "torchtitan.train"]
    config = ConfigManager().parse_args(case.arguments[2:])
    training, layout = config.training, case.layout
    same(training.global_batch_size % (training.local_batch_size * layout.dp), 0, "the batch's remainder")
    with fake_world(case) as rank:
        dims = ParallelDims.from_config(config.parallelism, case.devices)
        dims.build_mesh()
        utils.set_spmd_backend(config.parallelism.spmd_backend)
        check_meshes(case, dims, rank)
        check_model(case, config, dims, rank)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sys.modules["deep_ep"] = mock.MagicMock()  # it needs CUDA, and a model that takes no step only imports it
    with mock.patch.object(parallel_dims, "device_type", "cpu"), mock.patch.object(float8, "has_cuda_capability"):
        sys.exit(bool(check_all(check)))
