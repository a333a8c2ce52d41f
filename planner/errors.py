"""The one kind of error that users see."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

CHECK_FAILED, BAD_INPUT, NOTHING_FITS, BUG, INTERRUPTED = 1, 2, 3, 70, 130  # exit statuses


class PlannerError(Exception):
    """A problem with the user's input: `message` says what is wrong and `remedy` what to do about it."""

    def __init__(self, code: str, message: str, remedy: str) -> None:
        super().__init__(code, message, remedy)
        self.code, self.message, self.remedy = code, message, remedy

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}"

    @property
    def exit_status(self) -> int:
        return NOTHING_FITS if self.code == "nothing_fits" else BAD_INPUT


def suggest(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """A remedy for a misspelt name: the nearest known one, else `otherwise`, else the whole list."""
    names = sorted(known)
    if nearest := get_close_matches(name.lower(), names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return otherwise or f"Use one of: {', '.join(names)}."
