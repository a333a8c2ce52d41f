"""Ctrl-C, which must end a command even where Python or a library would swallow it."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from planner.errors import INTERRUPTED

_received = threading.Event()


def received() -> bool:
    """Whether Ctrl-C was pressed since `watch`."""
    return _received.is_set()


def watch() -> None:
    """Remembers Ctrl-C, and exits if it strikes where exceptions are ignored, as in a finalizer."""

    def interrupt(*_: object) -> None:
        _received.set()
        raise KeyboardInterrupt

    def unraisable(report: sys.UnraisableHookArgs) -> None:
        if report.exc_type is KeyboardInterrupt:
            os._exit(INTERRUPTED)
        sys.__unraisablehook__(report)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
        signal.signal(signal.SIGINT, interrupt)
        sys.unraisablehook = unraisable


@contextmanager
def deferred() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends. A pool that is interrupted while it forks cannot be shut down."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)
