"""Megatron's arguments, from a launch script or from the table that it logs at start-up."""

from __future__ import annotations

import re
from typing import Any

from planner.errors import PlannerError
from planner.targets.importing.reading import Reading, Settings
from planner.targets.importing.shell import Script, read_script, unknowns

_LOGGED = re.compile(r"(?<![\w.])([a-z]\w*) \.{3,} (.*)$", re.MULTILINE)
_TELLTALES = ("--micro-batch-size", "--num-layers", "--encoder-num-layers", "--tensor-model-parallel-size")
# Flags whose name in the log is another, with the value that they stand for if they take none.
_RENAMED = {
    "bert_no_binary_head": ("bert_binary_head", False),
    "disable_bias_linear": ("add_bias_linear", False),
    "no_overlap_p2p_communication": ("overlap_p2p_comm", False),
    "torch_fsdp2_no_reshard_after_forward": ("torch_fsdp2_reshard_after_forward", False),
    "fp8_format": ("fp8", None),
    "norm_epsilon": ("layernorm_epsilon", None),
}
_SBATCH = {
    "nodes": re.compile(r"^#SBATCH.*\s(?:--nodes[= ]|-N ?)\s*(\d{1,9})\b", re.MULTILINE),
    "devices": re.compile(r"^#SBATCH.*\s(?:--gpus-per-node[= ]|--gres[= ]gpu:)(?:[\w-]+:)?(\d{1,9})\b", re.MULTILINE),
}


def logged_arguments(text: str, where: str, reading: Reading) -> Settings | None:
    """None unless the text has the table, whose lines may carry a launcher's prefix."""
    if " ... " not in text and " ...." not in text:
        return None
    values = {name: value.strip() for name, value in _LOGGED.findall(text)}
    if "micro_batch_size" not in values:
        return None
    if "tensor_model_parallel_size" not in values or "world_size" not in values:
        message = f"{where}: the table of Megatron's arguments is cut short, before world_size."
        raise PlannerError("malformed_file", message, "Copy the log up to the line 'end of arguments'.")
    settings = Settings({name: value.strip("[]'") for name, value in values.items() if value != "None"}, where)
    reading.devices = settings.optional("world_size")
    return settings


def script_arguments(script: Script, text: str, where: str, reading: Reading) -> Settings:
    launches = _launches(script)
    if not launches:
        message = f"{where} holds no Megatron arguments, DeepSpeed config or Accelerate config."
        raise PlannerError("malformed_file", message, "Pass the launch script, its log, ds_config.json or the YAML.")
    if len(launches) > 1:
        reading.notes.append(f"The script has {len(launches)} different launch commands; the last one was read.")
    words = launches[-1]
    reading.unresolved = list(dict.fromkeys(name for word in words for name in unknowns(word) if name != "$@"))
    program = next((place for place, word in enumerate(words) if _is_program(word)), 0)
    launcher, arguments = Settings(_flags(words[:program]), where, flags=True), _flags(words[program:])
    # Where the program's path is itself unknown, the launcher's flags lie among the program's.
    both = Settings({**arguments, **launcher.values}, where, flags=True)
    reading.nodes = _size(both, ("nnodes", "num_nodes", "nodes"), _SBATCH["nodes"].search(text))
    per_node = ("nproc_per_node", "num_gpus", "gpus_per_node", "ntasks_per_node")
    reading.devices_per_node = _size(both, per_node, _SBATCH["devices"].search(text))
    if reading.nodes is None and "nproc_per_node" in both.values and "nnodes" not in both.values:
        reading.nodes = 1  # torchrun's default
    sizes = {name: value for name, value in script.defaulted.items() if not re.search("PORT|RANK|^CUDA|^NCCL", name)}
    if taken := [f"{name}={value}" for name, value in sizes.items() if value.isdecimal() and value in words]:
        reading.notes.append(f"The script's own defaults were taken for {', '.join(taken)}.")
    if stray := [name for word in _stray_unknowns(words[program + 1 :]) for name in unknowns(word) if name != "$@"]:
        reading.notes.append(f"{', '.join(dict.fromkeys(stray))} may add flags that were not read.")
    arguments["program"] = words[program]
    return Settings(arguments, where, flags=True)


def _is_program(word: str) -> bool:
    return word.endswith(".py")


def _stray_unknowns(words: list[str]) -> list[str]:
    """Unknown words that stand where a flag could: anywhere but straight after a flag that needs a value."""
    first = next((place for place, word in enumerate(words) if word in _TELLTALES), 0)
    takes_value = re.compile(r"--.*(path|dir|file|model|size|layers|iters|interval|length|save|load|lr|name|samples)$")
    return [
        word for before, word in zip(words[first:], words[first + 1 :], strict=False) if not takes_value.match(before)
    ]


def _size(flags: Settings, names: tuple[str, ...], directive: re.Match[str] | None) -> int | None:
    for name in names:
        if str(flags.get(name)).isdecimal():
            return flags.optional(name)
    return int(directive[1]) if directive else None


def _launches(script: Script) -> list[list[str]]:
    """The distinct commands that carry Megatron's flags."""
    commands = [_unnested(words) for words in script.commands if words and words[0] not in ("echo", "printf")]
    loose = [words for words in commands if words and words[0].startswith("--")]
    if loose and len(loose) < len(commands):
        raise ValueError(f"the line that starts with {loose[0][0]} is cut off from its command; check the \\ above it")
    if loose:  # a file of flags alone
        commands = [[word for words in loose for word in words]]
    launches = [words for words in commands if _has_flags(words)]
    return list(map(list, dict.fromkeys(map(tuple, launches))))


def _has_flags(words: list[str]) -> bool:
    return any(word.partition("=")[0].replace("_", "-") in _TELLTALES for word in words)


def _unnested(words: list[str]) -> list[str]:
    """Open up a command that is handed to `bash -c` or `eval` as one string."""
    opened = []
    for word in words:
        if re.search(r"\s--\w", word):
            marked = word.replace("\0", "\1").replace("\1$", "\1\2").replace("(…)", "…")  # unknowns stay as they are
            inner = [part for command in read_script(marked).commands for part in command]
            opened += [part.replace("\1", "\0").replace("\2", "$") for part in inner]
        else:
            opened.append(word)
    return opened


def _flags(words: list[str]) -> dict[str, Any]:
    """By argparse's names. A flag alone is true, and the last of a repeated flag wins."""
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            found[name.replace("-", "_")] = values = [value] if equals else []
        elif re.match(r"\d?[<>]", word):  # a redirection ends the arguments
            values = []
        elif not (unknowns(word) and (values or unknowns(word) == ["$@"])):
            values.append(word)
    flags: dict[str, Any] = {}
    for name, values in found.items():
        name, meaning = _RENAMED.get(name, (name, None))
        flags[name] = meaning if meaning is not None else " ".join(values) or True
    return flags
