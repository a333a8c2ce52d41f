"""What a DeepSpeed or Accelerate config leaves to Hugging Face Trainer, from the files beside it."""

from __future__ import annotations

import re
from pathlib import Path

from planner.files import read_document, read_text
from planner.plan.layout import TWO_LEVEL
from planner.targets.huggingface.export import ARGUMENTS_FILE, OPTIMIZERS, PEFT_FILE
from planner.targets.importing.launch import read_environment
from planner.targets.importing.reading import Reading, Settings, Vocabulary, flattened, names
from planner.targets.importing.shell.follow import read_script
from planner.targets.launch.build import ENVIRONMENT_FILE, LAUNCH_FILE
from planner.targets.launch.scripts import MARK

_EXPORTED_LENGTH = re.compile(r"^# micro_batch=\d+ global_batch=\d+ seq_len=(\d{1,9})$", re.MULTILINE)
_RECOMPUTED_IN_CODE = re.compile(r"^RECOMPUTED = [^#\n]*# recompute=(full|mixed):", re.MULTILINE)
_TP_IN_CODE = re.compile(r"^ +tp_size=(\d{1,9}),$", re.MULTILINE)
_OPTIMIZERS = {name: key for key, name in OPTIMIZERS.items()} | {
    "adamw_torch": "adamw",
    "adamw_torch_8bit": "adamw-8bit",
}
_IN_THE_SCRIPT = ("tp", "pp", "cp", "ep", "compression", "all_reduce", "all_gather", "reduce_scatter", "in_network")
_ARGUMENTS = Vocabulary(
    harmless=names("""
        output_dir learning_rate lr_scheduler_type warmup_steps warmup_ratio weight_decay max_grad_norm max_steps
        num_train_epochs seed logging_steps save_steps save_strategy report_to dataloader_drop_last optim_args
    """),
    priced_at={
        "optim": tuple(_OPTIMIZERS),
        "ddp_find_unused_parameters": ("false",),
        "accelerator_config.gradient_accumulation_kwargs.sync_each_batch": ("true",),
        "liger_kernel_config.fused_linear_cross_entropy": ("true",),
        **dict.fromkeys(names("rope rms_norm swiglu geglu", "liger_kernel_config."), ("false",)),
    },
    keys={"optim": "optimizer"},
)
_PEFT = Vocabulary(
    harmless=names("task_type lora_alpha base_model_name_or_path revision inference_mode init_lora_weights use_rslora"),
    priced_at={"peft_type": ("lora",), "target_modules": ("all-linear",), "bias": ("none",)},
    keys={},
)


def read_beside(path: Path, reading: Reading) -> None:
    """Completes the reading of a config, and doubts what no file says."""
    folder = path.parent
    is_pipeline = reading.layout.get("pp", 1) != 1
    if (folder / ARGUMENTS_FILE).is_file() and not is_pipeline:
        _read_training_arguments(folder / ARGUMENTS_FILE, reading)
    else:
        leaves_batch = ("micro_batch",) * ("micro_batch" not in reading.layout)
        leaves_recompute = ("recompute",) * (reading.layout.get("recompute") is None)
        reading.confined |= dict.fromkeys((*_IN_THE_SCRIPT, "loss", *leaves_batch, *leaves_recompute))
    if (folder / PEFT_FILE).is_file() and not is_pipeline:
        _read_peft(folder / PEFT_FILE, reading)
    _read_export(folder, reading)
    if reading.confined:  # a config recomputes all blocks or none
        reading.confined.setdefault("recompute", ["none", "full"])
    known = {*reading.job, *reading.layout, *["global_batch"] * bool(reading.accumulation)}
    settled = known & {"precision", "global_batch", "micro_batch"}  # one setting's "auto" follows from another
    reading.doubts = [doubt for doubt in reading.doubts if doubt.key not in settled]
    for key in ("seq_len", "global_batch", "precision", "recompute"):
        if key not in known | {doubt.key for doubt in reading.doubts}:
            reading.doubt(key, "is left to the training script", key)


def _read_export(folder: Path, reading: Reading) -> None:
    """An export keeps its collective choices, its sequence length and its chosen blocks in files of their own."""
    if (path := folder / ENVIRONMENT_FILE).is_file() and MARK in (environment := read_text(path)):
        try:
            read_environment(read_script(environment).variables, reading)
        except (ValueError, RecursionError):
            reading.doubt(ENVIRONMENT_FILE, "is not valid shell")
    if (path := folder / LAUNCH_FILE).is_file() and (length := _EXPORTED_LENGTH.search(read_text(path))):
        reading.job.setdefault("seq_len", int(length[1]))
    code = read_text(path) if (path := folder / "planned.py").is_file() else ""
    if (split := _TP_IN_CODE.search(code)) and int(split[1]) != reading.layout.get("tp", 1):
        reading.doubt("planned.py", f"splits the model over {split[1]} ranks, which the config does not say", "tp")
    if "two_level.register(" in code:
        reading.layout["all_reduce"] = TWO_LEVEL
    if stated := _RECOMPUTED_IN_CODE.search(code):
        if stated[1] == "mixed":
            reading.doubt("planned.py", "recomputes chosen blocks, but is priced as recomputing all", "recompute")
        if reading.layout.get("pp", 1) == 1:
            reading.layout["recompute"] = "full"


def _read_training_arguments(path: Path, reading: Reading) -> None:
    layout = reading.layout
    job = reading.job
    reading.notes.append(f"{path} was read too.")
    arguments = Settings(flattened(read_document(path)), str(path))
    layout.setdefault("micro_batch", arguments.count("per_device_train_batch_size", 8))
    steps = arguments.count("gradient_accumulation_steps", 1)
    reading.accumulation = reading.accumulation or steps
    recomputes = arguments.flag("gradient_checkpointing") | arguments.flag("activation_checkpointing")
    layout.setdefault("recompute", "full" if recomputes else "none")
    layout["loss"] = "chunked" if arguments.flag("use_liger_kernel") else "plain"
    if (bucket_mib := arguments.number("ddp_bucket_cap_mb", 0)) and not layout["zero"]:
        layout["bucket_mib"] = bucket_mib
    if optimizer := _OPTIMIZERS.get(str(arguments.values.get("optim"))):
        job.setdefault("optimizer", optimizer)
    if halves := [name for name in ("bf16", "fp16") if arguments.flag(name)]:
        job.setdefault("precision", halves[0])
    job.setdefault("compile", arguments.flag("torch_compile"))
    reading.doubts += arguments.doubts(_ARGUMENTS, lists_all=True)


def _read_peft(path: Path, reading: Reading) -> None:
    config = Settings(flattened(read_document(path)), str(path))
    reading.job |= {"adapter": "lora", "adapter_rank": config.count("r", 8)}
    reading.notes.append(f"{path} was read as LoRA. If the weights are quantised, add --set job.adapter=qlora.")
    reading.doubts += config.doubts(_PEFT, lists_all=True)
