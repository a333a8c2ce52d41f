"""`tune --run` through a real launch.sh, whose torchrun and Slurm are stand-ins."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="--run needs Linux")
JOB = ("gpt2", "--cluster", "dgx-a100", "--devices-per-node", 2, "--global-batch", 32, "--target", "pytorch")
# It starts a worker in a session of its own, as torchrun does, and never stops it.
TORCHRUN = """#!/usr/bin/env bash
setsid sleep 300 &
echo $! >>"$WORKERS"
mkdir -p "$OUTPUT_DIR" && touch "$OUTPUT_DIR/weights"
[[ -z ${FAULT:-} ]] || { echo "$FAULT"; exit 1; }
[[ -z ${HANG:-} ]] || sleep 300
for step in $(seq 12); do echo "step $step: loss 1.0 in 0.250 s"; done
sleep 300
"""
SLURM = {
    "sbatch": 'SLURM_JOB_ID=7 SLURM_JOB_NODELIST=a bash "${@: -1}" >"$SBATCH_OUTPUT" 2>&1 & echo Submitted batch job 7',
    "scontrol": "echo a",
    "srun": 'while [[ $1 == --* ]]; do shift; done\nSLURM_NODEID=0 exec "$@"',
    "squeue": "echo 7",
    "scancel": 'echo "$1" >>cancelled',
}


@pytest.fixture
def export(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bin").mkdir()
    for name, text in {"torchrun": TORCHRUN, **{n: f"#!/usr/bin/env bash\n{t}\n" for n, t in SLURM.items()}}.items():
        Path("bin", name).write_text(text)
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("WORKERS", str(tmp_path / "workers"))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    cli("estimate", *JOB, "--fix", "micro_batch=1,zero=3", "-o", "plan.json")
    cli("export", "plan.json", "-o", "my export")
    with Path("my export/settings.sh").open("a") as file:
        file.write("export LEARNING_RATE=1 TRAIN_STEPS=9999 OUTPUT_DIR=checkpoints SKIP_CHECK=1\n")
    return Path("my export")


def workers_left():
    return [pid for pid in Path("workers").read_text().split() if Path("/proc", pid).exists()]


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_trials_leave_checkpoints_alone_and_resume(cli, export):
    with (export / "train.py").open("a") as file:
        file.write("# my data\n")
    first = cli("tune", "plan.json", "--run", export, "--trials", 1, "--json")
    assert first.err.startswith("Budget: at most 1 trial.")
    assert (first.json["tuned"]["verdict"], first.json["layout"]["zero"]) == ("out-of-trials", 3)
    trials = cli("tune", "plan.json", "--run", export, "--trials", 2, "--json").json["tuned"]["trials"]
    assert [trial["step_time_s"] for trial in trials] == [0.25, 0.25]
    assert (
        trials[0]["layout"] != trials[1]["layout"] == json.loads((export / "trials/2/plan.json").read_text())["layout"]
    )
    assert len(Path("workers").read_text().split()) == 2
    assert (export / "trials/2/train.py").read_text().endswith("# my data\n")
    assert (workers_left(), Path("checkpoints").exists(), list(export.rglob("weights"))) == ([], False, [])


def test_a_submitted_job_is_cancelled_once_it_is_timed(cli, export):
    cli("export", "plan.json", "-o", export, "--slurm")
    run = cli("tune", "plan.json", "--run", export, "--trials", 1, "--json")
    assert (run.json["tuned"]["trials"][0]["step_time_s"], Path("cancelled").read_text()) == (0.25, "7\n")


def test_a_first_trial_that_breaks_stops_the_loop_with_its_error(cli, export, monkeypatch):
    monkeypatch.setenv("FAULT", "FileNotFoundError: my data")
    run = cli("tune", "plan.json", "--run", export)
    assert (run.status, workers_left()) == (2, [])
    assert "FileNotFoundError: my data" in run.err


def test_an_edited_launcher_is_not_run(cli, export):
    with (export / "launch.sh").open("a") as file:
        file.write("# --save /my/checkpoints\n")
    run = cli("tune", "plan.json", "--run", export)
    assert (run.status, Path("workers").exists()) == (2, False)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_command(export, how):
    command = [sys.executable, "-m", "planner", "tune", "plan.json", "--run", export]

    def interruptible():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, env=os.environ | {"HANG": "1"}, preexec_fn=interruptible) as tune:
        until(lambda: Path("workers").exists() and workers_left())
        tune.send_signal(how)
    until(lambda: not workers_left())
