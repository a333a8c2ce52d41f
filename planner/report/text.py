"""Pieces of every terminal view. Text is never read as markup, and no number or command is ever cut."""

from __future__ import annotations

import re
import shlex
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from shutil import get_terminal_size

import typer

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def _width() -> int:
    return min(get_terminal_size().columns, 120) if sys.stdout.isatty() else 120


def line(text: str = "", *, bold: bool = False) -> None:
    """Print one line as it is, such as a command. Control characters from users' names are not passed on."""
    typer.secho(_CONTROL.sub("?", text), bold=bold or None)


def paragraph(text: str, indent: str = "", *, bold: bool = False) -> None:
    """Print prose, wrapped between words."""
    hanging = " " * len(indent)
    wrapper = textwrap.TextWrapper(_width(), indent, hanging, break_long_words=False, break_on_hyphens=False)
    line(wrapper.fill(text), bold=bold)


def heading(text: str) -> None:
    line()
    paragraph(text, bold=True)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], *, right: Sequence[int] = ()) -> None:
    """Print columns, those in `right` aligned right. A terminal too narrow for them gets one record per row."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    if sys.stdout.isatty() and sum(widths) + 2 * len(widths) > get_terminal_size().columns:
        for row in rows:
            cells = [f"{name}: {cell}" if name else cell for name, cell in zip(header, row, strict=True) if cell]
            paragraph("; ".join(cells), "  - ")
        return
    for row in [header, *rows] if any(header) else rows:
        cells = [cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row)]
        line(("  " + "  ".join(cells)).rstrip(), bold=row is header)


def command(*words: str | Path) -> str:
    """A command as a shell takes it. A path that starts with a dash is kept from being read as a flag."""
    return shlex.join(f"./{word}" if isinstance(word, Path) and str(word)[0] == "-" else str(word) for word in words)


def saved(paths: Iterable[object]) -> None:
    if names := " and ".join(map(str, paths)):
        line(f"\nSaved {names}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, most: int = 300) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def warn(text: str) -> None:
    typer.echo(f"warning: {_CONTROL.sub('?', text)}", err=True)


@contextmanager
def progress(title: str) -> Iterator[Callable[[float], None]]:
    """A bar on a terminal's stderr. Call what it yields with the share that is done."""
    if not sys.stderr.isatty():
        yield lambda share: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=1)
        yield lambda share: bar.update(task, completed=share)


def seconds(time_s: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if time_s >= scale:
            return f"{figure(time_s / scale)} {unit}"
    return f"{figure(time_s * 1e6)} us"


def size(size_bytes: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size_bytes >= scale:
            return f"{figure(size_bytes / scale)} {unit}"
    return f"{size_bytes:.0f} B"


def figure(value: float) -> str:
    """Three significant digits, or the whole number with separators."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"
