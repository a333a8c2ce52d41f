"""Lossy methods need consent, and are marked; bucket sizes are tuned without it."""

import json
from pathlib import Path

import pytest

SLOW = ("gpt2", "--cluster", "2xrtx-4090", "--nodes", 4, "--set", "nic_gbps=10", "--seq-len", 256, "--global-batch", 64)
DDP = (*SLOW, "--target", "pytorch", "--fix", "zero=0,tp=1,pp=1")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["fp16", "powersgd", "local-sgd", "diloco"])
def test_an_allowed_method_is_chosen_and_marked(cli, name):
    exact = cli("recommend", *DDP, "--json").json
    text = cli("recommend", *DDP, "--allow", name.upper().replace("-", "_"), "-o", "plan.json").out
    plan = json.loads(Path("plan.json").read_text())
    assert exact["lossy"] is None and name in (plan["layout"]["compression"], plan["layout"]["sync"])
    gain = exact["prediction"]["step_time_s"] / plan["prediction"]["step_time_s"]
    assert plan["lossy"]["break_even_step_ratio"] == pytest.approx(gain) and gain > 1.5
    assert f"LOSSY   {name}" in text and "Convergence:" in text
    assert cli("check", "plan.json", "--exact").status == 0
    assert "which is lossy" in cli("export", "plan.json").out


def test_a_method_that_gains_little_is_left_out(cli):
    job = ("gpt2", "--cluster", "dgx-h100", "--nodes", 1, "--target", "accelerate", "--fix", "zero=0")
    exact, plan = cli("recommend", *job, "--json").json, cli("recommend", *job, "--allow", "bf16,top-k", "--json").json
    assert (plan["lossy"], plan["layout"], plan["job"]["allow"]) == (None, exact["layout"], ["bf16", "top-k"])
    assert any("No trainer can launch top-k" in note for note in plan["notes"])


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--allow", "powersdg"), "Did you mean 'powersgd'"),
        (("--fix", "compression=fp16"), "--allow fp16"),
        (("--fix", "sync=asp", "--allow", "asp"), "planner compare"),
        (("--fix", "sync_period=4"), "local-sgd"),
        (("--fix", "compression=zip"), "powersgd"),
        (("--fix", "buckets=4/0"), "above 0"),
    ],
)
@pytest.mark.parametrize("command", ["recommend", "estimate"])
def test_bad_input_is_named(cli, command, flags, named):
    done = cli(command, *SLOW, *flags)
    assert done.status == 2 and named in done.err


def test_an_edited_plan_needs_consent_too(cli):
    plan = cli("recommend", *DDP, "--allow", "fp16", "--json").json
    Path("plan.json").write_text(json.dumps(plan | {"job": plan["job"] | {"allow": []}}))
    assert "--allow fp16" in cli("export", "plan.json").err


def test_merging_pays_and_stays_with_its_layout(cli):
    cli("recommend", *DDP, "-o", "plan.json")
    plan = json.loads(Path("plan.json").read_text())
    usual = cli("recommend", *DDP, "--fix", "bucket_mib=0", "--json").json
    assert plan["layout"]["buckets"] and plan["prediction"]["step_time_s"] < 0.995 * usual["prediction"]["step_time_s"]
    assert plan["search"]["best_uniform_step_time_s"] == plan["prediction"]["step_time_s"]
    assert cli("export", "plan.json", "--to", "accelerate").status == 0
    assert cli("estimate", "plan.json", "--fix", "zero=3", "--json").json["layout"]["buckets"] == ""


def test_pinned_buckets_choose_the_trainer_that_takes_them(cli):
    plan = cli("recommend", *SLOW, "--fix", "buckets=50/500", "--json").json
    assert (plan["trainer"], plan["collectives"][0]["calls"]) == ("pytorch", 2)


def test_zeropp_sends_what_its_authors_say(cli):
    """Between nodes, in units of the 16-bit model: 3 under ZeRO-3, and 0.75 with all three switches."""
    job = (
        "estimate",
        "llama-2-7b",
        "--cluster",
        "dgx-a100",
        "--nodes",
        2,
        "--global-batch",
        16,
        "--target",
        "deepspeed",
    )
    for fix, laps in (("zero=3", 3), ("zero=3,local_weights=true,compression=zero++", 0.75)):
        plan = cli(*job, "--fix", fix, "--allow", "zero++", "--json").json
        groups = {16: 1, 2: 8, 8: 0}  # by their size, those that leave a node
        sent_bytes = sum(each["bytes"] * each["calls"] * groups[each["ranks"]] for each in plan["collectives"])
        assert sent_bytes == pytest.approx(laps * 2 * plan["model"]["parameters"], rel=0.01)
