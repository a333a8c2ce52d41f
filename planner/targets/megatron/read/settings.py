"""From a mapping of Megatron's argument or config-field names to the keys of a job and a layout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from planner.targets.importing.reading import Reading, Settings, Vocabulary
from planner.targets.importing.shell.unknown import unknowns
from planner.targets.megatron.read.caveats import CAVEATS, PRICED_AT
from planner.targets.megatron.read.harmless import HARMLESS
from planner.targets.megatron.read.levers import JOB_LEVERS, LAYOUT_LEVERS, MODEL_SETTINGS, NEGATIONS, SYNONYMS
from planner.targets.megatron.read.model import config_from_flags
from planner.targets.megatron.read.spelling import own_flags

# The model's settings that a log lists, with values that do nothing unless another setting is on.
_IDLE_IN_A_LOG = (
    "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "moe_router_topk", "moe_layer_freq",
    "moe_ffn_hidden_size", "bert_binary_head", "add_bias_linear", "padded_vocab_size",
)  # fmt: skip


def read_settings(values: Mapping[str, Any], where: str, *, flags: bool = False, program: str = "") -> Reading:
    """The job and layout keys that these settings give, the model if they describe one, and the doubts.

    Values are Python's own, or text. With `flags` they are a command line's, and are named as flags. Otherwise the
    mapping may list every setting, so an unknown one that is off raises no doubt.
    """
    typed = {other: name for name, other in (SYNONYMS | NEGATIONS).items() if name in values and other not in values}
    settings = Settings(_by_argument(values), where, flags=flags, typed=typed)
    reading = Reading("megatron", accumulation=1, own_flags=own_flags(settings.values))
    keys = dict.fromkeys(MODEL_SETTINGS, "model")
    for levers, found in ((JOB_LEVERS, reading.job), (LAYOUT_LEVERS, reading.layout)):
        for lever in levers:
            keys |= dict.fromkeys(lever.settings, lever.key)
            for name in lever.settings:
                if settings.get(name) is None and settings.is_open(name) and lever.is_needed:
                    cause = unknowns(settings.values[name])[0].name
                    reading.open_keys[lever.key] = f"{settings.spelt(name)} is {cause}"
            if (value := lever.value(settings)) is not None:
                found[lever.key] = value
    if settings.get("num_layers_per_virtual_pipeline_stage") and not settings.get("num_layers"):
        reading.open_keys["virtual_stages"] = "it follows from --num-layers, which is unknown"
    for caveat in CAVEATS:
        settings.get(caveat.setting)
        if caveat.applies(settings):
            reading.doubt(settings.spelt(caveat.setting), caveat.why)
    reading.optimizer_instances = settings.count("num_distributed_optimizer_instances", 1)
    reading.config = config_from_flags(settings, reading, program)
    for name in _IDLE_IN_A_LOG:
        settings.get(name)
    priced_at = {**dict.fromkeys(MODEL_SETTINGS, ("false",)), **PRICED_AT}
    reading.doubts += settings.doubts(Vocabulary(HARMLESS, priced_at, keys), lists_all=not flags)
    return reading


def read_fields(fields: Mapping[str, Any], blocks: int) -> Reading:
    """The keys that a recorded run's settings give, without those for which it names no setting at all.

    Names in capitals are the environment's, and are passed over.
    """
    values = {name: value for name, value in fields.items() if not name.isupper()}
    reading = read_settings({"num_layers": blocks} | values, "settings")
    named = {SYNONYMS.get(name, NEGATIONS.get(name, name)) for name in values}
    for levers, found in ((JOB_LEVERS, reading.job), (LAYOUT_LEVERS, reading.layout)):
        for lever in levers:
            if lever.settings and not named & set(lever.settings):
                found.pop(lever.key, None)
    reading.doubts = [doubt for doubt in reading.doubts if doubt.setting in values]
    return reading


def _by_argument(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that have a value, each under its one name, with lists as a command line has them."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        if name in NEGATIONS:
            found[NEGATIONS[name]] = not value
        elif value is not None and (name not in SYNONYMS or values.get(SYNONYMS[name]) in (None, "False", False)):
            found[SYNONYMS.get(name, name)] = " ".join(map(str, value)) if isinstance(value, list) else value
    return found
