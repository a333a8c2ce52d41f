"""`planner verify`."""

from __future__ import annotations

from typing import Annotated

from typer import Exit, Option

from planner.errors import CHECK_FAILED, PlannerError

from . import flags, options

MAX_TIMEOUT_S = 86_400


def command(
    plan: options.PlanFile,
    timeout: Annotated[float, Option("--timeout", metavar="S", help="Seconds after which ranks count as hung.")] = 600,
    as_json: options.Json = False,
) -> None:
    """Run a plan on torch.distributed, and check its gradients, collectives and memory."""
    from planner.plan.store import load_plan
    from planner.report import text
    from planner.report.terminal.verify import show
    from planner.workflows.planning.verify import verify

    if not 0 < timeout <= MAX_TIMEOUT_S:
        raise PlannerError("bad_value", f"--timeout is {timeout:g}.", f"Give seconds, up to {MAX_TIMEOUT_S:,}.")
    with text.progress("Running the plan") as progress:
        verified = verify(load_plan(plan), timeout, progress)
    if verified is None:
        return
    if as_json:
        flags.print_json(verified.document())
    else:
        show(verified)
    if verified.failures:
        raise Exit(CHECK_FAILED)
