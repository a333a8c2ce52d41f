"""Reading, validating and writing users' files. Every reader starts here."""

from __future__ import annotations

import hashlib
import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from planner import interrupts
from planner.errors import PlannerError, suggest

FORMAT = 1
MAX_FILE_BYTES = 64 * 2**20
MAX_NESTING = 100


class Record(BaseModel):
    """The base of everything that is read from a file or a flag: immutable, with no unknown key and no NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Source(Record):
    """The file that an input came from. In a saved plan the path is relative to the plan's folder."""

    path: str
    sha256: str


RecordT = TypeVar("RecordT", bound=BaseModel)


def read_text(path: Path) -> str:
    """The file's text, with newlines as `\\n`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PlannerError("unreadable_file", f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise PlannerError("over_limit", f"{path} is over the limit of 64 MiB per file.", "Pass a smaller file.")
    return data.decode(json.detect_encoding(data), errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def source_of(path: Path) -> Source:
    """Hashes the text and not the bytes, so that a checkout with other line ends is the same input."""
    return Source(path=path.as_posix(), sha256=hashlib.sha256(read_text(path).encode()).hexdigest())


def read_document(path: Path, *, yaml_version: tuple[int, int] = (1, 2), unique_keys: bool = False) -> dict[str, Any]:
    """The keys of a TOML or YAML file, by its suffix, or else of a JSON file.

    Trainers read their YAML as version 1.1, where `no` is false. `unique_keys` refuses a repeated key in JSON too.
    """
    text = read_text(path)
    kind = {".toml": "TOML", ".yaml": "YAML", ".yml": "YAML"}.get(path.suffix.lower(), "JSON")
    try:
        if kind == "YAML":
            from planner.yaml_text import parse_yaml

            document = parse_yaml(text, yaml_version)
        elif kind == "TOML":
            document = tomllib.loads(text)
        else:
            document = json.loads(text, object_pairs_hook=_without_repeats if unique_keys else None)
    except (ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        remedy = "Mend that place, or copy the whole file again."
        if "\N{NO-BREAK SPACE}" in text:
            remedy = "It holds no-break spaces, as text from a web page does. Replace them with plain ones."
        raise PlannerError("malformed_file", f"{path} is not valid {kind}: {cause}.", remedy) from None
    if not isinstance(document, dict):
        raise PlannerError(
            "malformed_file", f"{path} holds no keys.", f"Write it as a {kind} table of keys and values."
        )
    version = document.get("format", FORMAT)
    if isinstance(version, int) and version > FORMAT:
        raise PlannerError(
            "newer_format", f"{path} has format {version}; this planner reads format {FORMAT}.", "Upgrade planner."
        )
    for key, value in document.items():
        if _nesting(value) > MAX_NESTING:
            message = f"{path}: '{key}' is nested over the limit of {MAX_NESTING} levels."
            raise PlannerError("over_limit", message, "Remove that key, or flatten it.")
    return {str(key): value for key, value in document.items()}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'found duplicate key "{key}"')
    return dict(pairs)


def _nesting(value: Any) -> int:
    """How many levels of tables and lists a value has."""
    depth = 0
    level = [value]
    while containers := [each for each in level if isinstance(each, dict | list)]:
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth


def validate(record: type[RecordT], data: Mapping[str, Any], where: str) -> RecordT:
    """`data` as a `record`, or an error that names `where` (a file or a flag) and the field."""
    try:
        return record.model_validate(data)
    except ValidationError as error:
        # A misspelt key also leaves a required one missing; the misspelling is the cause.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    field = ".".join(map(str, problem["loc"]))
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        schema = record.model_json_schema()
        keys = {key for part in (schema, *schema.get("$defs", {}).values()) for key in part.get("properties", ())}
        remedy = suggest(str(problem["loc"][-1]), keys - {problem["loc"][-1]}, "Remove it; see `planner list keys`.")
        raise PlannerError("unknown_key", f"{where}: unknown key '{field}'.", remedy)
    if problem["type"] == "missing":
        raise PlannerError("missing_key", f"{where}: '{field}' is missing.", f"Add '{field}'.")
    cause = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if not field:
        raise PlannerError("bad_value", f"{where}: {cause}.", "Correct those values.")
    raise PlannerError("bad_value", f"{where}: {field} is {problem['input']!r:.60}.", f"{cause[0].upper()}{cause[1:]}.")


def to_json(value: Any, *, sort_keys: bool = False) -> str:
    """JSON with floats rounded to nine digits, so that the same input gives the same bytes on any machine."""
    return json.dumps(_rounded(value), indent=1, allow_nan=False, sort_keys=sort_keys) + "\n"


def _rounded(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.9g}")
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return value


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path]) -> None:
    """Before long work: refuses a file that cannot be written, or that is an input or another output."""
    taken = {os.path.realpath(path) for path in inputs}
    for path in filter(None, outputs):
        if (target := os.path.realpath(path)) in taken:
            raise PlannerError("bad_usage", f"{path} is already an input or an output.", "Name another file.")
        taken.add(target)
        _refuse_irreplaceable(path)
        folder = next(each for each in Path(target).parents if each.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            message = f"Cannot write {path}: {folder} is not a writable folder."
            raise PlannerError("unwritable_file", message, "Choose a folder that you can write to.")


def _refuse_irreplaceable(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise PlannerError("unwritable_file", f"Cannot write {path}: it is not a plain file.", "Name a file.")
    if _is_open_stream(path):
        message = f"Cannot write {path}: it is a stream of this command, and what it holds would be lost."
        raise PlannerError("unwritable_file", message, "Name another file, or print with --json.")
    if not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        message = f"Cannot write {path}: it is read-only."
        raise PlannerError("unwritable_file", message, "Name another file, or make it writable.")


def _is_open_stream(path: Path) -> bool:
    """Whether the shell has redirected a stream to this file, as with `-o /dev/stdout >> log`."""
    for descriptor in (1, 2):
        with suppress(OSError):  # it may be closed
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return True
    return bool(re.fullmatch(r"/dev/fd|/proc/\d+/fd", os.path.realpath(path.parent)))


def write_text(path: Path, text: str, *, executable: bool = False) -> None:
    """Replace the file in one step: a failure or an interrupt leaves the old one as it was."""
    _refuse_irreplaceable(path)
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8", newline="\n")
            mode = (target if target.exists() else draft).stat().st_mode
            draft.chmod(mode | 0o111 if executable else mode)
            if interrupts.received():  # and swallowed by some library
                raise KeyboardInterrupt
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise PlannerError(
            "unwritable_file", f"Cannot write {path}: {error.strerror}.", "Choose a folder that you can write to."
        ) from None
