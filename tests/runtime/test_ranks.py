import multiprocessing
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from planner.runtime.verify.launch import RankFailure, can_fork, run_on_ranks

pytestmark = pytest.mark.skipif(not can_fork(), reason="a new process cannot import these tasks")


def summed(device, fault=lambda: None):
    if dist.get_rank() == 1:
        fault()
    total = torch.tensor(dist.get_rank() + 1, device=device)
    dist.all_reduce(total)
    return dist.get_rank(), int(total)


def test_results_come_in_rank_order():
    assert run_on_ranks(summed, 3, 60) == [(0, 6), (1, 6), (2, 6)]
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("fault", "timeout_s", "message"),
    [
        (partial(divmod, 1, 0), 60, "Rank 1 failed with ZeroDivisionError"),
        (partial(os._exit, 3), 60, "Rank 1 died with exit status 3"),
        (partial(signal.raise_signal, signal.SIGKILL), 60, "Rank 1 died with signal SIGKILL"),
        (partial(time.sleep, 600), 1, "Ranks 0, 1 hung"),
    ],
)
def test_a_failed_rank_ends_the_run_with_its_own_error(fault, timeout_s, message):
    with pytest.raises(RankFailure, match=message):
        run_on_ranks(partial(summed, fault=fault), 2, timeout_s)
    assert not multiprocessing.active_children()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_its_parent(ending, tmp_path):
    code = """
import os, signal, time
from planner.runtime.verify.launch import run_on_ranks
def wait(device):
    os.write(2, f"pid {os.getpid()}\\n".encode())
    time.sleep(600)
if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run_on_ranks(wait, 2, 600)
"""
    (tmp_path / "parent.py").write_text(code)
    with subprocess.Popen([sys.executable, tmp_path / "parent.py"], stderr=subprocess.PIPE, text=True) as parent:
        announced = (int(line.split()[1]) for line in parent.stderr if line.startswith("pid "))
        ranks = [next(announced), next(announced)]
        parent.send_signal(ending)
        parent.stderr.read()  # it ends when the last rank has closed it
    deadline = time.monotonic() + 30
    while any(map(is_running, ranks)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, ranks))
