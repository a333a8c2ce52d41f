"""Checked access to a Hugging Face config's keys, with a family's defaults for those that are absent."""

from __future__ import annotations

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, NoReturn, TypeVar

from planner.errors import PlannerError, suggest
from planner.model.graph import MAX_LAYERS

MAX_COUNT = 2**31
MISSPELT_SIMILARITY = 0.9  # real configs have distinct keys up to 0.89 alike, as head_dim and v_head_dim

Name = TypeVar("Name", bound=str)


class Keys:
    """In `names`, spaces separate the spellings of one key; the first that the config has is used."""

    def __init__(self, config: Mapping[str, Any], where: str) -> None:
        self.config, self.where = config, where
        self.asked: list[list[str]] = []
        self.absent: list[str] = []
        self.parts: dict[str, Keys] = {}

    def refuse(self, problem: str, remedy: str) -> NoReturn:
        raise PlannerError("bad_value", f"{self.where}: {problem}.", remedy)

    def _find(self, names: str, default: Any) -> tuple[str, Any]:
        spellings = names.split()
        self.asked.append(spellings)
        for name in spellings:
            if name in self.config:
                return name, self.config[name]
        self.absent += spellings
        return spellings[0], default

    def optional(self, names: str, default: int | None = None, least: int = 1) -> int | None:
        """A whole number that may be null."""
        name, value = self._find(names, default)
        if value is None:
            return None
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not least <= value <= MAX_COUNT
            or value % 1
        ):
            self.refuse(f"{name} is {value!r:.60}", f"Write a whole number from {least} to {MAX_COUNT:,}, unquoted.")
        return int(value)

    def count(self, names: str, default: int | None, least: int = 1) -> int:
        value = self.optional(names, default, least)
        if value is None:
            self.refuse(f"{self._find(names, None)[0]} has no value", "Give it a whole number.")
        return value

    def layers(self, names: str, default: int) -> int:
        return self.within_limit(self.count(names, default))

    def within_limit(self, layers: int) -> int:
        if layers > MAX_LAYERS:
            message = f"{self.where}: {layers:,} layers are over the limit of {MAX_LAYERS:,}."
            raise PlannerError("over_limit", message, "Use fewer layers.")
        return layers

    def number(self, names: str, default: float, most: float = 1e30) -> float:
        """A number that is not negative; null reads as 0."""
        name, value = self._find(names, default)
        if value is not None and (
            isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most
        ):
            self.refuse(f"{name} is {value!r:.60}", f"Write a number from 0 to {most:g}, unquoted.")
        return float(value or 0)

    def share(self, names: str, default: float = 0) -> float:
        return self.number(names, default, most=1)

    def flag(self, names: str, default: bool = False) -> bool:
        name, value = self._find(names, default)
        if value not in (True, False, None):
            self.refuse(f"{name} is {value!r:.60}", "Write true or false, unquoted.")
        return bool(value)

    def choice(self, names: str, default: Name, known: tuple[Name, ...]) -> Name:
        name, value = self._find(names, default)
        typed = str(value or default).strip().lower()
        if typed not in known:
            self.refuse(f"{name} is {value!r:.60}", suggest(typed, known))
        return known[known.index(typed)]

    def text(self, names: str, default: str) -> str:
        name, value = self._find(names, default)
        if not isinstance(value, str | None):
            self.refuse(f"{name} is {value!r:.60}", "Write it as text, in quotes.")
        return default if value is None else value.strip()

    def items(self, names: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        name, value = self._find(names, default)
        if value is not None and not (isinstance(value, list) and all(type(item) is kind for item in value)):
            self.refuse(f"{name} is {value!r:.60}", f"Write a list of {'names' if kind is str else 'whole numbers'}.")
        return list(value or ())

    def part(self, names: str) -> Keys:
        """A nested table, which may be absent."""
        name, value = self._find(names, None)
        if not isinstance(value, Mapping | None):
            self.refuse(f"{name} is {value!r:.60}", "Write it as a table of keys and values.")
        return self.parts.setdefault(name, Keys(value or {}, f"{self.where}, {name}"))

    def quotient(self, total: int, parts: int, what: str) -> int:
        if total % parts:
            self.refuse(f"{what}, but {total} is not a multiple of {parts}", "Correct one of the two.")
        return total // parts

    def refuse_misspellings(self) -> None:
        """A key that nothing read, and that is nearly one whose default was taken, would change the model silently."""
        read = {name for spellings in self.asked for name in spellings}
        for name in self.config:
            if name not in read and (
                meant := get_close_matches(str(name).strip().lower(), self.absent, 1, MISSPELT_SIMILARITY)
            ):
                raise PlannerError("unknown_key", f"{self.where}: unknown key '{name}'.", f"Did you mean '{meant[0]}'?")
        for part in self.parts.values():
            part.refuse_misspellings()
