"""Values that only running a script would tell. Each stays in the text as a mark, which passes through any quoting."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

MARK = re.compile("\ue000([0-9a-f]*)\ue001")  # between two private-use characters
OUTPUT = "$(…)"  # the name of a command's output, until a variable holds it


@dataclass(frozen=True)
class Unknown:
    name: str  # what the user could supply: `$1` or `$TP`
    flags: tuple[str, ...] = ()  # those that it may stand for, if the script shows them

    def __str__(self) -> str:
        return "\ue000" + " ".join([self.name, *self.flags]).encode(errors="replace").hex() + "\ue001"


def unknowns(text: str) -> list[Unknown]:
    """The unknowns that are marked in a text."""
    decoded = (bytes.fromhex(code).decode().split(" ") for code in MARK.findall(text))
    return [Unknown(name, tuple(flags)) for name, *flags in decoded]


def readable(text: str) -> str:
    """The text with each unknown as its name."""
    return MARK.sub(lambda mark: unknowns(mark[0])[0].name, text)


def either(one: list[str], other: list[str], cause: str) -> list[str]:
    """A variable's value after a branch on `cause`: the words that both sides begin and end with, around an unknown."""
    if one == other:
        return one
    first = " ".join(one).split()
    second = " ".join(other).split()
    start = _shared(first, second)
    end = _shared(reversed(first[start:]), reversed(second[start:]))
    middles = [words[start : len(words) - end] for words in (first, second)]
    flags = dict.fromkeys(flag for words in middles for word in words for flag in _flags_in(word))
    marks = [str(Unknown(cause))] if any(words and not _flags_in(words[0]) for words in middles) else []
    marks += [str(Unknown(cause, tuple(flags)))] if flags else []
    words = [*first[:start], *marks, *first[len(first) - end :]]
    return words if max(len(one), len(other)) > 1 else [" ".join(words)]


def _shared(one: Iterable[str], other: Iterable[str]) -> int:
    same = [left == right for left, right in zip(one, other, strict=False)]
    return [*same, False].index(False)


def _flags_in(word: str) -> list[str]:
    if word.startswith("--"):
        return [word.partition("=")[0]]
    return [flag for each in unknowns(word) for flag in each.flags]
