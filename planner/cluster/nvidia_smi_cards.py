"""Reads the devices that `nvidia-smi` and `nvidia-smi -L` list. They give names, but no link."""

from __future__ import annotations

import re
from typing import NamedTuple

from planner.cluster.local import device_for

_LISTED = re.compile(r"\bGPU (\d{1,4}): (.+?) \(UUID", re.IGNORECASE)
_ROW = re.compile(r"\| ?(\d{1,4}) ([^|]+?) (?:On|Off|TCC|WDDM|MCDM) ?\| ?[0-9a-f]+:[0-9a-f]+:", re.IGNORECASE)
_MEMORY = re.compile(r"\dMiB ?/ ?(\d{1,9})MiB", re.IGNORECASE)
_CUT = "..."


class Card(NamedTuple):
    product: str  # as the driver names it; the table cuts a long name short
    memory_gib: float | None = None

    @property
    def device(self) -> str | None:
        """The built-in device; None if there is none, or if the name is cut before it tells SXM from PCIe."""
        device = device_for(self.product, self.memory_gib)
        if self.product.endswith(_CUT) and "sxm" not in self.product.lower():
            as_pcie = device_for(f"{self.product} PCIe", self.memory_gib)
            return device if as_pcie in (device, None) else None
        return device


def read_cards(text: str) -> list[Card]:
    """One node's devices, each once however often it is listed; none if the text lists none."""
    lines = [" ".join(line[:300].split()) for line in text.split("\n") if line.strip()]
    listed: dict[int, str] = {}
    cards: dict[int, Card] = {}
    for line, below in zip(lines, [*lines[1:], ""], strict=False):
        if match := _LISTED.search(line):
            listed[int(match[1])] = match[2]
        elif match := _ROW.search(line):
            memory = _MEMORY.search(below)
            cards[int(match[1])] = Card(match[2], int(memory[1]) / 1024 if memory else None)
    for index, product in listed.items():
        cards[index] = Card(product, cards[index].memory_gib if index in cards else None)
    return list(cards.values())
