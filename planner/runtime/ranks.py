"""Starting ranks on this machine, and ending them all when one fails."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from datetime import timedelta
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
from planner.runtime.subjects import cause_of

Result = TypeVar("Result")
Task = Callable[[torch.device], Result]
CAUSE_WAIT_S = 0.5  # for the rank that failed first to be heard: its peers fail as soon as its sockets close


class RankFailure(Exception):
    """A rank raised an error, died or hung."""


def launched_ranks() -> int | None:
    """How many ranks torchrun started, if it started this one."""
    return int(os.environ["WORLD_SIZE"]) if {"WORLD_SIZE", "RANK", "MASTER_ADDR"} <= os.environ.keys() else None


def has_gpus(ranks: int) -> bool:
    return torch.cuda.device_count() >= (int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if launched_ranks() else ranks)


def run_on_ranks(task: Task[Result], ranks: int, timeout_s: float) -> list[Result]:
    """Each rank's result: on the ranks that torchrun started, or else on new ones, with NCCL if each has a GPU."""
    if launched_ranks():
        return _join_launched(task, ranks, timeout_s)
    # A fork shares the imports, which take seconds and hundreds of megabytes a rank; CUDA does not survive one.
    context: Any = multiprocessing.get_context("spawn" if has_gpus(ranks) or sys.platform == "win32" else "fork")
    processes, pipes = [], []
    with TemporaryDirectory(prefix="planner-") as folder:
        try:
            for rank in range(ranks):
                receiver, sender = context.Pipe(duplex=False)
                arguments = (task, rank, ranks, has_gpus(ranks), Path(folder, "store"), sender, os.getpid())
                process = context.Process(target=_rank, args=arguments)
                process.start()
                processes.append(process)
                pipes.append(receiver)
                sender.close()
            return _results(pipes, processes, timeout_s)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def _results(pipes: list[Connection], processes: list[Any], timeout_s: float) -> list[Any]:
    deadline, results, failures = monotonic() + timeout_s, {}, list[tuple[float, Exception]]()
    waiting = dict(zip(pipes, range(len(pipes)), strict=True))
    while waiting and (ready := wait(list(waiting), max(deadline - monotonic(), 0))):
        for pipe in [each for each in waiting if each in ready]:
            rank = waiting.pop(pipe)
            try:
                failed_at, result = pipe.recv()
            except EOFError:
                processes[rank].join(CAUSE_WAIT_S)
                code = processes[rank].exitcode or 0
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
        late = ", ".join(map(str, waiting.values()))
        raise RankFailure(f"Rank{'s' * (len(waiting) > 1)} {late} hung, or needed more than {timeout_s:g} s.")
    return [results[rank] for rank in range(len(pipes))]


def _leave_with(parent: int) -> None:
    while os.getppid() == parent:
        sleep(0.2)
    os._exit(1)


def _rank(task: Task[Any], rank: int, ranks: int, on_gpus: bool, store: Path, pipe: Connection, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the run
    Thread(target=_leave_with, args=(parent,), daemon=True).start()
    os.dup2(2, 1)  # stdout is the report's
    sys.stdout = sys.stderr
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    try:
        device = local_device() if on_gpus else torch.device("cpu")
        dist.init_process_group("nccl" if on_gpus else "gloo", store=dist.FileStore(str(store), ranks), rank=rank, world_size=ranks)
        result = task(device)
        dist.barrier()
        pipe.send((None, result))
    except Exception as error:
        pipe.send((monotonic(), error if isinstance(error, PlannerError) else _failure(rank, error)))
    while True:  # its peers would fail too if it left
        sleep(1)


def _failure(rank: int, error: BaseException) -> RankFailure:
    if os.environ.get("PLANNER_TRACEBACK"):
        sys.excepthook(type(error), error, error.__traceback__)
    while error.__cause__:  # pipelining wraps the model's error in a list of its arguments
        error = error.__cause__
    return RankFailure(f"Rank {rank} failed with {cause_of(error)}.")


def _join_launched(task: Task[Result], ranks: int, timeout_s: float) -> list[Result]:
    """torchrun ends the other ranks when this one fails."""
    device = local_device() if has_gpus(ranks) else torch.device("cpu")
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
