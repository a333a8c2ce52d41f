"""`planner explain`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from . import flags, options


def command(
    file: options.PlanFile,
    html: options.Html = None,
    trace: Annotated[
        Path | None,
        Option("--trace", metavar="FILE", parser=options.output_file, help="Save a Chrome trace, for Perfetto."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Say what bounds a plan's step, why the runners-up lose, and what would help most."""
    from planner.files import check_outputs, write_text
    from planner.plan.store import load_plan
    from planner.report import text
    from planner.report.chrome_trace import chrome_trace
    from planner.report.html.explain_page import explain_page
    from planner.report.terminal.explain import show_explanation
    from planner.workflows.explain.explain import explain

    plan = load_plan(file)
    check_outputs([html, trace], flags.input_files(None, file))
    with text.progress("Planning again") as report:
        explained = explain(plan, report, survey=bool(html or as_json))
    outputs = {path: render(explained) for path, render in ((html, explain_page), (trace, chrome_trace)) if path}
    for path, content in outputs.items():
        write_text(path, content)
    if as_json:
        flags.print_json(explained.explanation.model_dump(mode="json"))
    else:
        show_explanation(explained)
        text.saved(outputs)
