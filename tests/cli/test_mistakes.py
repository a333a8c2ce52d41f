"""Slips at the command line: each gets a message, and none costs the user a file."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import planner

GPT2 = shlex.split("gpt2 --cluster dgx-h100")
ROW = {"model": "gpt2", "cluster": "dgx-h100", "job": {"global_batch": 8, "framework": "megatron"}}


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("change", "hint"),
    [
        ({"job": {"global_batch": 8, "framework": "megatorn"}}, "'megatron'"),
        ({"layuot": {"tp": 2}}, "'layout'"),
        ({"measured": {"step_time": 1}}, "'step_time_s'"),
    ],
)
def test_a_misspelling_in_recorded_runs_is_warned_of_once(cli, change, hint):
    Path("runs.jsonl").write_text("\n".join(map(json.dumps, [ROW | {"owner": "me"}, ROW | change, ROW | change])))
    done = cli("estimate", "--runs", "runs.jsonl", "--json")
    assert done.status == 0 and len(done.json) == 3
    assert done.err.count("warning") == 1 and "line 2" in done.err and f"Did you mean {hint}" in done.err


@pytest.mark.parametrize("value", ["2 s", float("inf"), -1])
def test_a_measurement_that_is_no_number_is_left_out_with_a_warning(cli, value):
    row = ROW | {"job": ROW["job"] | {"year": 2024.0}, "measured": {"step_time_s": value}}
    Path("runs.jsonl").write_text(json.dumps(row))
    done = cli("estimate", "--runs", "runs.jsonl")
    assert "measured.step_time_s" in done.err and "GiB" in done.out and "Median" not in done.out


@pytest.mark.parametrize("command", ["recommend", "estimate"])
@pytest.mark.parametrize("pin", ["all_reduce=halving-doubling", "all_gather=tree", "reduce_scatter=rnig"])
def test_an_algorithm_that_nccl_cannot_be_told_is_refused(cli, command, pin):
    done = cli(command, *GPT2, "--fix", pin)
    assert done.status == 2 and "ring" in done.err


@pytest.mark.parametrize(
    "command",
    [
        "recommend config.json --cluster dgx-h100 -o config.json",
        "estimate . --cluster dgx-h100 -o config.json",
        "estimate gpt2 --cluster ours.json -o ./ours.json",
        "profile config.json -o config.json",
        "calibrate runs.jsonl --cluster dgx-h100 -o runs.jsonl",
    ],
)
def test_an_output_never_replaces_an_input(cli, command):
    files = {
        "config.json": json.dumps({"model_type": "gpt2"}),
        "ours.json": json.dumps({"device": "t4"}),
        "runs.jsonl": json.dumps(ROW | {"measured": {"step_time_s": 0.03}}),
    }
    for name, text in files.items():
        Path(name).write_text(text)
    done = cli(*command.split())
    assert done.status == 2 and "already an input" in done.err
    assert {name: Path(name).read_text() for name in files} == files


def test_whatever_is_saved_as_a_plan_can_be_read_and_replaced(cli):
    assert cli("estimate", *GPT2, "-o", "plan.toml").status == 2
    assert cli("estimate", *GPT2, "-o", "mine").status == 0
    assert cli("estimate", "mine", "--fix", "tp=2", "-o", "mine", "--json").json["layout"]["dp"] == 4


@pytest.mark.parametrize("arguments", [["a" * 300 + ".json", "--cluster", "dgx-h100"], [*GPT2, "-o", "a" * 300]])
def test_a_name_that_is_too_long_is_bad_input(cli, arguments):
    assert cli("estimate", *arguments).status == 2


@pytest.mark.parametrize(("setting", "named"), [("job.fix=3", "--fix"), ("memory_margin=abc%", "memory_margin")])
def test_a_bad_setting_is_named(cli, setting, named):
    done = cli("estimate", *GPT2, "--set", setting)
    assert done.status == 2 and named in done.err


def test_a_config_key_left_to_its_default_can_be_set(cli):
    plan = cli("estimate", *GPT2, "--set", "model.vocab_size=50304", "--json").json
    assert plan["model"]["parameters"] == 124_439_808 + (50_304 - 50_257) * 768


def test_a_saved_split_gives_way_when_the_depth_changes(cli):
    cli("estimate", *GPT2, "--fix", "pp=2,split=7/5", "-o", "plan.json")
    plan = cli("estimate", "plan.json", "--set", "model.n_layer=16", "--json").json
    assert [sum(layer["role"] == "block" for layer in stage["layers"]) for stage in plan["stages"]] == [8, 8]


def test_a_batch_that_starves_the_devices_is_advised_fewer_nodes(cli):
    plan = cli("recommend", *GPT2, "--nodes", 16, "--global-batch", 8, "--target", "megatron", "--json").json
    assert plan["advice"][0]["settings"] == {"cluster.nodes": 1}


@pytest.mark.parametrize(("text", "cause"), [(None, "Cannot read"), ('{"layout": {', "not valid JSON")])
def test_a_missing_or_damaged_plan_is_not_blamed_on_the_cluster(cli, text, cause):
    if text:
        Path("plan.json").write_text(text)
    assert cause in cli("estimate", "plan.json").err


@pytest.mark.parametrize(("command", "status"), [("estimate", 2), ("export", 2), ("check", 1)])
def test_an_edited_split_is_never_ignored(cli, command, status):
    plan = cli("estimate", *GPT2, "--target", "megatron", "--fix", "pp=2,split=7/5", "--json").json
    Path("plan.json").write_text(json.dumps(plan | {"layout": plan["layout"] | {"split": "5/7"}}))
    done = cli(command, "plan.json")
    assert done.status == status and "split is 5/7" in " ".join((done.out + done.err).split())


def test_the_api_keeps_both_kinds_of_pin_and_lets_a_layout_replace_a_plan_s():
    plan = planner.estimate("gpt2", "dgx-h100", planner.Job(fix={"pp": 2}), fix={"tp": 2})
    assert (plan.layout.dp, plan.layout.tp, plan.layout.pp) == (2, 2, 2)
    other = planner.estimate(plan, layout=planner.Layout(tp=4)).layout
    assert (other.dp, other.tp, other.pp) == (2, 4, 1)
    with pytest.raises(planner.PlannerError, match="job is a Layout"):
        planner.estimate("gpt2", "dgx-h100", other)


def test_a_console_without_our_characters_still_gets_the_plan():
    command = [sys.executable, "-m", "planner", "estimate", *GPT2]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp437"}, capture_output=True, check=True)
    assert b"gpt2 on 8 ? h100-sxm" in done.stdout


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("recommend gpt3", "gpt3-175b"),
        ("recommend gpt2 --cluster gb2", "gb200-nvl72"),
        ("estimate gpt2 --target deep", "deepspeed"),
        ("estimate gpt2 --precision b", "bf16"),
        ("estimate gpt2 --set job.opt", "job.optimizer="),
        ("estimate gpt2 --fix virt", "virtual_stages="),
    ],
)
def test_the_shell_completes_values(cli, monkeypatch, typed, offered):
    monkeypatch.setenv("_PLANNER_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"planner {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert cli().out.split() == [offered]


@pytest.mark.parametrize("job", ["gpt2 --nodes 128", "llama-3.1-8b --nodes 13 --set adapter=lora"])
def test_the_default_batch_gives_each_device_of_a_light_job_a_sequence(cli, job):
    plan = cli("estimate", *job.split(), "--cluster", "dgx-h100", "--fix", "tp=2", "--json").json
    assert plan["job"]["global_batch"] == plan["cluster"]["nodes"] * 8


def test_more_host_memory_than_was_guessed_is_a_remedy(cli):
    job = ["recommend", "llama-3.1-8b", "--cluster", "1xrtx-4090"]
    size = re.search(r"--set cluster.host_memory_gib=(\d+)", cli(*job).err)[1]
    assert 8e9 * 16 / 2**30 < int(size) <= 256  # weights, gradients and Adam's state
    assert cli(*job, "--set", f"cluster.host_memory_gib={size}").status == 0


def test_a_device_without_fused_attention_gets_no_context_parallelism(cli):
    done = cli("estimate", "llama-2-7b", "--cluster", "dgx-1", "--target", "megatron", "--fix", "cp=2")
    assert done.status == 2 and "fused attention" in done.err


def test_a_half_described_device_is_told_what_it_lacks(cli):
    Path("ours.yaml").write_text("device: {name: mine, memory_gib: 48}")
    done = cli("cluster", "show", "ours.yaml")
    assert done.status == 2 and "architecture" in done.err and "fp16_tflops" in done.err


@pytest.mark.parametrize(("target", "pin"), [("megatron", "schedule=zero-bubble"), ("deepspeed", "overlap_tp=true")])
def test_a_pin_that_the_trainer_lacks_is_refused_by_its_rule(cli, target, pin):
    done = cli("recommend", "llama-2-7b", "--cluster", "dgx-h100", "--target", target, "--fix", pin)
    assert done.status == 2 and f"no setting for {pin}" in done.err
