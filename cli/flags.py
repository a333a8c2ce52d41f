"""Turns the flags that the planning commands share into inputs, and prints or saves the plan."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from planner.errors import PlannerError

if TYPE_CHECKING:
    from planner.plan.document import Plan
    from planner.workflows.inputs import Inputs


def pairs(flag: str, texts: Iterable[str] | None) -> dict[str, str]:
    """`KEY=VALUE`, repeated or joined by commas."""
    return dict(each_pair(flag, texts))


def each_pair(flag: str, texts: Iterable[str] | None) -> Iterator[tuple[str, str]]:
    for text in texts or ():
        for pair in re.split(r"[,\s]\s*(?=[\w.-]+=)", text):
            key, equals, value = pair.partition("=")
            if not (key.strip() and equals):
                raise PlannerError("bad_usage", f"{flag} got '{text}'.", f"Write {flag} KEY=VALUE.")
            yield key.strip(), value.strip()


def settings_from(set_: list[str] | None, fix: list[str] | None, **named: Any) -> dict[str, Any]:
    """The named flags are short forms of --set, under the names of their keys."""
    if allow := named.pop("allow", None):
        named["allow"] = ",".join(allow)
    inputs = pairs("--set", set_)
    if whole := [key for key in inputs if key.lower().removeprefix("job.") == "fix"]:
        raise PlannerError("bad_value", f"--set {whole[0]} names no layout key.", "Pin each with --fix KEY=VALUE.")
    return inputs | {key: value for key, value in named.items() if value is not None} | {"fix": pairs("--fix", fix)}


def inputs_from(model: str, cluster: str | None, set_: list[str] | None, fix: list[str] | None, **named: Any) -> Inputs:
    from planner.workflows.inputs import gather_inputs

    return gather_inputs(model, cluster, settings_from(set_, fix, **named))


def guard_output(output: Path | None, model: str | None, *others: str | Path | None) -> None:
    """Before the work: a plan may replace the plan that it started from, and no other input."""
    from planner.workflows.inputs import saved_plan

    if output:
        guard_json_output(output, None if model and saved_plan(model) else model, *others)


def guard_json_output(output: Path, model: str | None, *others: str | Path | None) -> None:
    from planner.files import check_outputs

    models: list[str | Path] = [model, model.rpartition(":")[0], Path(model, "config.json")] if model else []
    inputs: list[str | Path | None] = [*models, *others]
    check_outputs([output], [Path(name) for name in inputs if name and os.path.isfile(name)])  # noqa: PTH113
    if output.suffix.lower() in (".toml", ".yaml", ".yml"):
        message = f"It is saved as JSON, which could not be read back from {output}."
        raise PlannerError("bad_usage", message, f"Use -o {output.with_suffix('.json')}.")


def emit(plan: Plan, output: Path | None, as_json: bool) -> None:
    import sys

    from planner.plan.store import plan_json, save_plan

    if output:
        save_plan(plan, output)
    if as_json:
        print(plan_json(plan, output.parent if output else Path()), end="")
        return
    if plan.imported:
        from planner.report.imported import show_imported

        show_imported(plan, output, sys.argv[1:])
        return
    from planner.report.plan import show_next, show_plan

    show_plan(plan)
    show_next(plan, output, sys.argv[1:])
