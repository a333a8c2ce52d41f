"""Runs a launcher, and ends all that it started as soon as its own input closes, even if `tune` itself was killed.

It is run as a script, with the launcher's path, and writes the launcher's output to its own.
"""

from __future__ import annotations

import ctypes
import os
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36  # Linux then hands orphans to this process, whichever session they have moved to
GRACE_S = 15  # for torchrun and srun to stop their workers themselves
POLL_S = 0.1
QUEUE_POLL_S = 5


def _is_released(timeout_s: float) -> bool:
    return bool(select.select([sys.stdin], [], [], timeout_s)[0])


def _children() -> list[int]:
    """This process's children that still run. Those that have ended are reaped."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has just ended
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def _end_children() -> None:
    deadline = time.monotonic() + GRACE_S
    asked: set[int] = set()
    while children := _children():
        for child in children:
            if time.monotonic() > deadline:
                os.kill(child, signal.SIGKILL)
            elif child not in asked:
                os.kill(child, signal.SIGTERM)
        asked.update(children)
        time.sleep(POLL_S)


def _is_queued(job: str) -> bool:
    """Whether Slurm still holds the job. A controller that does not answer may."""
    listed = subprocess.run(["squeue", "--noheader", "--jobs", job], capture_output=True, text=True, check=False)
    return "Invalid job id" not in listed.stderr if listed.returncode else bool(listed.stdout.strip())


def _submit(script: str) -> int:
    """Submits the job, and waits until it has left the queue."""
    done = subprocess.run(["bash", script], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout, end="", flush=True)
    if not (submitted := re.search(r"Submitted batch job (\d+)", done.stdout)):
        return done.returncode or 1
    job = submitted[1]
    while _is_queued(job):
        if _is_released(QUEUE_POLL_S):
            subprocess.run(["scancel", job], check=False)
            break
    return 0


def _launch(script: str) -> int:
    launcher = subprocess.Popen(["bash", script], stdin=subprocess.DEVNULL)
    while launcher.poll() is None and not _is_released(POLL_S):
        pass
    return launcher.returncode or 0


def main(mode: str, script: str) -> int:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        return _submit(script) if mode == "submit" else _launch(script)
    finally:
        _end_children()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
