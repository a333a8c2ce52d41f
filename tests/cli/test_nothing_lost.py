"""No command destroys a user's file, and no closed pipe or signal hides its exit status."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from planner import pool
from planner.errors import PlannerError

CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 512, "n_positions": 64}
ESTIMATE = ("estimate", "config.json", "--cluster", "lab.toml", "--global-batch", "8")
PLANNER = shlex.join([sys.executable, "-m", "planner"])


@pytest.fixture(autouse=True)
def folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(CONFIG))
    Path("lab.toml").write_text('base = "dgx-h100"\n')
    assert cli(*ESTIMATE, "--target", "pytorch", "-o", "q.json").status == 0


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit(name):
    Path(name).write_text(text := Path(name).read_text() + "# mine\n")
    return text


def test_an_edited_file_outlives_later_exports(cli):
    cli("export", "q.json", "-o", "out")
    mine = edit("out/train.py")
    for trainer in ("pytorch", "accelerate", "pytorch"):
        assert "train.py" in cli("export", "q.json", "--to", trainer, "-o", "out", "--json").json["kept"]
        assert Path("out/train.py").read_text() == mine
    assert not Path("out/accelerate.yaml").exists()


@pytest.mark.parametrize("manifest", [True, False], ids=["recorded", "as by release 0.1"])
def test_an_export_that_must_change_an_edited_file_writes_nothing(cli, manifest):
    cli("export", "q.json", "-o", "out")
    edit("out/launch.sh")
    if not manifest:
        Path("out/.planner-export.json").unlink()
    before = contents()
    run = cli("export", "q.json", "--to", "accelerate", "-o", "out")
    assert (run.status, contents()) == (2, before) and "launch.sh" in run.err


def test_an_export_keeps_the_plan_that_it_reads(cli):
    cli("export", "q.json", "-o", "out")
    assert "plan.json" in cli("export", "out/plan.json", "--to", "accelerate", "-o", "out", "--json").json["kept"]


@pytest.mark.parametrize(
    "command",
    [
        "estimate q.json -o config.json",
        "recommend q.json -o config.json",
        "estimate gpt2 --cluster q.json -o config.json",
        "profile q.json -o config.json",
        "explain q.json --html lab.toml",
        "sweep q.json --over nodes=1 --csv lab.toml",
        "cluster show q.json -o q.json",
        "cluster show q.json -o lab.toml",
        "estimate q.json -o new/",
        "explain q.json --trace new/",
        "estimate q.json -o read-only.json",
    ],
)
def test_an_output_never_replaces_a_source(cli, command):
    Path("read-only.json").touch(0o444)
    before = contents()
    assert (cli(*command.split()).status, contents()) == (2, before)


def test_a_plan_and_a_cluster_may_replace_themselves(cli):
    assert cli("estimate", "q.json", "-o", "q.json").status == 0
    assert cli("cluster", "show", "lab.toml", "--nodes", "2", "-o", "lab.toml").status == 0


def test_check_reads_what_a_file_says_and_not_how(cli):
    cli("recommend", "q.json", "--nodes", "1", "-o", "q.json")
    edit("lab.toml")
    Path("config.json").write_text(json.dumps(CONFIG, indent=4, sort_keys=True))
    assert cli("check", "q.json").status == 0
    Path("lab.toml").write_text('base = "dgx-h100"\nnic_gbps = 200\n')
    run = cli("check", "q.json")
    assert run.status == 1 and "lab.toml has changed: nic_gbps." in run.out and "planner changed" not in run.out


def test_the_next_command_works_for_a_name_with_a_dash(cli):
    printed = cli(*ESTIMATE, "--target", "pytorch", "-o", "-x.json").out.rpartition("Next: planner")[2]
    assert "bash ./-x-pytorch/launch.sh" in cli(*shlex.split(printed)).out


def test_a_name_may_hold_an_equals_sign(cli):
    plan = cli(*ESTIMATE, "--set", "model.name=my model lr=3e-4 seq_len=32", "--json").json
    assert (plan["model"]["name"], plan["job"]["seq_len"]) == ("my model lr=3e-4", 32)


def test_deep_nesting_is_named(cli):
    Path("config.json").write_text(json.dumps(CONFIG)[:-1] + ', "unused": ' + "[" * 300 + "]" * 300 + "}")
    run = cli(*ESTIMATE, "--json")
    assert run.status == 2 and "'unused' is nested" in run.err


def test_a_killed_worker_is_named(monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 2)
    with pytest.raises(PlannerError, match="was killed"):
        pool.run_all([lambda: os.kill(os.getpid(), signal.SIGKILL)] * 2, lambda share: None)


@pytest.mark.slow
@pytest.mark.parametrize("redirect", ["", ">&-", "2>&-"])
@pytest.mark.parametrize(("command", "status"), [("list", 0), ("check q.json", 1), ("check none.json --json", 2)])
def test_a_closed_pipe_leaves_the_status_alone(command, status, redirect):
    Path("lab.toml").unlink()
    reader, writer = os.pipe()
    os.close(reader)
    run = subprocess.run(["bash", "-c", f"{PLANNER} {command} {redirect}"], stdout=writer, stderr=writer)
    os.close(writer)
    assert run.returncode == status


@pytest.mark.slow
@pytest.mark.parametrize("output", ["/dev/stdout >> log", "/dev/fd/3 3>> log"])
def test_a_redirected_log_is_not_wiped(output):
    Path("log").write_text("kept")
    run = subprocess.run(["bash", "-c", f"{PLANNER} estimate q.json -o {output}"], capture_output=True)
    assert (run.returncode, Path("log").read_text()) == (2, "kept")


@pytest.mark.slow
@pytest.mark.parametrize(
    "moment",
    [
        "os.register_at_fork(after_in_parent=press)",
        "sys.addaudithook(lambda event, about: event == 'import' and about[0] == 'typer' and press())",
    ],
    ids=["as the workers start", "during imports"],
)
def test_ctrl_c_leaves_the_output_alone(moment):
    Path("table.csv").write_text("kept")
    program = f"""
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
press = lambda: signal.raise_signal(signal.SIGINT)
{moment}
from planner import __main__, pool
pool.usable_cores = lambda: 2
__main__.main()
"""
    sweep = ["sweep", "q.json", "--over", "seq_len=16,32", "--csv", "table.csv"]
    run = subprocess.run([sys.executable, "-c", program, *sweep], capture_output=True, text=True)
    assert (run.returncode, run.stderr.strip(), Path("table.csv").read_text()) == (130, "", "kept")
