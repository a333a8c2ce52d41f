"""A fine-tuning job from its config, or from the command in a script that starts it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from planner.errors import PlannerError
from planner.files import read_document, read_text
from planner.model.graph import Model
from planner.targets.accelerate.export import CONFIG_FILE
from planner.targets.accelerate.read import read_launcher_config
from planner.targets.frontends.axolotl import read as axolotl
from planner.targets.frontends.llamafactory import read as llamafactory
from planner.targets.frontends.trl import read as trl
from planner.targets.huggingface.read.arguments import settle
from planner.targets.huggingface.read.beside import read_export
from planner.targets.importing.foreign import refuse_foreign_command
from planner.targets.importing.launch import (
    flags_of,
    program_place,
    read_environment,
    read_gaps,
    read_size,
    run_commands,
)
from planner.targets.importing.reading import Reading, Settings, Vocabulary, names
from planner.targets.importing.shell.script import Command
from planner.targets.importing.shell.unknown import readable, unknowns
from planner.targets.importing.source import Source, named_file
from planner.targets.launch.scripts import MARK

_COMMANDS = ("trl", "llamafactory-cli", "lmf", "axolotl")  # each takes a verb, and starts a rank on every GPU
_MODULES = ("trl.scripts.", "llamafactory.", "axolotl.cli.train")
_NOT_TRAINING = names(
    "env chat api webui webchat export eval preprocess inference merge-lora fetch evaluate vllm-serve"
)
_LAUNCHER_FLAGS = names("config_file accelerate_config num_processes num_machines mixed_precision")
_LAUNCHER = Vocabulary(
    harmless=names(
        "multi_gpu machine_rank main_process_ip main_process_port rdzv_backend same_network gpu_ids tee role"
    ),
    priced_at={"dynamo_backend": ("no",)},
    keys={"num_processes": "nodes", "num_machines": "nodes"},
)
# The configs that `trl --accelerate_config` knows by name.
_TRL_LAUNCHERS: dict[str, dict[str, Any]] = {
    "single_gpu": {"distributed_type": "NO", "num_processes": 1},
    "multi_gpu": {"distributed_type": "MULTI_GPU", "num_processes": 8},
    **{
        f"zero{n}": {"distributed_type": "DEEPSPEED", "num_processes": 8, "deepspeed_config": {"zero_stage": n}}
        for n in (1, 2, 3)
    },
    **{
        f"fsdp{n}": {"distributed_type": "FSDP", "num_processes": 8, "fsdp_config": {"fsdp_version": n}} for n in (1, 2)
    },
}


def read_tuning_config(source: Source) -> Reading | None:
    document = source.document
    if not document.keys() & (axolotl.TELLTALES | llamafactory.TELLTALES | trl.TELLTALES):
        return None
    reading = Reading("accelerate")
    if MARK in source.text and (beside := source.path.with_name(CONFIG_FILE)).is_file() and MARK in read_text(beside):
        _read_launcher(beside, read_document(beside, yaml_version=(1, 1)), reading)
    _read_settings(document, source.path, reading)
    if MARK in source.text:
        read_export(source.path.parent, reading)
    return reading


def read_tuning_script(source: Source) -> Reading | None:
    commands = run_commands(source.script, filter(_is_training, source.script.commands))
    if not commands:
        return None
    command = commands[-1]
    refuse_foreign_command(source, command)
    launcher, program, words = _parts(command.words)
    flags = flags_of(words)
    reading = Reading("accelerate")
    reading.unresolved = list(dict.fromkeys(each.name for word in command.words for each in unknowns(word)))
    own = {name: flags.values.pop(name) for name in _LAUNCHER_FLAGS & flags.values.keys() if program.startswith("trl ")}
    _read_start(source, command, launcher, own, reading)
    path, document = _config_of(source, words, flags.values.pop("config", None), reading)
    values = {name: _table_or_text(value) for name, value in flags.values.items()} | _assignments(words)
    _read_settings(document | values, path, reading, program, flags=not document)
    read_environment(command.variables, reading)
    read_gaps(source.script, reading)
    for name in dict.fromkeys(each.name for each in flags.strays):
        reading.doubt(name, "may hold more flags, and the file does not resolve it")
    if len({tuple(each.words) for each in commands}) > 1:
        reading.doubt(
            "launches", f"differ: the script has {len(commands)}, and the last was read (line {command.line})"
        )
    return reading


def _read_settings(
    document: Mapping[str, Any], path: Path, reading: Reading, program: str = "", *, flags: bool = False
) -> None:
    if document.keys() & axolotl.TELLTALES and not flags:
        axolotl.read_axolotl(document, path, reading)
    elif document.keys() & llamafactory.TELLTALES and (
        not flags or "stage" in document or "finetuning_type" in document
    ):
        llamafactory.read_llamafactory(document, path, reading, flags=flags)
    else:
        trl.read_trl(document, path, reading, program, flags=flags)
    reading.are_flags = flags
    reading.spell = None
    reading.confined.setdefault("recompute", ["none", "full"])
    unresolved = [doubt for doubt in reading.doubts if "resolve" in doubt.why and "auto" not in doubt.why]
    settle(reading)
    reading.doubts += [doubt for doubt in unresolved if doubt not in reading.doubts]
    reading.confined |= dict.fromkeys(("all_reduce", "all_gather", "reduce_scatter", "in_network"))
    if (
        isinstance(reading.model_name, str)
        and (beside := path.parent / reading.model_name[:255] / "config.json").is_file()
    ):
        reading.model_name = str(beside)
    reading.with_model.append(lambda model: _doubt_checkpoint(reading, model))


def _doubt_checkpoint(reading: Reading, model: Model) -> None:
    """A checkpoint that is stored quantised is loaded so, whatever the config says."""
    stored = (model.config or {}).get("quantization_config")
    method = stored.get("quant_method") if isinstance(stored, Mapping) else None
    if method and not reading.dequantises and not (method == "bitsandbytes" and reading.job.get("adapter") == "qlora"):
        reading.doubt("quantization_config", f"of the checkpoint is {method!s:.30}, which is not priced")


def _place(words: list[str]) -> int | None:
    """Where the program stands: a front end's own command, or else a Python file or module."""
    before_flags = next((place for place, word in enumerate(words) if word == "-m" or word.endswith(".py")), len(words))
    own = (place for place, word in enumerate(words[:before_flags][:-1]) if Path(word).name in _COMMANDS)
    return next(
        (place for place in own if "install" not in words[:place] and "activate" not in words[:place]),
        program_place(words),
    )


def _parts(words: list[str]) -> tuple[list[str], str, list[str]]:
    """A command's launcher, its program (with the verb, if it takes one) and the program's arguments."""
    place = _place(words)
    assert place is not None
    name = Path(readable(words[place])).name
    if name in _COMMANDS:
        return words[:place], f"{name} {words[place + 1]}", words[place + 2 :]
    return words[:place], f"trl {name}" if "trl/" in words[place] else name, words[place + 1 :]


def _is_training(command: Command) -> bool:
    if _place(command.words) is None or command.words[0] in ("echo", "printf", "cd", "git"):
        return False
    _, program, words = _parts(command.words)
    name, _, verb = program.partition(" ")
    if name in _COMMANDS:
        return verb not in _NOT_TRAINING and not verb.startswith("-")
    return program.startswith(_MODULES) or "per_device_train_batch_size" in flags_of(words).values


def _read_start(source: Source, command: Command, launcher: list[str], own: dict[str, Any], reading: Reading) -> None:
    """The job's size, and the engine if Accelerate's launcher sets it. `own` are that launcher's flags after `trl`."""
    is_accelerate = "accelerate" in (Path(word).name for word in launcher)
    if not is_accelerate and Path(command.words[len(launcher)]).name not in _COMMANDS:
        read_size(launcher, source.text, reading)
        return
    start = launcher.index("launch") + 1 if "launch" in launcher else len(launcher)
    given = {name: str(value).split(" ")[0] for name, value in flags_of(launcher[start:]).values.items()} | own
    config = Settings(given, str(source.path), flags=True)
    if name := config.get("config_file") or config.get("accelerate_config"):
        path = source.path if name in _TRL_LAUNCHERS else named_file(source.path, name)
        _read_launcher(path, _TRL_LAUNCHERS.get(name) or read_document(path, yaml_version=(1, 1)), reading)
    elif is_accelerate:
        reading.notes.append("accelerate launch names no config, and the one in your home folder was not read.")
    variables = Settings({name: " ".join(value) for name, value in command.variables.items()}, str(source.path))
    visible = str(variables.get("CUDA_VISIBLE_DEVICES") or "").strip(",")
    reading.devices = config.optional("num_processes") or reading.devices
    reading.nodes = config.optional("num_machines") or reading.nodes or variables.optional("NNODES")
    reading.devices_per_node = variables.optional("NPROC_PER_NODE") or (visible.count(",") + 1 if visible else None)
    if precision := config.choice("mixed_precision", {"no": "", "bf16": "bf16", "fp16": "fp16"}, ""):
        reading.job["precision"] = precision
    reading.doubts += config.doubts(_LAUNCHER)


def _read_launcher(path: Path, document: Mapping[str, Any], reading: Reading) -> None:
    """An engine that is set up there is no part of the file that the advice changes."""
    read_launcher_config(path, document, reading)
    if reading.job.get("precision") == "fp32":  # Trainer's own switch overrules it
        del reading.job["precision"]
    reading.confined |= dict.fromkeys(
        ("zero", "offload", "shard_size", "cp", "bucket_mib", "overlap_grads", "local_weights")
    )
    if "recompute" in reading.layout:
        reading.confined["recompute"] = None


def _config_of(source: Source, words: list[str], named: Any, reading: Reading) -> tuple[Path, dict[str, Any]]:
    """The config that the command names, after --config or as its first argument; else the script, and no keys."""
    first = words[0] if words and not words[0].startswith("-") and "=" not in words[0] else None
    name = named.split(" ")[0] if isinstance(named, str) else first
    if name and unknowns(name):
        message = f"{source.path}: only running it would tell which config it uses: {readable(name):.80}."
        raise PlannerError("unresolved_value", message, "Pass that config, or add --script-args or --env.")
    if not name or not name.lower().endswith((".yaml", ".yml", ".json")):
        return source.path, {}
    path = named_file(source.path, name)
    reading.notes.append(f"{path} was read too.")
    return path, read_document(path, yaml_version=(1, 1))


def _table_or_text(value: Any) -> Any:
    """A flag takes a table as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) and value.startswith("{") else value
    except (ValueError, RecursionError):
        return value


def _assignments(words: list[str]) -> dict[str, Any]:
    """The `key=value` words before any flag, by which LLaMA-Factory overrides its config."""
    leading = words[: next((place for place, word in enumerate(words) if word.startswith("-")), len(words))]
    return {
        key: None if value == "null" else value
        for key, equals, value in (word.partition("=") for word in leading)
        if equals
    }
