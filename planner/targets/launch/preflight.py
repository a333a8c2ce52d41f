"""The script with which a launcher finds the installed release of its trainer, and checks what that needs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple

from planner.targets.launch.parts import Export, Requirement, render

FILE = "preflight.py"


def script(trainer: Requirement, releases: Mapping[str, Export | str]) -> str:
    """`releases` has each version's export, the plan's own first, or the reason why that version cannot run it."""
    needs = {
        version: each if isinstance(each, str) else [astuple(needed) for needed in each.requirements]
        for version, each in releases.items()
    }
    return render("launch/preflight.py.j2", trainer=trainer, releases=needs)
