"""Slurm's host lists: `gpu[01-04,07],login1`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import groupby

from planner.errors import PlannerError

MAX_HOSTS = 1_048_576

_NAME = r"[A-Za-z0-9_.:-]"
_ITEM = re.compile(rf"(?!-)(?:{_NAME}|\[[0-9,\s-]*\])+")
_RANGE = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")


def expand(text: str) -> list[str]:
    """The names, in order. Commas, spaces and line ends all separate."""
    if stray := re.sub(r"[,\s]", "", _ITEM.sub("", text)):
        raise _malformed(text, f"'{stray[0]}' is out of place")
    hosts: list[str] = []
    for item in _ITEM.findall(text):
        names = [""]
        for index, part in enumerate(re.split(r"[\[\]]", item)):
            endings = _numbers(part, item) if index % 2 else [part]
            _check_count(len(hosts) + len(names) * len(endings))
            names = [name + ending for name in names for ending in endings]
        hosts += names
    return hosts


def _numbers(ranges: str, item: str) -> list[str]:
    numbers: list[str] = []
    for each in ranges.split(","):
        match = _RANGE.fullmatch(each)
        if not match or (last := int(match[2] or match[1])) < (first := int(match[1])):
            raise _malformed(item, f"'{each}' is not a rising range")
        _check_count(len(numbers) + last - first + 1)
        numbers += [str(number).zfill(len(match[1])) for number in range(first, last + 1)]
    return numbers


def _check_count(count: int) -> None:
    if count > MAX_HOSTS:
        raise PlannerError("over_limit", f"A host list is over the limit of {MAX_HOSTS:,} names.", "Check its ranges.")


def _malformed(text: str, cause: str) -> PlannerError:
    message = f"'{text:.60}' is not a host list: {cause}."
    return PlannerError("bad_hosts", message, "Write it as Slurm does, as in gpu[01-04,07].")


def compress(hosts: Iterable[str]) -> str:
    """A short list that expands to the same names in the same order."""
    items = []
    split = (re.split(r"([0-9]{1,18})$", host)[:2] for host in hosts)
    for (prefix, numbered), run in groupby(split, key=lambda parts: (parts[0], len(parts) > 1)):
        numbers = [parts[-1] for parts in run]
        if not numbered:
            items += numbers
            continue
        ranges = [[numbers[0], numbers[0]]]
        for number in numbers[1:]:
            if number == str(int(ranges[-1][1]) + 1).zfill(len(ranges[-1][0])):
                ranges[-1][1] = number
            else:
                ranges.append([number, number])
        inside = ",".join(first if first == last else f"{first}-{last}" for first, last in ranges)
        items.append(f"{prefix}[{inside}]" if len(numbers) > 1 else prefix + inside)
    return ",".join(items)
