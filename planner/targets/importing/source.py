"""A user's file, as each format's reader is handed it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from planner.errors import PlannerError
from planner.files import read_document, read_text
from planner.targets.importing.launch import slurm_variables
from planner.targets.importing.shell.follow import read_script
from planner.targets.importing.shell.script import Script

MAX_SCRIPT_CHARACTERS = 2**18
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml")


@dataclass(frozen=True)
class Supplied:
    """What the user adds to the file."""

    arguments: Sequence[str] | None = None  # the script's own
    variables: Mapping[str, str] = field(default_factory=dict)
    ignored: Sequence[str] = ()  # settings, or `all`

    def ignores(self, setting: str) -> bool:
        return bool({"all", _plain(setting)} & set(map(_plain, self.ignored)))


def named_file(source: Path, name: str) -> Path:
    """The file that a config or script names. Trainers look from where they are started, often a folder above it."""
    places = [*(folder / name for folder in source.absolute().parents), Path(name), source.parent / Path(name).name]
    if found := next((place for place in (source.parent / name, *places) if os.path.isfile(place)), None):  # noqa: PTH113
        return found
    raise PlannerError("unreadable_file", f"{source} names {name:.200}, which is missing.", "Put it beside that file.")


def _plain(setting: str) -> str:
    return setting.strip().lstrip("-$").replace("-", "_").lower()


@dataclass(frozen=True)
class Source:
    path: Path
    supplied: Supplied = field(default_factory=Supplied)

    @cached_property
    def text(self) -> str:
        return read_text(self.path)

    @property
    def is_config(self) -> bool:
        return self.path.suffix.lower() in _CONFIG_SUFFIXES or self.text.lstrip().startswith("{")

    @cached_property
    def document(self) -> dict[str, Any]:
        """The keys of a config; none for a script or a log."""
        return read_document(self.path, yaml_version=(1, 1)) if self.is_config else {}

    @cached_property
    def script(self) -> Script:
        """The file as a shell script; an empty one for a config."""
        if self.is_config:
            return Script()
        if len(self.text) > MAX_SCRIPT_CHARACTERS:
            raise self.not_shell("it is over 256 KiB, and has no table of Megatron's arguments as a log would")
        try:
            variables = {**slurm_variables(self.text), **self.supplied.variables}
            return read_script(self.text, self.path.parent, self.supplied.arguments, variables)
        except RecursionError:
            raise self.not_shell("it nests too deeply") from None
        except ValueError as error:
            raise self.not_shell(str(error)) from None

    def not_shell(self, cause: str) -> PlannerError:
        remedy = "Mend that, or pass the log of a run, whose table of arguments is exact."
        return PlannerError("malformed_file", f"{self.path} cannot be read as a launch script: {cause}.", remedy)
