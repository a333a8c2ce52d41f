"""Values as users type them after a flag: counts with a suffix, and pinned layout keys."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from planner.errors import PlannerError, suggest
from planner.plan.activations import MODULE_KEYS, module_names, modules_text
from planner.plan.job import Choice
from planner.plan.layout import Layout
from planner.plan.rules import value_objection

LAYOUT_KEYS = tuple(field.name for field in fields(Layout))
_COUNT = re.compile(r"(\d+\.?\d*(?:e\+?\d{1,2})?)\s*([kmbgt]?)", re.IGNORECASE)
_POWERS = {"": 0, "k": 1, "m": 2, "b": 3, "g": 3, "t": 4}


def count_of(value: Any, name: str, base: int) -> int:
    """`8k`, `4M`, `2T`, `1e12` or `4,096`. A suffix is a power of `base`: 1024 for sizes, 1000 for a run's tokens."""
    text = re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", str(value).strip())
    match = _COUNT.fullmatch(text) if len(text) < 40 else None
    count = float(match[1]) * base ** _POWERS[match[2].lower()] if match else 0
    if count < 1 or abs(count - round(count)) > 1e-9 * count:
        raise PlannerError("bad_value", f"{name} is '{value}'.", "Write a whole number above 0, such as 4096 or 4k.")
    return round(count)


def layout_key(typed: str) -> str:
    key = typed.strip().lower().removeprefix("layout.").replace("-", "_")
    if key not in LAYOUT_KEYS:
        remedy = suggest(key, LAYOUT_KEYS, "Inputs go after --set; see `planner list keys`.")
        raise PlannerError("unknown_key", f"--fix: there is no layout key '{typed}'.", remedy)
    return key


def pinned(fix: Mapping[str, Any]) -> dict[str, Choice | list[Choice]]:
    """Checked layout keys, each with a value or a list of several."""
    result: dict[str, Choice | list[Choice]] = {}
    for typed, given in fix.items():
        key = layout_key(typed)
        listed = given.strip("[]").split(",") if isinstance(given, str) else given
        values = list(
            dict.fromkeys(_value(key, each) for each in (listed if isinstance(listed, list | tuple) else [listed]))
        )
        if not values:
            raise PlannerError("bad_value", f"--fix: {key} has no value.", "Give it one, or leave it out.")
        result[key] = values if len(values) > 1 else values[0]
    return dict(sorted(result.items(), key=lambda item: LAYOUT_KEYS.index(item[0])))


def choices(fix: Mapping[str, Choice | list[Choice]], key: str) -> list[Choice] | None:
    """The values that a key is pinned to; None if it is free."""
    value = fix.get(key)
    return None if value is None else value if isinstance(value, list) else [value]


def _value(key: str, given: Any) -> Choice:
    if isinstance(given, str):
        given = given.strip().lower().replace("_", "-")
        if key in MODULE_KEYS:
            names = module_names(given.replace("-", "_").replace(" ", "")) - {"none"}
            given = modules_text(names, MODULE_KEYS[key])
    try:
        value: Choice = _adapter(key).validate_python(given)
    except ValidationError as error:
        remedy = error.errors()[0]["msg"].replace("Input should be", "Use").partition(", unable")[0]
        remedy = "Use none, selective, full or mixed" if key == "recompute" else remedy
        raise PlannerError("bad_value", f"--fix: {key} is '{given}'.", f"{remedy}.") from None
    if objection := value_objection(key, value):
        raise refusal(f"--fix: {objection}", "bad_value")
    return value


@cache
def _adapter(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(Layout)[key], config=ConfigDict(allow_inf_nan=False))


def refusal(objection: str, code: str = "illegal_layout") -> PlannerError:
    """An objection's last sentence is its remedy."""
    message, _, remedy = objection.rpartition(". ")
    return PlannerError(code, f"{message}.", remedy) if message else PlannerError(code, objection, "Change that key.")
