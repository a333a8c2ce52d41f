"""`planner list`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument

from . import flags, options


def command(
    kind: Annotated[
        str | None, Argument(metavar="KIND", help="models, devices, clusters, targets or keys.", show_default=False)
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show what is built in."""
    from planner.report.terminal.catalogue import show_names, show_rows
    from planner.workflows.catalogue import KINDS, rows_of

    listed = {name: rows_of(name) for name in ([kind.strip().lower()] if kind else KINDS)}
    if as_json:
        flags.print_json(listed)
    elif kind:
        show_rows(*listed.values())
    else:
        show_names(listed)
