"""The layer graph of a Hugging Face config. The family comes from `model_type`; `architectures` chooses the head."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from planner.errors import PlannerError
from planner.model.dimensions import Architecture, Head
from planner.model.families import READERS
from planner.model.graph import Model
from planner.model.keys import Keys
from planner.model.resnet import resnet_layers
from planner.model.transformer import transformer_layers

FAMILIES = (*READERS, "resnet")
USUAL_SEQ_LEN = 4096  # a config's own length is that of its long-context extension, not of most training

_TRACE_IT = "With the torch extra (pip install '.[torch]'), planner traces it, as `profile --from-code` does."
_IRRELEVANT = ("id2label", "label2id", "auto_map", "quantization_config", "task_specific_params", "_name_or_path")
_HEADS: dict[str, Head] = {
    "ForCausalLM": "lm",
    "LMHeadModel": "lm",
    "ForMaskedLM": "lm",
    "ForConditionalGeneration": "lm",
    "ForPreTraining": "pretraining",
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
    "ForQuestionAnswering": "span",
    "ForImageClassification": "image",
    "EncoderModel": "encoder",
    "Model": "none",
}
_HEADS_OF = {
    "decoder": ("lm", "sequence", "token", "span", "none"),
    "encoder": ("lm", "pretraining", "sequence", "token", "span", "none"),
    "encoder-decoder": ("lm", "encoder", "none"),
    "image": ("image", "none"),
}


def model_from_config(config: Mapping[str, Any], name: str, where: str) -> Model:
    """`where` names the config's origin in messages."""
    return _model(Keys(config, where), name)


def _model(keys: Keys, name: str) -> Model:
    config = keys.config
    if _family(keys) == "resnet":
        layers = resnet_layers(keys, _labels(keys) if _head(keys, "image") == "image" else 0)
        keys.refuse_misspellings()
        return Model(name, layers, None, config=essential(config))
    shape = read_architecture(keys)
    return Model(
        name,
        transformer_layers(shape),
        default_seq_len=None if shape.image else min(shape.max_positions, USUAL_SEQ_LEN),
        max_seq_len=shape.max_positions if shape.position == "learned" and not shape.image else None,
        config=essential(config),
        chained=not shape.decoder_layers and not any(map(_borrows, shape.variants)),
    )


def _borrows(block: Architecture) -> bool:
    """Whether the block takes more from the layers before it than their stream."""
    return bool(block.layer_embedding or not block.kv_projections or (block.indexer and block.indexer.borrowed))


def read_architecture(keys: Keys) -> Architecture:
    shape = READERS[_family(keys)](keys)
    head = _head(keys, "image" if shape.image else shape.kind)
    if head == "none" and shape.tied and shape.kind != "encoder":
        head = "lm"  # it costs no parameters, and such a checkpoint is trained with it
    if head in ("sequence", "token", "span", "image"):
        shape = replace(shape, labels=2 if head == "span" else _labels(keys))
    keys.refuse_misspellings()
    return replace(shape, head=head, decoder_layers=0 if head == "encoder" else shape.decoder_layers)


def defaulted_keys(config: Mapping[str, Any]) -> list[str]:
    """The keys that the config leaves to its family's defaults."""
    keys = Keys(config, "the config")
    _model(keys, "")
    return keys.absent


def essential(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config as a plan keeps it: plain JSON, without label names, remote code or quantisation."""
    kept = {key: value for key, value in config.items() if key not in _IRRELEVANT and _is_json(value)}
    if isinstance(labels := config.get("id2label"), Mapping):
        kept["num_labels"] = len(labels)
    return kept


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        return False
    return True


def _family(keys: Keys) -> str:
    if "model_type" not in keys.config:
        message = f"{keys.where} is not a model: it has no 'model_type'."
        raise PlannerError("missing_key", message, "Pass a Hugging Face config.json, a saved profile or a saved plan.")
    family = str(keys.config["model_type"]).strip().lower()
    if family not in FAMILIES:
        message = f"{keys.where}: there is no config reader for model_type {family!r:.60}."
        raise PlannerError("unknown_architecture", message, typo_hint(family, FAMILIES) or _TRACE_IT)
    return family


def typo_hint(typed: str, families: Iterable[str]) -> str:
    """Names a family that differs only by separators, doubled letters or two swapped ones; or else is empty.

    Families' names are often one letter or digit apart, and the nearest is then another model.
    """

    def plain(name: str) -> str:
        return re.sub(r"([a-z])\1", r"\1", re.sub(r"[-_ ]", "", name))

    swaps = (
        typed[: pair.start()] + pair[1][::-1] + typed[pair.end(1) :]
        for pair in re.finditer("(?=([a-z]{2}))", typed[:60])
    )
    spellings = {plain(each) for each in (typed, *swaps)}
    return next((f"Did you mean '{family}'?" for family in families if plain(family) in spellings), "")


def _head(keys: Keys, kind: str) -> Head:
    classes = keys.items("architectures", str)
    if not classes:
        return "image" if kind == "image" else "lm"
    ending = re.search(r"For[A-Z]\w*$|(LMHead|DoubleHeads|Encoder)?Model$", classes[0])
    head = _HEADS.get(ending[0] if ending else "")
    if head is None or head not in _HEADS_OF[kind]:
        message = f"{keys.where}: there is no config reader for the head of {classes[0]!r:.80}."
        raise PlannerError("unknown_architecture", message, _TRACE_IT)
    return head


def _labels(keys: Keys) -> int:
    return len(keys.part("id2label").config) or keys.count("num_labels", 2)
