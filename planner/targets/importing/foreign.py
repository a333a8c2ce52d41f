"""Files of trainers that planner does not read, known so that they are refused by name and never misread."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from planner.errors import PlannerError
from planner.targets.importing.launch import flags_of
from planner.targets.importing.reading import names
from planner.targets.importing.shell.script import Command
from planner.targets.importing.source import Source

BY_HAND = "Describe the job with `planner estimate MODEL --fix KEY=VALUE`."


class Foreign(NamedTuple):
    name: str
    settings: frozenset[str]  # keys or flags that only it has
    commands: tuple[str, ...] = ()


# The first that matches is named, so one that extends another comes before it.
FOREIGN = (
    Foreign("ms-swift", names("tuner_type train_type"), ("swift", "megatron")),
    Foreign("GPT-NeoX", names("pipe_parallel_size gpt_j_residual"), ("deepy.py",)),
    Foreign("NeMo", names("exp_manager")),
    Foreign("torchtune", names("checkpointer"), ("tune",)),
)


def refuse_foreign_config(source: Source) -> None:
    _refuse(source, {key.replace("-", "_") for key in source.document}, ())


def refuse_foreign_command(source: Source, command: Command) -> None:
    before_flags = next((place for place, word in enumerate(command.words) if word.startswith("--")), None)
    _refuse(source, flags_of(command.words).values, [Path(word).name for word in command.words[:before_flags][:3]])


def _refuse(source: Source, settings: Collection[str], programs: Collection[str]) -> None:
    for trainer in FOREIGN:
        if signs := [*(name for name in trainer.commands if name in programs), *sorted(trainer.settings & {*settings})]:
            raise not_read(source, trainer.name, signs[0])


def not_read(source: Source, trainer: str, sign: str) -> PlannerError:
    message = f"{source.path} is for {trainer} (it has {sign}), whose files planner does not read."
    return PlannerError("unknown_trainer", message, BY_HAND)


def not_planned(where: str, task: str) -> PlannerError:
    message = f"{where} is for {task:.60}, and of fine-tuning's tasks planner reads sft and dpo."
    return PlannerError("unknown_task", message, "Pass a config that trains with one of those.")
