"""Runs independent searches on every core."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from planner import interrupts
from planner.errors import PlannerError

Result = TypeVar("Result")

_tasks: Sequence[Callable[[], Any]] = ()  # in a worker, which gets them all once, so that they share what they hold


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run_all(tasks: Sequence[Callable[[], Result]], report: Callable[[float], None]) -> list[Result]:
    """The tasks' results in their order. An error or an interrupt stops every worker at once."""
    results: dict[int, Result] = {}
    if (count := min(usable_cores(), len(tasks))) <= 1:
        for index, task in enumerate(tasks):
            results[index] = task()
            report(len(results) / len(tasks))
        return list(results.values())
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")  # a fork imports nothing
    with _workers(count, context, tasks) as futures:
        places = {future: index for index, future in enumerate(futures)}
        for future in as_completed(places):
            results[places[future]] = future.result()
            report(len(results) / len(tasks))
    return [results[index] for index in range(len(tasks))]


@contextmanager
def in_background(task: Callable[[], Result], *, parallel: bool) -> Iterator[Callable[[], Result]]:
    """Starts the task on another core, in a fork that inherits all that is worked out. Yields what waits for it."""
    if not parallel or sys.platform != "linux" or usable_cores() < 2:
        yield task
        return
    with _workers(1, multiprocessing.get_context("fork"), [task]) as (future,):
        yield future.result


@contextmanager
def _workers(count: int, context: BaseContext, tasks: Sequence[Callable[[], Result]]) -> Iterator[list[Future[Result]]]:
    """The future of each task, in a pool whose workers are killed if the block fails."""
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(count, context, _start_worker, (tasks,)) as pool:
        try:
            with interrupts.deferred():
                futures = [pool.submit(_run, index) for index in range(len(tasks))]
            yield futures
        except BrokenExecutor:
            message = "A worker process was killed, most often because the machine ran out of memory."
            raise PlannerError("worker_killed", message, "Free some memory, or use fewer cores with taskset.") from None
        except BaseException:
            _kill_all_but(others)
            raise


def _kill_all_but(others: set[BaseProcess]) -> None:
    for worker in set(multiprocessing.active_children()) - others:
        worker.kill()


def _start_worker(tasks: Sequence[Callable[[], Any]]) -> None:
    global _tasks
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _tasks = tasks


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(index: int) -> Any:
    return _tasks[index]()
