"""From a user's launch script, log or config to the job that it describes. Nothing in it is run."""

from __future__ import annotations

import re
from pathlib import Path

from planner.errors import PlannerError
from planner.files import read_document, read_text
from planner.targets.huggingface.read import read_accelerate, read_deepspeed, read_training_arguments
from planner.targets.importing.reading import Reading
from planner.targets.importing.shell import Script, read_script
from planner.targets.launch import nccl_env
from planner.targets.launch.build import ENVIRONMENT_FILE, LAUNCH_FILE
from planner.targets.launch.scripts import MARK
from planner.targets.megatron.read_args import logged_arguments, script_arguments
from planner.targets.megatron.read_layout import read_megatron

_DEEPSPEED_KEYS = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
_EXPORTED_LENGTH = re.compile(r"^# micro_batch=\d+ global_batch=\d+ seq_len=(\d{1,9})$", re.MULTILINE)
MAX_SCRIPT_CHARACTERS = 2**20


def read_job(path: Path) -> Reading:
    text = read_text(path)
    if path.suffix.lower() in (".json", ".yaml", ".yml") or text.lstrip().startswith("{"):
        reading = _read_config(path)
    else:
        reading = _read_megatron(path, text)
    # An export keeps its collective choices in a file of their own.
    if (beside := path.with_name(ENVIRONMENT_FILE)).is_file() and MARK in (environment := read_text(beside)):
        _read_environment(_script(beside, environment), reading)
    if (beside := path.with_name(LAUNCH_FILE)).is_file() and (length := _EXPORTED_LENGTH.search(read_text(beside))):
        reading.job.setdefault("seq_len", int(length[1]))  # no config of DeepSpeed or Accelerate has it
    return reading


def _read_config(path: Path) -> Reading:
    keys = read_document(path).keys()
    if "distributed_type" in keys:
        reading = Reading("accelerate")
        read_accelerate(path, reading)
    elif keys & _DEEPSPEED_KEYS:
        reading = Reading("deepspeed")
        read_deepspeed(path, reading)
    else:
        raise PlannerError(
            "malformed_file",
            f"{path} is neither a DeepSpeed config (no zero_optimization or train_batch_size) nor one of Accelerate "
            "(no distributed_type).",
            "Pass one of those, or a Megatron script or log. A saved plan or a model goes in MODEL, without --from.",
        )
    if reading.layout.get("pp", 1) == 1:
        read_training_arguments(path.parent, reading)
    return reading


def _read_megatron(path: Path, text: str) -> Reading:
    reading = Reading("megatron")
    if arguments := logged_arguments(text, str(path), reading):
        read_megatron(arguments, reading, logged=True)
        return reading
    script = _script(path, text)
    try:
        arguments = script_arguments(script, text, str(path), reading)
    except ValueError as error:
        raise _not_shell(path, str(error)) from None
    read_megatron(arguments, reading, logged=False)
    _read_environment(script, reading)
    return reading


def _script(path: Path, text: str) -> Script:
    if len(text) > MAX_SCRIPT_CHARACTERS:
        raise _not_shell(path, "it is over 1 MiB, and has no table of Megatron's arguments as a log would")
    try:
        return read_script(text)
    except (ValueError, RecursionError) as error:
        raise _not_shell(path, "it nests too deeply" if isinstance(error, RecursionError) else str(error)) from None


def _not_shell(path: Path, cause: str) -> PlannerError:
    remedy = "Mend that, or pass the log of a run, whose table of arguments is exact."
    return PlannerError("malformed_file", f"{path} cannot be read as a launch script: {cause}.", remedy)


def _read_environment(script: Script, reading: Reading) -> None:
    setting = script.value("NCCL_ALGO")
    if forced := nccl_env.forced_by(setting):
        reading.layout |= forced
    elif setting:
        reading.unused.append("NCCL_ALGO")
    if script.value("NCCL_COLLNET_ENABLE") == "1" and reading.trainer != "megatron":
        whole = reading.layout["zero"] and reading.optimizer_instances == 1
        reading.layout["in_network"] = "shards" if whole else "replicas"
