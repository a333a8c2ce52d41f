"""Exports against Accelerate: its launcher, plugins and device mesh, Trainer's arguments and PEFT; then real steps.

On a CPU, Accelerate runs DDP in place of FSDP2, so only plans without FSDP2 take steps.
"""

import json
import os
import shlex
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers
import yaml
from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils.launch import prepare_multi_gpu_env
from checking import check_all, fake_world, load_case, planned_groups, same
from stepping import free_port, take_steps
from transformers import Trainer  # noqa: F401  (the ranks are forked, and share this import)


def check_launcher(case):
    """launch.sh must set what `accelerate launch` would, and the YAML loader lets misspelt nested keys pass."""
    path, parser = case.folder / "accelerate.yaml", launch_command_parser()
    written = yaml.safe_load(path.read_text())
    arguments = parser.parse_args(["--config_file", str(path), "--main_process_ip", "127.0.0.1", "train.py"])
    nested = {*written.get("fsdp_config", ()), *written.get("parallelism_config", ())}
    same(nested - set(vars(arguments)), set(), "unknown keys")
    with mock.patch.dict(os.environ, clear=True), mock.patch("accelerate.commands.launch.is_bf16_available"):
        arguments = _validate_launch_command(arguments)[0]
        same(arguments.num_processes, case.devices, "processes")
        with mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False):
            theirs = prepare_multi_gpu_env(arguments)
    ours = {name: value for name, value in case.environment.items() if name.startswith(("ACCEL", "FSDP", "PARALLEL"))}
    same({name: theirs.get(name) for name in ours}, ours, "the environment")
    same("ACCELERATE_USE_FSDP" in theirs, "ACCELERATE_USE_FSDP" in ours, "FSDP")


def check_sharding(case):
    layout, plugin = case.layout, FullyShardedDataParallelPlugin()
    same((plugin.fsdp_version, plugin.reshard_after_forward), (2, layout.zero == 3), "FSDP's version and resharding")
    same(
        isinstance(plugin.cpu_offload, torch.distributed.fsdp.CPUOffloadPolicy),
        layout.offload == "parameters",
        "offload",
    )
    if case.devices == 1:
        return
    sizes = ParallelismConfig()
    sizes._validate_accelerator(mock.Mock(num_processes=case.devices, is_fsdp2=True))
    with fake_world(case) as rank:
        mesh, planned = sizes.build_device_mesh("cpu"), planned_groups(layout, rank)
        for name, axis in {"tp": "tp", "cp": "cp", "copies": "dp_replicate", "shards": "dp_shard_cp"}.items():
            same(mesh[axis].mesh.tolist() if len(planned[name]) > 1 else [rank], planned[name], name)


def check(case):
    check_launcher(case)
    if "ACCELERATE_USE_FSDP" in case.environment:
        check_sharding(case)
    keys = json.loads((case.folder / "training_arguments.json").read_text())
    with mock.patch.dict(os.environ, clear=True):
        arguments = transformers.TrainingArguments(**keys, use_cpu=True)
    batch = arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps * case.layout.dp
    same(batch, case.job.global_batch, "the global batch")
    recomputes = [arguments.gradient_checkpointing, os.environ.get("FSDP_ACTIVATION_CHECKPOINTING") == "true"]
    code = compile((case.folder / "planned.py").read_text(), "planned.py", "exec")
    recomputes.append("RECOMPUTED" in code.co_names)
    same(sum(recomputes), case.layout.recompute != "none", "switches for recomputation")
    if case.job.adapter != "none":
        lora = peft.get_peft_config(json.loads((case.folder / "peft_config.json").read_text()))
        same(lora.r, case.job.adapter_rank, "the adapters' rank")


def launch_for_real():
    """One export from launch.sh on, with the real torchrun. Its model was saved by the steps before."""
    case = load_case(Path(sys.argv[1]).resolve() / "steps" / "ddp")
    tools = case.folder / "bin"  # PyTorch lies outside this environment, which so lacks the command for that module
    (tools / "torchrun").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m torch.distributed.run "$@"\n')
    given = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", "MASTER_PORT": free_port()}
    done = subprocess.run(["bash", case.folder / "launch.sh"], env=os.environ | given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    print("launch.sh: ran under torchrun")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # Trainer's arguments leave state behind, so steps go first. Accelerate takes tp only from what it thinks are GPUs.
    with mock.patch.object(ParallelismConfig, "_validate_accelerator"):
        failed = check_all(take_steps, "steps")
    failed += check_all(check)
    launch_for_real()
    sys.exit(bool(failed))
