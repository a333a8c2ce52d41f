"""From a user's launch script, log or config to the job that it describes. Nothing in it is run."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from planner.errors import PlannerError
from planner.targets.accelerate.read import read_accelerate
from planner.targets.deepspeed.read import read_deepspeed
from planner.targets.huggingface.read.beside import read_peft
from planner.targets.huggingface.read.command import read_tuning_config, read_tuning_script
from planner.targets.importing.foreign import BY_HAND, refuse_foreign_command, refuse_foreign_config
from planner.targets.importing.launch import program_place
from planner.targets.importing.reading import Reading
from planner.targets.importing.shell.unknown import readable
from planner.targets.importing.source import Source
from planner.targets.megatron.read.log import read_megatron_log
from planner.targets.megatron.read.script import read_megatron_script
from planner.targets.torchtitan.read import read_torchtitan

# Each gives None for a file that is not of its format. A new format is one module and one entry here.
FORMATS: dict[str, Callable[[Source], Reading | None]] = {
    "a Megatron-LM log": read_megatron_log,
    "a fine-tuning command": read_tuning_script,
    "a TRL, Axolotl or LLaMA-Factory YAML": read_tuning_config,
    "a Megatron-LM script": read_megatron_script,
    "a DeepSpeed config": read_deepspeed,
    "an Accelerate config": read_accelerate,
    "PEFT's adapter_config.json": read_peft,
    "a torchtitan TOML": read_torchtitan,
}


def read_job(source: Source) -> Reading:
    refuse_foreign_config(source)
    for read in FORMATS.values():
        if reading := read(source):
            return reading
    runs = ""
    for command in source.script.commands:
        refuse_foreign_command(source, command)
        if (place := program_place(command.words)) is not None:
            runs = f": it runs {Path(readable(command.words[place])).name:.60}"
    *others, last = FORMATS
    raise PlannerError(
        "unknown_trainer",
        f"{source.path} is not for a trainer that planner reads{runs}.",
        f"Pass {', '.join(others)} or {last}. A plan or a model goes in MODEL, without --from. {BY_HAND}",
    )
