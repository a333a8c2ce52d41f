"""What a DeepSpeed or Accelerate config leaves to Hugging Face Trainer, from the files beside it."""

from __future__ import annotations

import re
from pathlib import Path

from planner.files import read_document, read_text
from planner.plan.layout import TWO_LEVEL
from planner.targets.huggingface.export import ARGUMENTS_FILE, PEFT_FILE
from planner.targets.huggingface.read import arguments as trainer
from planner.targets.huggingface.read.adapters import read_peft_config
from planner.targets.huggingface.read.arguments import settle
from planner.targets.importing.launch import read_environment
from planner.targets.importing.reading import Reading, Settings, flattened
from planner.targets.importing.shell.follow import read_script
from planner.targets.importing.source import Source
from planner.targets.launch.build import ENVIRONMENT_FILE, LAUNCH_FILE
from planner.targets.launch.scripts import MARK

_EXPORTED_LENGTH = re.compile(r"^# micro_batch=\d+ global_batch=\d+ seq_len=(\d{1,9})$", re.MULTILINE)
_RECOMPUTED_IN_CODE = re.compile(r"^RECOMPUTED = [^#\n]*# recompute=(full|mixed):", re.MULTILINE)
_TP_IN_CODE = re.compile(r"^ +tp_size=(\d{1,9}),$", re.MULTILINE)
_IN_THE_SCRIPT = ("tp", "pp", "cp", "ep", "compression", "all_reduce", "all_gather", "reduce_scatter", "in_network")
PEFT_FILES = (PEFT_FILE, "adapter_config.json")


def read_peft(source: Source) -> Reading | None:
    """The adapters of PEFT's own file. The rest of the job is left to the files beside it, or to the user."""
    if "peft_type" not in source.document:
        return None
    reading = Reading("accelerate", layout={"zero": 0}, own_settings=())
    reading.confined = dict.fromkeys(("zero", "offload"))
    read_beside(source.path, reading, peft=source.path)
    return reading


def read_beside(path: Path, reading: Reading, peft: Path | None = None) -> None:
    """Completes the reading of a config, and doubts what no file says."""
    folder = path.parent
    is_pipeline = reading.layout.get("pp", 1) != 1
    if (folder / ARGUMENTS_FILE).is_file() and not is_pipeline:
        _read_training_arguments(folder / ARGUMENTS_FILE, reading)
    else:
        leaves_batch = ("micro_batch",) * ("micro_batch" not in reading.layout)
        leaves_recompute = ("recompute",) * (reading.layout.get("recompute") is None)
        reading.confined |= dict.fromkeys((*_IN_THE_SCRIPT, "loss", *leaves_batch, *leaves_recompute))
    if reading.confined:  # a config recomputes all blocks or none
        reading.confined.setdefault("recompute", ["none", "full"])
    peft = peft or next((folder / name for name in PEFT_FILES if (folder / name).is_file()), None)
    if peft and not is_pipeline:
        read_peft_config(peft, reading)
        reading.notes.append(f"{peft} was read as LoRA. If the weights are quantised, add --set job.adapter=qlora.")
    read_export(folder, reading)
    known = settle(reading)
    for key in ("seq_len", "global_batch", "precision", "recompute"):
        if key not in known | {doubt.key for doubt in reading.doubts}:
            reading.doubt(key, "is left to the training script", key)


def read_export(folder: Path, reading: Reading) -> None:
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
    reading.notes.append(f"{path} was read too.")
    arguments = Settings(flattened(read_document(path), lists=True), str(path))
    trainer.read_batch(arguments, reading)
    trainer.read_checkpointing(arguments, reading)
    trainer.read_optimizer(arguments, "optim", reading)
    trainer.read_liger(arguments, reading)
    trainer.read_switches(arguments, reading)
    reading.doubts += arguments.doubts(trainer.KNOWN, lists_all=True)
