"""Turns the flags that commands share into inputs, guards their outputs, and prints the result."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from planner.errors import PlannerError

if TYPE_CHECKING:
    from planner.plan.document import Plan
    from planner.workflows.inputs.resolve import Inputs


def pairs(flag: str, texts: Iterable[str] | None) -> dict[str, str]:
    """`KEY=VALUE`, repeated or joined by commas."""
    return dict(each_pair(flag, texts))


def each_pair(flag: str, texts: Iterable[str] | None) -> Iterator[tuple[str, str]]:
    for text in texts or ():
        for pair in _split_pairs(text):
            key, equals, value = pair.partition("=")
            if not (key.strip() and equals):
                raise PlannerError("bad_usage", f"{flag} got '{text}'.", f"Write {flag} KEY=VALUE.")
            yield key.strip(), value.strip()


def _split_pairs(text: str) -> list[str]:
    """The `KEY=VALUE` parts of one flag. A name may hold spaces and `=`, up to the next key that exists."""
    first, *rest = re.split(r"([,\s]\s*)(?=[\w.-]+=)", text)
    parts = [first]
    for separator, part in zip(rest[::2], rest[1::2], strict=True):
        in_name = parts[-1].partition("=")[0].strip().lower().endswith("name")
        if in_name and separator != "," and not _is_input_key(part.partition("=")[0]):
            parts[-1] += separator + part
        else:
            parts.append(part)
    return parts


def _is_input_key(key: str) -> bool:
    from planner.workflows.inputs.resolve import split_key

    try:
        split_key(key)
    except PlannerError:
        return False
    return True


def settings_from(set_: list[str] | None, fix: list[str] | None, **named: Any) -> dict[str, Any]:
    """The named flags are short forms of --set, under the names of their keys."""
    if allow := named.pop("allow", None):
        named["allow"] = ",".join(allow)
    inputs = pairs("--set", set_)
    if whole := [key for key in inputs if key.lower().removeprefix("job.") == "fix"]:
        raise PlannerError("bad_value", f"--set {whole[0]} names no layout key.", "Pin each with --fix KEY=VALUE.")
    return inputs | {key: value for key, value in named.items() if value is not None} | {"fix": pairs("--fix", fix)}


def cluster_settings(set_: list[str] | None, nodes: int | None, devices_per_node: int | None) -> dict[str, Any]:
    """`--set cluster.KEY=VALUE` and its two short forms, for the commands that take no model."""
    typed = pairs("--set", set_)
    keys = {key.lower().replace("-", "_").removeprefix("cluster."): value for key, value in typed.items()}
    named = {"nodes": nodes, "devices_per_node": devices_per_node}
    return keys | {key: value for key, value in named.items() if value is not None}


def share_of(typed: str, flag: str) -> float:
    """`1%` or `0.01`. A bare 1 or more is refused, since it was probably meant as a percentage."""
    percent = typed.strip().endswith("%")
    try:
        share = float(typed.strip().removesuffix("%")) / (100 if percent else 1)
    except ValueError:
        share = -1
    if not 0 <= share < (1e6 if percent else 1):
        raise PlannerError("bad_value", f"{flag} is '{typed}'.", "Write a share, such as 1% or 0.01.")
    return share


def inputs_from(model: str, cluster: str | None, set_: list[str] | None, fix: list[str] | None, **named: Any) -> Inputs:
    from planner.workflows.inputs.resolve import gather_inputs

    return gather_inputs(model, cluster, settings_from(set_, fix, **named))


def input_files(model: str | None, *others: str | Path | None) -> list[Path]:
    """The files among these names, and the sources of those that are plans.

    MODEL may also be a config's folder or `file.py:factory`.
    """
    models: list[str | Path] = [model, model.rpartition(":")[0], Path(model, "config.json")] if model else []
    names = [os.path.expanduser(name) for name in (*models, *others) if name]  # noqa: PTH111
    files = [Path(name) for name in names if os.path.isfile(name)]  # noqa: PTH113
    return [*files, *(source for file in files for source in _plan_sources(file) or ())]


def _plan_sources(name: str | Path) -> list[Path] | None:
    """The files that the plan of this name was made from; None if it is no plan."""
    from planner.plan.store import source_files
    from planner.workflows.inputs.resolve import saved_plan

    with suppress(PlannerError):  # its own reader says what is wrong with it
        if plan := saved_plan(name):
            return source_files(plan)
    return None


def guard_output(output: Path | None, model: str | None, *others: str | Path | None) -> None:
    """Before the work: a plan may replace the plan that it started from, and no other input."""
    if not output:
        return
    if model and (sources := _plan_sources(model)) is not None:
        guard_json_output(output, None, *sources, *others)
    else:
        guard_json_output(output, model, *others)


def guard_cluster_output(output: Path | None, cluster: str | None, *others: Path) -> None:
    """Before the work: a cluster may replace the cluster file that it started from, and no other input."""
    from planner.files import check_outputs

    in_plan = output and cluster and _plan_sources(cluster) is not None
    check_outputs([output], [*others, *input_files(None, cluster if in_plan else None)])


def guard_json_output(output: Path, model: str | None, *others: str | Path | None) -> None:
    from planner.files import check_outputs

    check_outputs([output], input_files(model, *others))
    if output.suffix.lower() in (".toml", ".yaml", ".yml"):
        message = f"It is saved as JSON, which could not be read back from {output}."
        raise PlannerError("bad_usage", message, f"Use -o {output.with_suffix('.json')}.")


def print_json(document: object) -> None:
    from planner.files import to_json

    print(to_json(document), end="")


def emit(plan: Plan, output: Path | None, as_json: bool) -> None:
    from planner.plan.store import plan_json, save_plan

    if output:
        save_plan(plan, output)
    if as_json:
        print(plan_json(plan, output.parent if output else Path()), end="")
        return
    if plan.imported:
        from planner.report.terminal.imported import show_imported

        show_imported(plan, output, sys.argv[1:])
        return
    from planner.report.terminal.plan import show_next, show_plan

    show_plan(plan)
    show_next(plan, output, sys.argv[1:])
