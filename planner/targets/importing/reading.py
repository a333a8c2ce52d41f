"""What an importer returns, and checked access to the trainer's settings that it reads."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from planner.errors import PlannerError
from planner.plan.job import Choice
from planner.targets.importing.shell import unknowns

Value = TypeVar("Value")
MAX_NUMBER = 2**53


@dataclass
class Reading:
    """A job as its own files describe it. A key that they leave open is absent."""

    trainer: str
    layout: dict[str, Choice] = field(default_factory=dict)
    job: dict[str, Choice] = field(default_factory=dict)
    nodes: int | None = None
    devices_per_node: int | None = None
    devices: int | None = None
    accumulation: int | None = None  # micro-batches in a step, where that gives the global batch
    optimizer_instances: int = 1  # copies of the sharded state; 0 for one in each node
    config: dict[str, Any] | None = None  # the model, as a Hugging Face config that may lack `vocab_size`
    own_flags: dict[str, str] = field(default_factory=dict)  # as written, where an export would write others
    open_keys: dict[str, str] = field(default_factory=dict)  # key → the setting whose value could not be resolved
    unresolved: list[str] = field(default_factory=list)  # variables, and settings left to "auto"
    unused: list[str] = field(default_factory=list)  # settings that may bear on time or memory, and were not priced
    notes: list[str] = field(default_factory=list)


class Settings:
    """A trainer's settings by name. It remembers which were asked for, so that the rest can be named."""

    def __init__(self, values: Mapping[str, Any], where: str, *, flags: bool = False) -> None:
        self.values, self.where, self._flags = values, where, flags
        self._asked: set[str] = set()

    def spelt(self, name: str) -> str:
        return f"--{name.replace('_', '-')}" if self._flags else name

    def refuse(self, name: str, remedy: str) -> NoReturn:
        raise PlannerError("bad_value", f"{self.where}: {self.spelt(name)} is {self.values[name]!r:.60}.", remedy)

    def is_open(self, name: str) -> bool:
        value = self.values.get(name)
        return isinstance(value, str) and (bool(unknowns(value)) or (not self._flags and value.lower() == "auto"))

    def get(self, name: str) -> Any:
        """None if the setting is absent or its value is open."""
        self._asked.add(name)
        return None if self.is_open(name) else self.values.get(name)

    def number(self, name: str, default: float) -> float:
        if (value := self.get(name)) is None:
            return default
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not 0 <= number <= MAX_NUMBER:
            self.refuse(name, "Write a number, from 0 up.")
        return number

    def optional(self, name: str, least: int = 1) -> int | None:
        if self.get(name) is None:
            return None
        if (number := self.number(name, 0)) % 1 or number < least:
            self.refuse(name, f"Write a whole number of at least {least}.")
        return int(number)

    def count(self, name: str, default: int, least: int = 1) -> int:
        return default if (number := self.optional(name, least)) is None else number

    def flag(self, name: str, default: bool = False) -> bool:
        if (value := self.get(name)) is None:
            return default
        if (word := str(value).lower()) not in ("true", "false", "1", "0", "yes", "no"):
            self.refuse(name, "It takes no value." if self._flags else "Write true or false.")
        return word in ("true", "1", "yes")

    def switch(self, name: str) -> bool:
        """A flag that takes no value, so that it is on even where an unknown word follows it."""
        return self.flag(name) or self.is_open(name)

    def choice(self, name: str, meanings: Mapping[str, Value], default: Value) -> Value:
        if (value := self.get(name)) is None:
            return default
        if (word := str(value).strip().lower()) not in meanings:
            self.refuse(name, f"Use one that can be priced: {', '.join(meanings)}.")
        return meanings[word]

    def unused(self, harmless: re.Pattern[str]) -> list[str]:
        return [self.spelt(name) for name in self.values if name not in self._asked and not harmless.search(name)]


def flattened(document: Mapping[Any, Any], levels: int = 3) -> dict[str, Any]:
    """Nested tables as dotted names."""
    flat: dict[str, Any] = {}
    for key, value in document.items():
        if isinstance(value, Mapping) and levels:
            flat |= {f"{key}.{name}": item for name, item in flattened(value, levels - 1).items()}
        else:
            flat[str(key)] = "[…]" if isinstance(value, list | Mapping) else value
    return flat
