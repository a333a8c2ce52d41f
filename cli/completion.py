"""What the shell offers for a value. Typer keeps the names that start with what is typed."""

from __future__ import annotations

from glob import escape, glob


def _with_files(names: list[str], typed: str) -> list[str]:
    """The shell offers files itself only when no name matches."""
    matching = [name for name in names if name.startswith(typed)]
    return matching and matching + sorted(glob(f"{escape(typed)}*"))  # noqa: PTH207


def models(incomplete: str) -> list[str]:
    from planner.model.load import builtin_models

    return _with_files(list(builtin_models()), incomplete)


def clusters(incomplete: str) -> list[str]:
    from planner.cluster.builtin import builtin_clusters, instances

    return _with_files([*builtin_clusters(), *instances(), "local"], incomplete)


def precisions() -> list[str]:

    from planner.plan.precision import PRECISIONS

    return list(PRECISIONS)


def targets() -> list[str]:
    from planner.targets.registry import TARGET_NAMES

    return [*TARGET_NAMES, "any"]


def inputs() -> list[str]:
    from planner.workflows.catalogue import rows_of

    return [f"{key}=" for row in rows_of("keys") if (key := row["name"]).startswith(("job.", "cluster."))]


def decisions() -> list[str]:
    from planner.plan.keys import LAYOUT_KEYS

    return [f"{key}=" for key in LAYOUT_KEYS]
