"""Writes an export's folder, so that a second export replaces all of the first and nothing of the user's."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from planner.errors import PlannerError
from planner.files import Record, check_outputs, read_document, read_text, to_json, validate, write_text
from planner.targets.importing.shell.follow import read_script
from planner.targets.launch.build import LAUNCH_FILE, SETTINGS_FILE, SLURM_FILE, LaunchFiles

MANIFEST_FILE = ".planner-export.json"


class Manifest(Record):
    """What exports wrote into a folder. A file that matches none of its hashes is the user's."""

    sha256: dict[str, list[str]] = {}  # noqa: RUF012 - pydantic copies it


@dataclass(frozen=True)
class Written:
    files: list[str]
    kept: list[str]  # the user's settings, and files that the user edited
    removed: list[str]  # of an earlier export
    unfilled: dict[str, str]  # settings at which the launcher would stop, and what they mean


def write_folder(folder: Path, launch: LaunchFiles, *, slurm: bool, inputs: Iterable[Path] = ()) -> Written:
    """Writes nothing if an edited file would have to change. `inputs` are never replaced or removed."""
    if folder.exists() and not folder.is_dir():
        raise PlannerError("unwritable_file", f"{folder} is a file.", "Name a folder after -o.")
    earlier = _earlier_hashes(folder)
    files = {name: text for name, text in launch.files.items() if name != SLURM_FILE or slurm or name in earlier}
    blank = files.pop(SETTINGS_FILE)
    hashes = {name: [_hash(text)] for name, text in files.items()}
    both = {name: [*earlier.get(name, ()), *hashes.get(name, ())] for name in earlier | hashes}
    protected = {path.resolve() for path in inputs}
    kept = {name for name in both if _is_edited(folder / name, both[name])}
    if outdated := sorted(name for name in kept & {*files} if hashes[name][0] not in earlier.get(name, ())):
        raise PlannerError(
            "unwritable_file",
            f"In {folder}, this export would overwrite what may be your own work: {', '.join(outdated)}.",
            "Move that away, or name another folder after -o.",
        )
    kept |= {name for name in earlier.keys() - files.keys() if (folder / name).resolve() in protected}
    if (folder / SETTINGS_FILE).exists():
        kept.add(SETTINGS_FILE)
    unfilled = _unfilled(launch, read_text(folder / SETTINGS_FILE) if SETTINGS_FILE in kept else blank)
    files = {name: text for name, text in (files | {SETTINGS_FILE: blank}).items() if name not in kept}
    removed = sorted(earlier.keys() - files.keys() - kept)
    check_outputs([folder / name for name in (MANIFEST_FILE, *files)], protected)
    _write_manifest(folder, both)  # so that an export that is interrupted can be repeated
    for name, text in files.items():
        write_text(folder / name, text, executable=name in (LAUNCH_FILE, SLURM_FILE))
    for name in removed:
        (folder / name).unlink()
    _write_manifest(folder, {name: earlier[name] for name in sorted(kept & {*earlier})} | hashes)
    return Written(sorted(files), sorted(kept), removed, unfilled)


def edited_files(folder: Path) -> list[str]:
    """The files of an export that the user has changed. Without a manifest, even the launcher is the user's."""
    hashes: dict[str, list[str]] = {LAUNCH_FILE: [], **_earlier_hashes(folder)}
    return [name for name in hashes if _is_edited(folder / name, hashes[name])]


def copy_export(folder: Path, copy: Path, *, without: Iterable[str] = ()) -> None:
    """Copies the files of an export as they are now, and none of the user's own."""
    for name in {MANIFEST_FILE, *_earlier_hashes(folder)} - {*without}:
        write_text(copy / name, read_text(folder / name), executable=name in (LAUNCH_FILE, SLURM_FILE))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _earlier_hashes(folder: Path) -> dict[str, list[str]]:
    """The hashes of the files that an earlier export wrote, and that are still there."""
    path = folder / MANIFEST_FILE
    if not path.is_file():
        return {}
    present = {each.name for each in folder.iterdir()}
    manifest = validate(Manifest, read_document(path), str(path))
    return {name: hashes for name, hashes in manifest.sha256.items() if name in present}


def _write_manifest(folder: Path, hashes: dict[str, list[str]]) -> None:
    write_text(folder / MANIFEST_FILE, to_json(Manifest(sha256=hashes).model_dump()))


def _is_edited(path: Path, hashes: list[str]) -> bool:
    return path.exists() and not (path.is_file() and _hash(read_text(path)) in hashes)


def _unfilled(launch: LaunchFiles, settings: str) -> dict[str, str]:
    try:
        script = read_script(settings)
    except (ValueError, RecursionError):  # the user's own shell, which bash will judge
        return {}
    return {each.name: each.meaning for each in launch.settings if each.required and not script.value(each.name)}


def stale_settings(folder: Path, launch: LaunchFiles) -> list[str]:
    """Notes on where a settings.sh of an earlier export is not what this one would have written."""
    try:
        script = read_script(read_text(folder / SETTINGS_FILE))
    except (ValueError, RecursionError):
        return []
    planned = [each for each in launch.settings if each.planned and script.value(each.name) != each.planned]
    defaulted = [each for each in launch.settings if each.default and not script.value(each.name)]
    notes = [f"The plan has {each.name}={each.planned}, unlike your {SETTINGS_FILE}." for each in planned]
    if defaulted:
        values = ", ".join(f"{each.name}={each.default}" for each in defaulted)
        notes.append(f"Your {SETTINGS_FILE} lacks some values, so the launcher takes {values}.")
    return notes
