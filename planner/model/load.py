"""From what the user typed to a model: a path, a built-in name or a Hugging Face id, in that order."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from planner.errors import PlannerError, suggest
from planner.files import Source, read_document, source_of, validate
from planner.model.config import model_from_config
from planner.model.graph import Model
from planner.model.hub import HUB_ID, fetch_config

_BUILTIN = Path(str(files("planner.profiles") / "models"))
_FILE_SUFFIXES = (".json", ".toml", ".yaml", ".yml")


@dataclass(frozen=True)
class Found:
    """The document that a MODEL argument names: a config, a profile or a plan."""

    document: dict[str, Any]
    name: str
    where: str
    source: Source | None = None
    hub_id: str | None = None


def builtin_models() -> list[str]:
    return sorted(path.stem for path in _BUILTIN.glob("*.toml"))


def is_factory(spec: str | Path) -> bool:
    return re.search(r"\.py(:[^/\\]*)?$", str(spec).strip()) is not None


def factory_of(model: Model) -> str | None:
    """The `file.py:factory` of a traced model, from here: a plan or a profile may be read from another folder."""
    if not model.factory:
        return None
    typed, _, name = model.factory.rpartition(":")
    source = Path(model.source.path if model.source else typed)
    places = (
        [source] if source.suffix == ".py" else [Path(typed), source.parent / typed, source.parent / Path(typed).name]
    )
    return f"{next((each for each in places if each.is_file()), places[0]).as_posix()}:{name}"


def load_model(spec: str | Path) -> Model:
    """Read a model without running any code. `planner.workflows.profile.resolve_model` also traces factories."""
    found = find_document(spec)
    document = found.document
    if "model_type" in document or not {"bodies", "layers", "layout"} & document.keys():
        return replace(model_from_config(document, found.name, found.where), source=found.source, hub_id=found.hub_id)

    from planner.model.record import ModelRecord, Profile, model_of

    if "layout" not in document:
        return replace(model_of(validate(Profile, document, found.where)), source=found.source)
    model = model_of(validate(ModelRecord, document.get("model", {}), f"{found.where}, model"))
    if model.source:  # a plan's paths are relative to its folder
        path = Path(os.path.normpath(Path(found.where).parent / model.source.path)).as_posix()
        return replace(model, source=Source(path=path, sha256=model.source.sha256))
    return model


def find_document(spec: str | Path) -> Found:
    text = str(spec).strip()
    if is_factory(text):
        remedy = f"Trace it first: planner profile {text} -o profile.json"
        raise PlannerError("unknown_model", f"{text} is code, which this reader never runs.", remedy)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - pathlib's raises for an unknown user
    is_folder = bool(text) and os.path.isdir(path)  # noqa: PTH112 - pathlib's raises for a name that is too long
    if is_folder and ((path / "config.json").exists() or not _builtin(text)):
        return _file(path / "config.json")
    looks_like_path = (
        text.lower().endswith(_FILE_SUFFIXES) or text.startswith((".", "/", "~")) or isinstance(spec, Path)
    )
    if not is_folder and (looks_like_path or (text and os.path.exists(path))):  # noqa: PTH110
        return _file(path)
    hub_id = re.sub(r"^(https?://)?(huggingface|hf)\.co/", "", text).rstrip("/")
    hub_id = re.sub(r"^([^/]+/[^/]+)/tree/", r"\1@", hub_id)  # the address of a revision's page
    if found := _builtin(hub_id):
        return found
    if re.fullmatch(HUB_ID, hub_id):
        document = read_document(fetch_config(hub_id, _nearest_id(hub_id)))
        return Found(document, hub_id, f"{hub_id}'s config.json", hub_id=hub_id)
    remedy = suggest(text, builtin_models(), "See `planner list models`; a Hugging Face id is written owner/name.")
    raise PlannerError("unknown_model", f"{text!r:.200} is not a file, a built-in model or a Hugging Face id.", remedy)


def _file(path: Path) -> Found:
    document = read_document(path)
    name = path.absolute().parent.name if path.stem.lower() == "config" else path.stem
    return Found(document, name or "model", str(path), source_of(path))


def _hub_ids() -> dict[str, str]:
    """The built-in name of each id, in lower case."""
    return {each.lower(): path.stem for path in sorted(_BUILTIN.glob("*.toml")) for each in read_document(path)["ids"]}


def _nearest_id(hub_id: str) -> str:
    return suggest(hub_id, _hub_ids(), " ").strip()


def _builtin(text: str) -> Found | None:
    name: str | None = text.lower()
    if name not in builtin_models():
        ids = _hub_ids()
        name = (ids | {each.partition("/")[2]: model for each, model in ids.items()}).get(text.lower())
    if name is None:
        return None
    document = read_document(_BUILTIN / f"{name}.toml")
    typed = [each for each in document["ids"] if text.lower() in (each.lower(), each.lower().partition("/")[2])]
    return Found(document["config"], name, name, hub_id=next(iter(typed or document["ids"]), None))
