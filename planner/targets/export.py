"""What an exporter returns: the trainer's own files, and the command line that uses them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from planner.plan.layout import Assignment
from planner.targets.target import Case


@dataclass(frozen=True)
class Setting:
    """A value that only the user knows. It is a variable of `settings.sh`, which the launcher exports."""

    name: str
    meaning: str
    default: str = ""
    required: bool = True  # whether the launcher stops while it is empty


@dataclass(frozen=True)
class Beside:
    """The path of one of the export's files, wherever the folder has been moved."""

    name: str


Word = str | Setting | Beside  # a plain string reaches the program as it is: the launcher quotes it

SCRIPT = Setting("TRAIN_SCRIPT", "The path of your training script")


@dataclass(frozen=True)
class Export:
    """The launcher runs `torchrun … *program *arguments "$@"`, with the export's folder on PYTHONPATH."""

    files: Mapping[str, str] = field(default_factory=dict)  # name → text; a second export replaces them
    program: Sequence[Word] = (SCRIPT,)
    arguments: Sequence[Sequence[Word]] = ()  # one line of the script each
    settings: Sequence[Setting] = ()  # those that the files read from the environment
    environment: Mapping[str, str | Beside | None] = field(default_factory=dict)  # None unsets a variable
    notes: Sequence[str] = ()  # what the user must still do or know


Exporter = Callable[[Case, Assignment], Export]
