"""The `planner` command: registers the subcommands, and turns errors into messages and exit statuses."""

from __future__ import annotations

import errno
import gc
import json
import os
import sys
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from planner import __version__, interrupts
from planner.errors import BAD_INPUT, BUG, INTERRUPTED, PlannerError

from .streams import open_streams

# Each module has `command`, a function or a group. They import the library inside it, to keep `--help` quick.
COMMANDS = (
    "recommend", "estimate", "check", "export", "explain", "profile", "collectives", "cluster", "calibrate",
    "tune", "compare", "sweep", "colocate", "verify", "list",
)  # fmt: skip

_BAD_PATH = (errno.EACCES, errno.ENAMETOOLONG, errno.ELOOP)  # even asking whether such a file exists fails

app = typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Find the fastest way to split a training job over a cluster, before it runs.

    Start with: planner recommend llama-3.1-70b --cluster dgx-h100 --nodes 16
    """
    if context.invoked_subcommand is None:
        typer.echo(f"planner {__version__}" if version else context.get_help())


for _name in COMMANDS:
    _command = import_module(f".{_name}", __package__).command
    if isinstance(_command, typer.Typer):
        app.add_typer(_command, name=_name)
    else:
        app.command(_name)(_command)


def _fail(code: str, message: str, remedy: str, status: int) -> NoReturn:
    if interrupts.received():  # a library has turned Ctrl-C into an error of its own
        sys.exit(INTERRUPTED)
    if "--json" in sys.argv:
        print(json.dumps({"error": {"code": code, "message": message, "remedy": remedy}}))
    print(f"error: {message}\n{remedy}", file=sys.stderr)
    sys.exit(status)


def main() -> None:
    gc.set_threshold(100_000)  # a search makes millions of small objects, and next to no cycles
    open_streams()
    try:
        status = app(standalone_mode=False, prog_name="planner")
        sys.stdout.flush()
    except PlannerError as error:
        _fail(error.code, error.message, error.remedy, error.exit_status)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(INTERRUPTED)
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            _fail("unwritable_file", f"Cannot write the output: {error.strerror}.", "Free some space.", BAD_INPUT)
        if isinstance(error, OSError) and error.filename and error.errno in _BAD_PATH:
            _fail("unreadable_file", f"Cannot use {error.filename}: {error.strerror}.", "Check the path.", BAD_INPUT)
        if getattr(error, "exit_code", None) == BAD_INPUT:  # typer's usage errors, whose class is private
            _fail("bad_usage", error.format_message(), "Add --help to see the options.", BAD_INPUT)  # type: ignore[attr-defined]
        if os.environ.get("PLANNER_TRACEBACK"):
            raise
        remedy = "This is a bug in planner. Please report it, with the output under PLANNER_TRACEBACK=1."
        _fail("internal_error", f"{type(error).__name__}: {error}", remedy, BUG)
    sys.exit(status if isinstance(status, int) else 0)
