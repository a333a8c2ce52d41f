"""Starting ranks on this machine, and ending them all when one fails."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from time import monotonic, sleep
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from planner.errors import PlannerError
from planner.runtime.devices import local_device
from planner.runtime.user_module import cause_of

Result = TypeVar("Result")
Task = Callable[[torch.device], Result]
CAUSE_WAIT_S = 0.5  # for the rank that failed first to be heard: its peers fail as soon as its sockets close


class RankFailure(Exception):
    """A rank raised an error, died or hung."""


def launched_ranks() -> int | None:
    """How many ranks torchrun started, if it started this one."""
    return int(os.environ["WORLD_SIZE"]) if {"WORLD_SIZE", "RANK", "MASTER_ADDR"} <= os.environ.keys() else None


def is_first_rank() -> bool:
    return not launched_ranks() or os.environ["RANK"] == "0"


def usable_gpus() -> int:
    """Under torchrun, one for each rank or none."""
    here = torch.cuda.device_count()
    if ranks := launched_ranks():
        return ranks if here >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) else 0
    return here


def run_on_ranks(task: Task[Result], ranks: int, timeout_s: float) -> list[Result]:
    """Each rank's result: on the ranks that torchrun started, or else on new ones, with NCCL if each has a GPU."""
    on_gpus = usable_gpus() >= ranks
    if launched_ranks():
        return _join_launched(task, ranks, on_gpus, timeout_s)
    with TemporaryDirectory(prefix="planner-") as folder:
        store = Path(folder, "store")
        works = {rank: partial(_in_group, task, rank, ranks, on_gpus, store) for rank in range(ranks)}
        return run_apart(works, timeout_s, fork=not on_gpus)


def can_fork() -> bool:
    """A fork shares the imports, which take seconds and hundreds of megabytes a rank.

    The threads that autograd starts in a build for an accelerator do not survive one, even if the work is on the CPU.
    """
    return sys.platform == "linux" and torch.accelerator.current_accelerator() is None


def run_apart(works: Mapping[int, Callable[[], Result]], timeout_s: float, *, fork: bool) -> list[Result]:
    """Each rank's work in a process of its own, of which none outlives this call or this process."""
    context: Any = multiprocessing.get_context("fork" if fork and can_fork() else "spawn")
    children: dict[Connection, tuple[int, Any]] = {}
    try:
        for rank, work in works.items():
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_child, args=(work, rank, sender, os.getpid()))
            process.start()
            children[receiver] = rank, process
            sender.close()
        return _results(children, timeout_s)
    finally:
        for _, process in children.values():
            process.kill()
        for _, process in children.values():
            process.join()


def _results(children: dict[Connection, tuple[int, Any]], timeout_s: float) -> list[Any]:
    deadline, results, failures = monotonic() + timeout_s, {}, list[tuple[float, Exception]]()
    waiting = dict(children)
    while waiting and (ready := wait(list(waiting), max(deadline - monotonic(), 0))):
        for pipe in [each for each in waiting if each in ready]:
            rank, process = waiting.pop(pipe)
            try:
                failed_at, result = pipe.recv()
            except EOFError:
                process.join(CAUSE_WAIT_S)
                code = process.exitcode or 0
                how = f"signal {signal.Signals(-code).name}" if code < 0 else f"exit status {code}"
                failed_at, result = 0.0, RankFailure(f"Rank {rank} died with {how}.")
            if failed_at is None:
                results[rank] = result
            else:
                failures.append((failed_at, result))
                deadline = min(deadline, monotonic() + CAUSE_WAIT_S)
    if failures:
        raise min(failures, key=lambda failure: failure[0])[1]
    if waiting:
        late = ", ".join(str(rank) for rank, _ in waiting.values())
        raise RankFailure(f"Rank{'s' * (len(waiting) > 1)} {late} hung, or needed more than {timeout_s:g} s.")
    return [results[rank] for rank in sorted(results)]


def _leave_with(parent: int) -> None:
    while os.getppid() == parent:
        sleep(0.2)
    os._exit(1)


def _child(work: Callable[[], Any], rank: int, pipe: Connection, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the run
    Thread(target=_leave_with, args=(parent,), daemon=True).start()
    os.dup2(2, 1)  # stdout is the report's
    sys.stdout = sys.stderr
    torch.set_num_threads(1)
    try:
        pipe.send((None, work()))
    except Exception as error:
        pipe.send((monotonic(), error if isinstance(error, PlannerError) else _failure(rank, error)))
    while True:  # its peers would fail too if it left
        sleep(1)


def _in_group(task: Task[Result], rank: int, ranks: int, on_gpus: bool, store: Path) -> Result:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    device = local_device() if on_gpus else torch.device("cpu")
    backend = "nccl" if on_gpus else "gloo"
    dist.init_process_group(backend, store.as_uri(), rank=rank, world_size=ranks)
    return task(device)


def _failure(rank: int, error: BaseException) -> RankFailure:
    if os.environ.get("PLANNER_TRACEBACK"):
        sys.excepthook(type(error), error, error.__traceback__)
    while error.__cause__:  # pipelining wraps the model's error in a list of its arguments
        error = error.__cause__
    return RankFailure(f"Rank {rank} failed with {cause_of(error)}.")


def _join_launched(task: Task[Result], ranks: int, on_gpus: bool, timeout_s: float) -> list[Result]:
    """torchrun ends the other ranks when this one fails."""
    device = local_device() if on_gpus else torch.device("cpu")
    try:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=timeout_s))
        results: list[Any] = [None] * ranks
        dist.all_gather_object(results, task(device))
    except PlannerError:
        raise
    except Exception as error:
        raise _failure(int(os.environ["RANK"]), error) from error
    dist.destroy_process_group()
    return results
