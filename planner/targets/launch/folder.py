"""Writes an export's folder, so that a second export replaces all of the first and nothing of the user's."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from planner.errors import PlannerError
from planner.files import read_text, write_text
from planner.targets.importing.shell import read_script
from planner.targets.launch.build import LAUNCH_FILE, SETTINGS_FILE, SLURM_FILE, LaunchFiles
from planner.targets.launch.scripts import MARK

_LIST_PREFIX = "# The next export replaces: "
_LIST = re.compile(rf"^{_LIST_PREFIX}([\w. -]+)$", re.MULTILINE)


@dataclass(frozen=True)
class Written:
    files: list[str]
    kept: list[str]  # the user's file, if it was there already
    removed: list[str]  # of an earlier export
    unfilled: dict[str, str]  # settings at which the launcher would stop, and what they mean


def write_folder(folder: Path, launch: LaunchFiles, *, slurm: bool) -> Written:
    if folder.exists() and not folder.is_dir():
        raise PlannerError("unwritable_file", f"{folder} is a file.", "Name a folder after -o.")
    earlier = _earlier_files(folder)
    files = {name: text for name, text in launch.files.items() if name != SLURM_FILE or slurm or name in earlier}
    blank = files.pop(SETTINGS_FILE)
    # The list comes first in writing too, so that an export that is interrupted can be repeated.
    shebang, title, rest = files.pop(LAUNCH_FILE).split("\n", 2)
    listed = _LIST_PREFIX + " ".join(sorted([LAUNCH_FILE, *files]))
    files = {LAUNCH_FILE: "\n".join([shebang, title, listed, rest]), **files}
    for name, text in files.items():
        if name not in earlier and (path := folder / name).exists() and not _is_ours(path, text):
            raise PlannerError(
                "unwritable_file",
                f"{path} was not written by planner export, and would be overwritten.",
                "Move it away, or name another folder after -o.",
            )
    kept = [SETTINGS_FILE] if (folder / SETTINGS_FILE).exists() else []
    unfilled = _unfilled(launch, read_text(folder / SETTINGS_FILE) if kept else blank)
    files |= {} if kept else {SETTINGS_FILE: blank}
    for name, text in files.items():
        write_text(folder / name, text, executable=name in (LAUNCH_FILE, SLURM_FILE))
    removed = sorted(name for name in earlier - {*files, SETTINGS_FILE} if (folder / name).is_file())
    for name in removed:
        (folder / name).unlink()
    return Written(sorted(files), kept, removed, unfilled)


def _earlier_files(folder: Path) -> set[str]:
    path = folder / LAUNCH_FILE
    found = _LIST.search(read_text(path)) if path.is_file() else None
    return set(found[1].split()) if found else set()


def _is_ours(path: Path, text: str) -> bool:
    return path.is_file() and ((present := read_text(path)) == text or MARK in present)


def _unfilled(launch: LaunchFiles, settings: str) -> dict[str, str]:
    try:
        script = read_script(settings)
    except (ValueError, RecursionError):  # the user's own shell, which bash will judge
        return {}
    return {each.name: each.meaning for each in launch.settings if each.required and not script.value(each.name)}
