"""Exports against LLaMA-Factory's own reader of a command line, and its argument classes."""

import os
import sys
import warnings
from unittest import mock

from checking import check_all, same
from llamafactory.hparams import parser


def check(case):
    job, layout = case.job, case.layout
    with mock.patch.object(sys, "argv", case.arguments[1:]), mock.patch.dict(os.environ):
        written = parser.read_args() | {"use_cpu": True, "deepspeed": None}  # its config is checked with DeepSpeed
        model, data, training, tuning, _ = parser._parse_train_args(written)
    batch = training.per_device_train_batch_size * training.gradient_accumulation_steps * layout.dp
    same((data.cutoff_len, batch, tuning.stage), (job.seq_len, job.global_batch, job.task), "length, batch and task")
    kind = "freeze" if job.frozen_layers else "full" if job.adapter == "none" else "lora"
    same((tuning.finetuning_type, model.quantization_bit == 4), (kind, job.adapter == "qlora"), "the tuning")
    same(model.disable_gradient_checkpointing, layout.recompute == "none", "recomputation")
    same(model.enable_liger_kernel, bool(job.liger), "Liger")
    fsdp = training.fsdp_plugin_args or {}
    is_sharded = bool(layout.zero) and not (case.folder / "ds_config.json").exists()
    found = [fsdp.get(key) for key in ("fsdp_version", "reshard_after_forward")]
    same(found, [2, layout.zero == 3] if is_sharded else [None, None], "FSDP")
    same(bool(fsdp.get("cpu_offload")), is_sharded and layout.offload == "parameters", "offload")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(bool(check_all(check)))
