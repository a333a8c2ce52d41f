"""The difference between two layouts, in the trainer's own words."""

from __future__ import annotations

import json
import shlex

from planner.plan.layout import Assignment
from planner.targets.importing.reading import flattened
from planner.targets.launch import nccl_env
from planner.targets.launch.build import exporter_of
from planner.targets.target import Case, Target
from planner.yaml_text import parse_yaml


def switches(target: Target, case: Case, assignment: Assignment) -> dict[str, str]:
    """Every flag, config key and variable that an export sets, with its value as it is typed."""
    export, found = exporter_of(target, case.job)(case, assignment), {}
    for line in export.arguments:
        for word in (word for word in line if isinstance(word, str)):
            if word.startswith("--"):
                found[flag := word] = ""
            else:
                found[flag] = f"{found[flag]} {shlex.quote(word)}".strip()
    for name, text in export.files.items():
        if name.endswith((".json", ".yaml")):
            found |= {key: json.dumps(value) for key, value in flattened(parse_yaml(text)).items()}
    variables = {**nccl_env.environment(case), **export.environment}
    if nccl_env.is_tuned(case):
        found["NCCL_TUNER_PLUGIN"] = "(the one that `planner export` writes)"
    return found | {
        name: shlex.quote(value)
        for name, value in variables.items()
        if isinstance(value, str) and nccl_env.is_for_communication(name)
    }
