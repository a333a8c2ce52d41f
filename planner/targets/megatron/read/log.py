"""A Megatron job, from the table of arguments that it logs at start-up."""

from __future__ import annotations

import re
from itertools import pairwise

from planner.errors import PlannerError
from planner.targets.importing.foreign import not_read
from planner.targets.importing.reading import Reading, Settings, names
from planner.targets.importing.source import Source
from planner.targets.megatron.read.settings import read_settings

_ROW = re.compile(r"(?<![\w.])([A-Za-z]\w{0,99}) \.{3,} ?(.*)$", re.MULTILINE)  # after any launcher's prefix
_VOCABULARY = re.compile(r"padded vocab \(size: (\d{1,9})\)")
# What Megatron works out from the arguments, and logs among them.
_DERIVED = names("""
    world_size rank data_parallel_size params_dtype transformer_pipeline_model_parallel_size consumed_train_samples
    consumed_valid_samples skipped_train_samples curr_iteration iteration model_type variable_seq_lengths
""")


def read_megatron_log(source: Source) -> Reading | None:
    if source.is_config or "..." not in source.text:
        return None
    text = source.text.replace("\xa0", " ")  # as a log that was copied from a page has them
    tables = [(start, table) for start, table in argument_tables(text) if "micro_batch_size" in table]
    if not tables:
        return None
    start, table = tables[-1]
    if table.get("deepspeed") == "True":
        raise not_read(source, "the Megatron-DeepSpeed fork", "deepspeed True")
    if not table.keys() >= {"tensor_model_parallel_size", "world_size"}:
        message = f"{source.path}: the table of Megatron's arguments is cut short, before world_size."
        raise PlannerError("malformed_file", message, "Copy the log up to the line 'end of arguments'.")
    values = given_arguments(table)
    if vocabulary := _VOCABULARY.search(text, start):
        values["vocab_size"] = vocabulary[1]
    reading = read_settings(values, str(source.path))
    reading.devices = Settings(table, str(source.path)).optional("world_size")
    if any(other != table for _, other in tables):
        line = source.text.count("\n", 0, start) + 1
        reading.notes.append(f"The log holds {len(tables)} runs. The last was read, from line {line}.")
    return reading


def given_arguments(table: dict[str, str]) -> dict[str, str]:
    """The rows that a user can set and that have a value."""
    return {name: value.strip("[]'") for name, value in table.items() if value != "None" and name not in _DERIVED}


def argument_tables(text: str) -> list[tuple[int, dict[str, str]]]:
    """Each table with its place in the text. The dotted rows that other libraries log after it are left out."""
    starts = [0, *(heading.start() for heading in re.finditer("- arguments -", text))]
    parts = (text[start:end].partition("end of arguments")[0] for start, end in pairwise([*starts, len(text)]))
    tables = ({name: value.strip() for name, value in _ROW.findall(part)} for part in parts)
    return list(zip(starts, tables, strict=True))
