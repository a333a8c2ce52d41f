"""`recommend`, `estimate`, `check` and `list`, as a user runs them."""

import json
import shlex
import subprocess
import sys

import pytest

import planner
from planner.plan.store import plan_json
from planner.workflows.inputs.resolve import gather_inputs
from planner.workflows.planning.recommend import recommend_plan

SMALL = shlex.split("llama-3.1-8b --cluster aws-p4d --seq-len 4096 --global-batch 32")
MEGATRON = [*SMALL, "--target", "megatron"]


@pytest.fixture
def saved(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ours.toml").write_text('device = "a100-sxm-40gb"\nintra_node = "nvswitch"\nnodes = 4\n')
    assert cli("recommend", "gpt2", "--cluster", "ours.toml", "--nodes", 1, "-o", "plan.json").status == 0
    return tmp_path / "plan.json"


def edit(path, change):
    plan = json.loads(path.read_text())
    change(plan)
    path.write_text(json.dumps(plan))


def kinds(run):
    return {finding["kind"] for finding in run.json["plans"][0]["findings"]}


@pytest.mark.parametrize("target", ["megatron", "deepspeed", "torchtitan", "accelerate", "pytorch"])
def test_estimate_of_a_recommended_plan_gives_its_own_numbers(cli, tmp_path, target):
    plan = cli("recommend", *SMALL, "--target", target, "-o", tmp_path / "plan.json", "--json").json
    again = cli("estimate", tmp_path / "plan.json", "--json").json
    assert plan["trainer"] == target
    assert [again[key] for key in ("layout", "stages", "prediction")] == [
        plan[k] for k in ("layout", "stages", "prediction")
    ]
    assert plan["prediction"]["peak_memory_gib"] <= 0.95 * 40
    assert plan["prediction"]["step_time_s"] <= plan["search"]["best_uniform_step_time_s"]
    assert plan["prediction"]["step_time_s"] <= plan["search"]["separate_step_time_s"]


def test_any_shows_every_trainer_and_a_roomier_fallback(cli):
    plan = cli("recommend", *SMALL, "--json").json
    shown = {plan["trainer"], *(each["trainer"] for each in plan["alternatives"])}
    lost = " ".join(note for note in plan["notes"] if "nothing as fast" in note)
    assert all(
        name in shown or name in lost for name in ("megatron", "deepspeed", "torchtitan", "accelerate", "pytorch")
    )
    (fallback,) = [each["prediction"] for each in plan["alternatives"] if each["kind"] == "fallback"]
    assert fallback["peak_memory_gib"] <= 0.95 * plan["prediction"]["peak_memory_gib"]
    assert all(
        each["prediction"]["step_time_s"] >= plan["prediction"]["step_time_s"] / 1.02 for each in plan["alternatives"]
    )


@pytest.mark.parametrize(
    "pins",
    [
        {"tp": "2", "pp": "2", "recompute": "full"},
        {"schedule": "interleaved"},
        {"split": "15/17"},
        {"recompute": "mixed"},
        {"recompute_layers": "3", "tp": "4"},
        {"micro_batch": "2,4", "zero": "3"},
        {"offload": "optimizer", "overlap_grads": "false"},
        {"cp": "2", "cp_kind": "all-to-all", "all_gather": "ring"},
    ],
    ids=str,
)
def test_pins_hold_in_the_plan_and_its_runners_up(cli, pins):
    plan = cli("recommend", *MEGATRON, *(f"--fix={key}={value}" for key, value in pins.items()), "--json").json
    for layout in (plan["layout"], *(each["layout"] for each in plan["alternatives"])):
        assert all(str(layout[key]).lower() in value.split(",") for key, value in pins.items())


def test_the_same_input_gives_the_same_bytes_in_another_process(cli):
    other = subprocess.run(
        [sys.executable, "-m", "planner", "recommend", *MEGATRON, "--json"], capture_output=True, text=True
    )
    assert other.stdout == cli("recommend", *MEGATRON, "--json").out


def test_the_api_gives_the_commands_plan(cli):
    job = planner.Job(seq_len=4096, global_batch=32, target="megatron")
    plan = planner.recommend(planner.load_model("llama-3.1-8b"), planner.load_cluster("aws-p4d"), job)
    assert json.loads(plan_json(plan))["stages"] == cli("recommend", *MEGATRON, "--json").json["stages"]
    assert planner.estimate("llama-3.1-8b", "aws-p4d", job, plan.layout).prediction == plan.prediction


def test_the_next_command_works_as_printed(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = cli("recommend", "gpt2", "--cluster", "dgx-h100").out.splitlines()[-1].removeprefix("Next: ")
    assert [cli(*shlex.split(command)[1:]).status for command in printed.split(" && ")] == [0, 0]


def test_when_nothing_fits_the_remedy_does(cli):
    job = shlex.split("recommend llama-3.1-70b --cluster aws-p4d --target megatron --json")
    run = cli(*job)
    assert (run.status, run.json["error"]["code"]) == (3, "nothing_fits")
    assert "GiB more than" in run.json["error"]["message"]
    change = run.json["error"]["remedy"].removeprefix("It fits with ").split(", or with ")[0].rstrip(".")
    assert cli(*job, *change.split()).json["prediction"]["fits"]


def test_estimate_reports_a_misfit_and_succeeds(cli):
    run = cli("estimate", "llama-3.1-70b", "--cluster", "dgx-h100", "--json")
    assert (run.status, run.json["prediction"]["fits"]) == (0, False)


def test_awkward_counts_get_advice_and_the_batch_is_kept(cli):
    job = shlex.split(
        "recommend llama-3.1-8b --cluster dgx-h100 --nodes 13 --global-batch 1024 --target megatron --json"
    )
    plan = cli(*job).json
    assert plan["job"]["global_batch"] == 1024
    ((key, value),) = plan["advice"][0]["settings"].items()
    advised = cli(
        *job[:6], "--target", "megatron", "--json", "--set", "global_batch=1024", "--set", f"{key}={value}"
    ).json
    assert advised["prediction"]["samples_per_s"] > 1.05 * plan["prediction"]["samples_per_s"]


def test_a_slow_group_of_nodes_is_better_left_out(cli, tmp_path):
    cluster = {
        "device": "h100-sxm",
        "intra_node": "nvswitch",
        "nics_per_node": 8,
        "nic_gbps": 400,
        "fabric": "infiniband",
    }
    cluster["groups"] = [{"nodes": 3}, {"name": "cabled badly", "nodes": 1, "nics_per_node": 1, "nic_gbps": 0.1}]
    (tmp_path / "c.json").write_text(json.dumps(cluster))
    plan = cli("recommend", "gpt2", "--cluster", tmp_path / "c.json", "--global-batch", 768, "--json").json
    assert plan["advice"][0]["settings"] == {"cluster.nodes": 3}


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("llama-3.1-7b --cluster dgx-h100", "Did you mean"),
        ("gpt2 --cluster dgx-h10", "dgx-h100"),
        ("gpt2", "--cluster"),
        ("gpt2 --cluster dgx-h100 --nodes -1", "nodes"),
        ("gpt2 --cluster dgx-h100 --nodes 1000000", "1,048,576"),
        ("gpt2 --cluster dgx-h100 --seq-len 4096", "1024"),
        ("gpt2 --cluster dgx-h100 --set job.optimiser=sgd", "optimizer"),
        ("gpt2 --cluster dgx-h100 --set memory_margin=nan", "memory_margin"),
        ("gpt2 --cluster dgx-h100 --set tp=2", "--fix"),
        ("gpt2 --cluster dgx-h100 --fix tpp=2", "'tp'"),
        ("gpt2 --cluster dgx-h100 --fix tp=3", "divisor of 8"),
        ("gpt2 --cluster dgx-h100 --fix tp=8", "heads"),
        ("gpt2 --cluster dgx-h100 --fix in_network=shards", "in_network"),
        ("gpt2 --cluster dgx-h100 --fix priority=true", "priority"),
        ("gpt2 --cluster dgx-h100 --target megatrom", "megatron"),
        ("gpt2 --cluster dgx-a100 --precision fp8", "fp8"),
        ("gemma-2-9b --cluster dgx-h100 --target megatron", "soft-capping"),
        ("llama-3.1-8b --cluster 7xh100-sxm --global-batch 256 --fix dp=7", "252 or 259"),
        ("llama-3.1-8b --cluster dgx-h100 --target deepspeed --fix pp=2 --fix zero=3", "ZeRO-1"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_the_output_alone(cli, tmp_path, arguments, said):
    (tmp_path / "plan.json").write_text("mine")
    run = cli("recommend", *arguments.split(), "-o", tmp_path / "plan.json", "--json")
    assert run.status == 2
    assert said in run.json["error"]["message"] + run.json["error"]["remedy"]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_flags_override_a_saved_plans_inputs(cli, saved):
    plan = cli("recommend", saved, "--nodes", 2, "--json").json
    assert (plan["cluster"]["nodes"], plan["job"]) == (2, json.loads(saved.read_text())["job"])


def test_a_fresh_plan_passes_its_check(cli, saved):
    assert cli("check", "--exact", "--tolerance", "0%", saved).status == 0


def test_check_notices_a_moved_prediction_only_beyond_the_tolerance(cli, saved):
    edit(saved, lambda plan: plan["prediction"].update(step_time_s=plan["prediction"]["step_time_s"] * 1.03))
    run = cli("check", saved, "--json")
    assert (run.status, kinds(run)) == (1, {"prediction"})
    assert cli("check", saved, "--tolerance", "5%").status == 0


def test_check_notices_a_layout_that_does_not_launch_or_fit(cli, saved):
    text = saved.read_text()
    edit(saved, lambda plan: plan["layout"].update(micro_batch=7))
    assert "launch" in kinds(cli("check", saved, "--json"))
    saved.write_text(text)
    edit(saved, lambda plan: plan["cluster"]["device"].update(memory_gib=8))
    assert "fit" in kinds(cli("check", saved, "--json"))


def test_check_notices_a_better_plan_and_shows_what_differs(cli, saved):
    cli("estimate", saved, "--fix", "recompute=full", "-o", saved)
    edit(saved, lambda plan: plan["job"].update(fix={}))
    assert kinds(cli("check", saved, "--json")) == {"beaten"}
    assert "layout.recompute: full -> " in cli("check", "--exact", saved).out


def test_update_reads_a_changed_input_and_keeps_the_flags(cli, saved):
    cluster = saved.with_name("ours.toml")
    cluster.write_text(cluster.read_text().replace("40gb", "80gb"))
    assert "input" in kinds(cli("check", saved, "--json"))
    assert cli("check", saved, "--update").status == 0
    updated = json.loads(saved.read_text())["cluster"]
    assert (updated["device"]["name"], updated["nodes"]) == ("a100-sxm-80gb", 1)
    assert cli("check", "--exact", saved).status == 0


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text[:900], "not valid JSON"),
        (lambda text: text.replace('"format": 1', '"format": 2', 1), "format 2"),
    ],
)
def test_a_damaged_or_newer_plan_is_refused_by_name(cli, saved, damage, said):
    saved.write_text(damage(saved.read_text()))
    run = cli("check", saved)
    assert run.status == 2
    assert said in run.err
    assert "plan.json" in run.err


def test_list_has_what_must_be_built_in(cli):
    listed = {kind: {row["name"] for row in rows} for kind, rows in cli("list", "--json").json.items()}
    assert {"gpt3-175b", "resnet-50", "t5-11b", "deepseek-v3"} <= listed["models"]
    assert {"dgx-b200", "gb200-nvl72", "aws-p5"} <= listed["clusters"]
    assert {"job.optimizer", "cluster.nic_gbps", "micro_batch"} <= listed["keys"]
    assert cli("list", "model").status == 2


def test_help_loads_neither_the_solver_nor_the_library():
    code = "import sys, planner.cli.app; print(*sorted({'ortools', 'pydantic', 'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_recorded_runs_are_priced_even_against_a_trainers_rule(cli, tmp_path):
    row = {
        "id": "a",
        "model": "gpt2",
        "cluster": {"device": "a100-sxm-80gb", "nodes": 1, "devices_per_node": 8, "intra_node": "nvswitch"},
        "job": {"seq_len": 1024, "global_batch": 64, "framework": "megatron", "year": 2021},
        "layout": {"tp": 8},
    }
    (tmp_path / "runs.jsonl").write_text(f"{json.dumps(row)}\n{json.dumps(row | {'id': 'b', 'layout': {'tp': 3}})}\n")
    priced, refused = cli("estimate", "--runs", tmp_path / "runs.jsonl", "--json").json
    assert priced["step_time_range_s"][0] < priced["step_time_s"] < priced["step_time_range_s"][1]
    assert set(refused) == {"id", "error"}


def test_zero_bubble_with_one_chunk_a_rank_is_searched_where_it_is_legal(cli):
    pins = ["--fix", "schedule=zero-bubble,virtual_stages=1,recompute=none", "--json"]
    job = ["recommend", "llama-3.1-8b", "--cluster", "dgx-h100", "--seq-len", 1024, *pins]
    assert cli(*job, "--target", "pytorch").json["layout"]["schedule"] == "zero-bubble"
    assert cli(*job, "--target", "torchtitan").status == 2


def test_a_second_core_changes_nothing():
    keys = {"nodes": 4, "nodes_per_leaf": 2, "oversubscription": 4, "global_batch": 64}
    inputs = gather_inputs("llama-3.1-8b", "aws-p4d", keys)
    assert recommend_plan(inputs, parallel=True) == recommend_plan(inputs)
