"""Changes in the words of the user's own script, where an export would write others."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from itertools import chain
from typing import Any

from planner.targets.importing.reading import Reading
from planner.targets.importing.shell.unknown import readable
from planner.targets.megatron.read.pipeline import ROUND_SETTINGS, SPLIT_SETTINGS

# A flag that an export writes, and the ways in which a user's script may say the same.
_SPELLINGS = {
    "pipeline_model_parallel_layout": (*ROUND_SETTINGS, *SPLIT_SETTINGS),
    "recompute_granularity": ("recompute_granularity", "recompute_activations", "checkpoint_activations"),
    **{name: (name,) for name in ("recompute_method", "recompute_num_layers", "recompute_modules")},
    "padded_vocab_size": ("padded_vocab_size",),
    "expert_tensor_parallel_size": ("expert_tensor_parallel_size",),
}


def own_flags(values: Mapping[str, Any]) -> dict[str, str]:
    """The flags among these that have several spellings, as they are typed."""
    texts = {name: readable(str(values.get(name) or False)) for name in chain(*_SPELLINGS.values())}
    return {
        _flag(name): "" if text == "True" else shlex.join(text.split())
        for name, text in texts.items()
        if text not in ("False", "None")
    }


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def as_written(reading: Reading, old: dict[str, str], new: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Two exports' flags, with the user's own spelling of those that differ, so that the difference can be applied."""
    old, new = dict(old), dict(new)
    for name, spellings in _SPELLINGS.items():
        if old.get(flag := _flag(name)) != new.get(flag):
            old.pop(flag, None)
            old |= {each: value for each, value in reading.own_flags.items() if each in map(_flag, spellings)}
    # Where the script leaves these out, Megatron derives them from tp.
    follows = new["--expert-tensor-parallel-size"] == new["--tensor-model-parallel-size"]
    for flag in ("--padded-vocab-size", *["--expert-tensor-parallel-size"] * follows):
        if flag not in old:
            del new[flag]
    return old, new
