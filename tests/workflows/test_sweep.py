import csv
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from planner import pool
from planner.workflows.planning.replan import Replanner
from planner.workflows.sweep.sweep import days_of

JOB = ("gpt2", "--cluster", "dgx-h100", "--global-batch", 64, "--target", "deepspeed", "--fix", "pp=1,tp=1")
FIGURES = ("trainer", "layout", "prediction", "budget")


@pytest.mark.parametrize("cores", [1, 2])
def test_each_point_is_what_recommend_gives(cli, monkeypatch, cores):
    monkeypatch.setattr(pool, "usable_cores", lambda: cores)
    job = ("gpt2", *JOB[1:3], *JOB[5:], "--tokens", "10B")  # the batch is a default, which follows the devices
    points = cli("sweep", *job, "--over", "seq-len=512,1k", "--over", "devices=4,24", "--json").json["points"]
    assert [tuple(point["at"].values()) for point in points] == [(512, 4), (512, 24), (1024, 4), (1024, 24)]
    for point in points:
        plan = cli("recommend", *job, *(f"--set={key}={value}" for key, value in point["at"].items()), "--json").json
        assert [point[key] for key in FIGURES] == [plan[key] for key in FIGURES]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "over"),
    [
        ("llama-3.1-8b", "nodes=1,2,3,8"),
        ("llama-3.1-8b", "devices_per_node=8,4,2"),
        ("llama-3.1-8b", "cluster.intra_node_gb_s=450,20"),
        ("llama-3.1-8b", "cluster.calibration.host_scale=1,8"),
        ("qwen3-30b-a3b", "global_batch=256,16,1024"),
    ],
)
def test_shared_prices_change_no_plan(cli, monkeypatch, model, over):
    monkeypatch.setattr(pool, "usable_cores", lambda: 1)
    job = (model, "--cluster", "dgx-h100", "--set", "cluster.nodes=2")
    for point in cli("sweep", *job, "--over", over, "--json").json["points"]:
        plan = cli("recommend", *job, *(f"--set={key}={value}" for key, value in point["at"].items()), "--json").json
        assert [point[key] for key in FIGURES] == [plan[key] for key in FIGURES]


def test_points_without_a_plan_stay_as_rows(cli):
    job = ("llama-2-7b", *JOB[1:], "--fix", "offload=none", "--over", "devices=12,1,8")
    sweep = cli("sweep", *job, "--json").json
    assert [point["status"] for point in sweep["points"]] == ["illegal", "nothing_fits", "fits"]
    assert "do not fill nodes" in sweep["points"][0]["reason"]
    assert "GiB more than" in sweep["points"][1]["reason"]
    assert sweep["series"] == [
        {"at": {}, "points": [1, 2, 0], "smallest": 2, "scales_to": 2, "fastest": 2, "cheapest": None}
    ]


def test_layout_keys_are_pinned_and_clusters_need_no_flag(cli):
    run = cli("sweep", "gpt2", *JOB[3:], "--over", "cluster=dgx-a100,dgx-h100", "--over", "zero=1,9", "--json")
    assert run.status == 2
    points = cli("sweep", "gpt2", *JOB[3:], "--over", "cluster=dgx-a100,dgx-h100,zero=1,3", "--json").json["points"]
    assert [point["layout"]["zero"] for point in points] == [1, 3, 1, 3]
    assert points[2]["prediction"]["step_time_s"] < points[0]["prediction"]["step_time_s"]


def test_a_swept_size_overrides_every_flag_for_it(cli):
    flags = ("--set", "cluster.nodes=3,devices=4", "--nodes", 4, "--over", "nodes=1,2", "--json")
    assert [point["devices"] for point in cli("sweep", *JOB, *flags).json["points"]] == [8, 16]


def test_prices_and_lengths_share_one_search(cli, monkeypatch):
    searched, plan = [], Replanner.plan
    monkeypatch.setattr(Replanner, "plan", lambda self, inputs: searched.append(inputs) or plan(self, inputs))
    points = cli("sweep", *JOB, "--over", "tokens=1B,9B", "--over", "price_per_device_hour=1,3", "--json").json[
        "points"
    ]
    assert len(searched) == 1
    last = cli("recommend", *JOB, "--tokens", "9B", "--set", "price_per_device_hour=3", "--json").json
    assert points[3]["budget"] == last["budget"] != points[2]["budget"]


def test_the_answers(cli):
    """A fixed batch on a slow network: more nodes are quicker up to a point, and always dearer."""
    job = (
        "sweep",
        *JOB,
        "--set",
        "nic_gbps=10,price_per_device_hour=2",
        "--tokens",
        "100B",
        "--over",
        "devices=1,2,64",
    )
    sweep = cli(*job, "--json").json
    days, costs = ([point["budget"][key] for point in sweep["points"]] for key in ("days", "cost"))
    assert costs == sorted(costs)
    assert (sweep["cheapest"], sweep["series"][0]["scales_to"]) == (0, 1)
    assert sweep["fastest"] == days.index(min(days))
    out = " ".join(cli(*job, "--deadline", f"{(days[0] + days[1]) / 2:.3f}d").out.split())
    assert "days: devices=2," in out
    assert "Scaling stops paying after 1 node (2 devices)" in out
    assert "No point ends within" in cli(*job, "--deadline", "1h").out


def test_names_stay_text_in_the_csv_and_the_page(cli, tmp_path):
    names = ["=1+1", "@cmd", "-2+3", "<script>é"]
    files = tmp_path / "sweep.csv", tmp_path / "sweep.html"
    run = cli("sweep", *JOB, "--over", f"model.name={','.join(names)}", "--csv", files[0], "--html", files[1])
    assert run.status == 0
    rows = list(csv.DictReader(files[0].read_text("utf-8-sig").splitlines()))
    assert [row["model.name"] for row in rows] == ["'=1+1", "'@cmd", "'-2+3", "<script>é"]
    assert float(rows[0]["step_time_low_s"]) < float(rows[0]["step_time_s"]) < float(rows[0]["step_time_high_s"])
    assert "<script" not in files[1].read_text("utf-8")
    assert "&lt;script&gt;é" in files[1].read_text("utf-8")


ELEVEN = ",".join(map(str, range(1, 12)))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "nothing to sweep"),
        (("--over", "nodes"), "KEY=VALUE"),
        (("--over", "nodes="), "no value"),
        (("--over", "nodez=1,2"), "Did you mean 'nodes'"),
        (("--over", "layout.tpp=1,2"), "Did you mean 'tp'"),
        (("--over", "cluster.device.memry_gib=1,2"), "memory_gib"),
        (("--over", "seq_len=512,1,024"), "comma inside a number"),
        (("--over", "model=gpt2,bert-base"), "one model"),
        (("--over", "nodes=1,two"), "nodes is 'two'"),
        (("--over", "seq_len=1k,0"), "seq_len is '0'"),
        (("--over", "optimizer=adamw,adam"), "optimizer is 'adam'"),
        (("--over", "cluster=dgx-h100,dgx-h10"), "dgx-h100"),
        (("--over", "nodes=1", "--over", "cluster.nodes=2"), "twice"),
        (("--over", "nodes=1", "--over", "devices=8"), "both nodes and devices"),
        (("--over", f"nodes={ELEVEN},tp={ELEVEN},pp={ELEVEN}"), "1,331 points, over the limit of 1,000"),
        (("--over", "nodes=1", "--deadline", "30d"), "--tokens"),
        (("--over", "nodes=1", "--tokens", "1B", "--deadline", "soon"), "30d"),
        (("--over", "nodes=1", "--csv", "."), "not a plain file"),
        (("--over", "nodes=1", "--csv", "same", "--html", "./same"), "already"),
    ],
)
def test_bad_input_is_refused_before_any_search(cli, monkeypatch, flags, words):
    monkeypatch.setattr("planner.workflows.sweep.sweep.run_all", None)
    run = cli("sweep", *JOB, *flags)
    assert run.status == 2
    assert words in run.err


def test_a_sweep_without_a_legal_point_is_bad_input(cli):
    run = cli("sweep", *JOB[:5], "--over", "tp=3,5")
    assert run.status == 2 and "3 × 1 × 1" in run.err and "5 × 1 × 1" in run.err


@pytest.mark.parametrize("name", ["lab.toml", "config.json"])
def test_no_input_is_written_over(cli, tmp_path, name):
    texts = {"lab.toml": 'base = "dgx-h100"', "config.json": '{"model_type": "gpt2"}'}
    for each, text in texts.items():
        (tmp_path / each).write_text(text)
    run = cli("sweep", tmp_path, "--over", f"cluster=dgx-a100,{tmp_path / 'lab.toml'}", "--csv", tmp_path / name)
    assert (run.status, (tmp_path / name).read_text()) == (2, texts[name])


def test_an_endless_run_is_not_blamed_on_the_trainers(cli):
    hazard = ("--set", "failures_per_device_year=1e4,restart_s=1e6")
    error = cli("estimate", *JOB[:3], "--tokens", "1T", *hazard, "--json").json["error"]
    assert error["message"].startswith("The run would never end")


def test_deadlines():
    assert list(map(days_of, ["30", "30d", "36h", "2 Weeks", "1.5 days"])) == [30, 30, 1.5, 14, 1.5]


def running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or pool.usable_cores() < 2, reason="reads its workers from /proc")
@pytest.mark.parametrize(("send", "number", "status"), [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGKILL, -9)])
def test_a_stopped_sweep_leaves_no_worker_and_no_changed_file(tmp_path, send, number, status):
    (output := tmp_path / "sweep.csv").write_text("before")
    over = f"nodes={','.join(map(str, range(64, 1000)))}"  # far more than can be planned before the wait ends
    command = [sys.executable, "-m", "planner", "sweep", "llama-3.1-405b", "--cluster", "dgx-h100", "--over", over]
    with subprocess.Popen(
        [*command, "--csv", output],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        while len(children.read_text().split()) < 2:
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(0.5)
        pids = children.read_text().split()
        send(process.pid, number)
        assert (process.communicate(timeout=20)[1].strip(), process.returncode) == (b"", status)
    time.sleep(0.5)
    assert not any(map(running, pids))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["before"]


def test_hours_of_different_devices_are_no_price(cli):
    job = ("sweep", "gpt2", "--over", "cluster=1xrtx-4090,1xh100-sxm", "--tokens", "1B", "--global-batch", "8")
    out = cli(*job, "--deadline", "7d").out
    assert "Cheapest" not in out and "Expected to end within 7 days: cluster=1xrtx-4090, cluster=1xh100-sxm." in out
    assert "hours" in out.splitlines()[1]


@pytest.mark.parametrize(("key", "flag"), [("seq_len", "--seq-len={}"), ("micro_batch", "--fix=micro_batch={}")])
def test_the_largest_fits_and_the_next_does_not(cli, key, flag):
    job = ["llama-3.2-1b", "--cluster", "1xrtx-4090", "--set", "adapter=lora", "--target", "trl"]
    largest = cli("sweep", *job, "--largest", key, "--json").json["largest"]
    for size, fits in ((largest, True), (largest + max(1, largest // 16), False)):
        batch = ["--global-batch", 2 * size] if key == "micro_batch" else []
        assert (cli("recommend", *job, flag.format(size), *batch).status == 0) == fits
