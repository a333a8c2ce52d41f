import ast
import csv
import json
import shlex
import subprocess
from pathlib import Path

import pytest

HOSTILE = 'x\'"; touch pwned; $(touch pwned) `touch pwned`\n#SBATCH --bad\n""" {{ 1 }}'


def edit(change):
    plan = json.loads(Path("plan.json").read_text())
    change(plan)
    Path("plan.json").write_text(json.dumps(plan))


def after(words, flag):
    return words[words.index(flag) + 1]


def test_the_launcher_passes_every_degree_and_its_own_arguments(save, exported, seeded):
    save("megatron", "tp=2,zero=1", "--global-batch", 64)
    done = seeded.launch(exported(), "--seed", "two words")
    degrees = ("tensor-model", "pipeline-model", "context", "expert-model", "expert-tensor")
    assert [after(done.arguments, f"--{name}-parallel-size") for name in degrees] == ["2", "1", "1", "1", "2"]
    assert (after(done.arguments, "--global-batch-size"), after(done.arguments, "--nproc_per_node")) == ("64", "8")
    assert done.arguments[-2:] == ["--seed", "two words"]
    assert done.environment["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"


@pytest.mark.parametrize("script", ["launch.sh", "slurm.sh"])
def test_a_script_stops_on_an_unfilled_value(save, exported, seeded, script):
    save("megatron", "zero=1")
    done = seeded.launch(exported("--slurm", DATA_PATH=""), script=script)
    assert done.returncode != 0 and "DATA_PATH" in done.stderr and "settings.sh" in done.stderr


def test_a_second_export_keeps_the_settings_and_nothing_stale(cli, save, exported):
    save("accelerate", "zero=3", "--set", "job.adapter=lora")
    folder = exported("--slurm")
    settings = (folder / "settings.sh").read_bytes()
    (folder / "notes.txt").write_text("mine")
    save("megatron", "zero=1", nodes=2)
    report = cli("export", "plan.json", "-o", folder, "--json").json
    assert (folder / "settings.sh").read_bytes() == settings
    assert {path.name for path in folder.glob("[!.]*")} == {
        "launch.sh",
        "launch-0.16.1.sh",
        "preflight.py",
        "nccl.sh",
        "notes.txt",
        "settings.sh",
        "slurm.sh",
    }
    assert "#SBATCH --nodes=2\n" in (folder / "slurm.sh").read_text()
    assert set(report["unfilled"]) == {"TOKENIZER", "DATA_PATH"} and "peft_config.json" in report["removed"]


def test_the_users_own_config_is_not_overwritten(cli, save):
    save("deepspeed", "zero=2")
    Path("ds_config.json").write_text("{}")
    done = cli("export", "plan.json", "-o", ".")
    assert done.status == 2 and "ds_config.json" in done.err
    assert not Path("launch.sh").exists() and Path("ds_config.json").read_text() == "{}"


@pytest.mark.parametrize("target", ["megatron", "deepspeed", "torchtitan", "accelerate"])
def test_users_text_stays_text(save, exported, seeded, target):
    save(target, "dp=8")
    edit(lambda plan: [plan[part].update(name=HOSTILE) for part in ("model", "cluster")])
    folder = exported("--slurm", folder="a b'$(touch pwned)", TRAIN_SCRIPT=HOSTILE, OUTPUT_DIR=HOSTILE)
    done = seeded.launch(folder)
    assert done.environment["OUTPUT_DIR"] == HOSTILE and done.environment["PYTHONPATH"] == str(folder)
    assert not list(Path().rglob("pwned")) and "\n#SBATCH --bad" not in (folder / "slurm.sh").read_text()
    for path in folder.glob("*.py"):
        assert "pwned" not in path.read_text()


def test_hosts_are_ordered_by_switch_and_find_their_own_rank(cli, save, exported, seeded):
    switches = [{"name": "a", "hosts": "n[1,3]"}, {"name": "b", "hosts": "n[2,4]"}, {"name": "top", "switches": "a,b"}]
    save("megatron", "zero=1", nodes=4)
    edit(lambda plan: plan["cluster"].update(switches=switches, nodes_per_leaf=None, nodes_per_pod=None))
    folder = exported("--hosts", "n[1-4]", "--slurm")
    assert (folder / "hosts.txt").read_text().split() == ["n1", "n3", "n2", "n4"]
    rows = list(csv.DictReader((folder / "rank_map.csv").read_text().splitlines()))
    assert len(rows) == 32 and rows[17] == {"rank": "17", "host": "n2", "local_rank": "1", "switch": "b"}
    words = seeded.launch(folder, SLURMD_NODENAME="n2.example").arguments
    assert (after(words, "--node_rank"), after(words, "--master_addr")) == ("2", "n1")
    assert "n9 is not in hosts.txt" in seeded.launch(folder, SLURMD_NODENAME="n9").stderr
    assert "n7" in cli("export", "plan.json", "--hosts", "n[1-3,7]").err
    assert "names 3 hosts" in cli("export", "plan.json", "--hosts", "n[1-3]").err


def test_the_slurm_script_submits_itself_and_starts_each_node(save, exported, seeded):
    """Slurm's commands are stand-ins. Like the real one, this sbatch runs a copy of the script from elsewhere."""
    save("megatron", "zero=1", nodes=2)
    folder = exported("--slurm", ACCOUNT="my team")
    tools = {
        "sbatch": 'echo "$1"; cp "$2" spooled; shift 2; SLURM_JOB_ID=7 SLURM_JOB_NODELIST="n[1-2]" bash spooled "$@"',
        "scontrol": "printf 'n1\\nn2\\n'",
        "srun": 'while [[ $1 == --* ]]; do shift; done; SLURM_NODEID=1 "$@"',
    }
    (folder / "bin").mkdir()
    for name, text in tools.items():
        (folder / "bin" / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (folder / "bin" / name).chmod(0o755)
    done = seeded.launch(folder, "--seed", "two words", script="slurm.sh")
    assert done.stdout == "--account=my team\n" and done.arguments[-2:] == ["--seed", "two words"]
    assert (after(done.arguments, "--node_rank"), after(done.arguments, "--master_addr")) == ("1", "n1")


def test_a_forced_algorithm_names_its_operation(save, exported):
    save("megatron", "zero=0,all_reduce=tree", model="gpt2", nodes=2)
    script = exported("--to", "nccl") / "nccl.sh"
    done = subprocess.run(["bash", "-c", 'source "$0"; echo "$NCCL_ALGO"', script], capture_output=True, text=True)
    assert done.stdout == "allreduce:tree\n"


def test_the_attention_kernel_is_the_one_priced(save, exported, seeded):
    save("megatron", "zero=1", "--set", "job.attention=unfused", model="gpt2")
    assert after(seeded.launch(exported()).arguments, "--attention-backend") == "unfused"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda plan: plan["layout"].update(tp=3), "cluster has 8 devices"),
        (lambda plan: plan["layout"].update(micro_batch=7), "not a multiple"),
        (lambda plan: plan["layout"].update(split="10/22"), "split is 10/22"),
        (lambda plan: plan["layout"].update(recompute="full"), "recomputes"),
        (lambda plan: plan["layout"].update(in_network="shards"), "in_network=none"),
        (lambda plan: plan["layout"].update(priority=True), "priority"),
        (lambda plan: plan["stages"][0]["layers"].pop(), "31 blocks"),
        (lambda plan: plan["stages"][0]["layers"].reverse(), "once and in order"),
        (lambda plan: plan["stages"][1]["layers"][3].update(recompute="full"), "recomputes"),
        (lambda plan: plan["job"].update(seq_len=131072), "no longer fits"),
    ],
)
def test_an_edited_plan_is_checked_again(cli, save, change, named):
    save("megatron", "pp=2,zero=1")
    edit(change)
    done = cli("export", "plan.json", "-o", "out")
    assert done.status == 2 and named in done.err and "planner recommend plan.json --target megatron" in done.err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("model", "to", "named", "suits"),
    [
        ("llama-3.2-1b", "accelerate", "pipeline", "accelerate"),
        ("gpt2", "torchtitan", "no layers for gpt2", "megatron"),
    ],
)
def test_the_command_in_a_refusal_works(cli, save, model, to, named, suits):
    save("megatron", "pp=2,zero=1", model=model)
    error = cli("export", "plan.json", "--to", to, "--json").json["error"]
    assert named in error["message"]
    words = shlex.split(error["remedy"].partition(": planner ")[2])
    assert cli(*words).status == 0
    assert cli("export", words[-1], "--json").json["to"] == suits


def test_another_trainer_gets_its_own_loss_and_price(cli, save):
    plan = save("megatron", "zero=1,recompute=full")
    report = cli("export", "plan.json", "--to", "DeepSpeed", "--json").json
    assert "no fused loss" in report["notes"][0]
    assert report["prediction"]["step_time_s"] != plan["prediction"]["step_time_s"]
    assert json.loads(Path("plan-deepspeed/ds_config.json").read_text())["zero_optimization"]["stage"] == 1


def test_a_layout_that_never_fitted_is_exported_with_a_warning(cli, save):
    save("megatron", "zero=0", model="llama-3.1-70b")
    done = cli("export", "plan.json")
    assert done.status == 0 and "predicted not to fit" in done.err


@pytest.mark.parametrize(
    ("target", "setting", "file", "expected"),
    [
        ("accelerate", "adapter=lora,adapter_rank=64", "peft_config.json", '"r": 64'),
        ("deepspeed", "adapter=lora", "planned.py", "peft.get_peft_model"),
        ("accelerate", "adapter=qlora", "planned.py", "load_in_4bit=True"),
        ("torchtitan", "adapter=lora,adapter_rank=8", "planned.py", "LoRATransform(rank=8"),
        ("deepspeed", "frozen_layers=24", "planned.py", "'model.layers.23.'"),
        ("accelerate", "optimizer=adamw-8bit", "training_arguments.json", "adamw_bnb_8bit"),
        ("accelerate", "optimizer=adafactor", "training_arguments.json", '"optim": "adafactor"'),
        ("deepspeed", "optimizer=sgd", "training_arguments.json", '"optim": "sgd"'),
        ("deepspeed", "optimizer=muon", "ds_config.json", '"type": "Muon"'),
        ("megatron", "optimizer=muon", "launch.sh", "--optimizer muon"),
    ],
)
def test_fine_tuning_saves_memory_and_reaches_the_export(save, exported, target, setting, file, expected):
    tuned = save(target, "dp=8", "--set", setting)
    assert expected in (exported() / file).read_text()
    whole = save(target, f"zero={tuned['layout']['zero']}")
    assert tuned["prediction"]["peak_memory_gib"] < whole["prediction"]["peak_memory_gib"]


@pytest.mark.parametrize("target", ["accelerate", "deepspeed", "torchtitan"])
def test_the_search_recomputes_only_some_blocks_and_the_export_names_them(cli, tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    job = ("--cluster", "dgx-h100", "--seq-len", 16384, "--global-batch", 16, "--target", target)
    plan = cli("recommend", "llama-3.1-8b", *job, "--fix", "dp=8,offload=none", "-o", "plan.json", "--json").json
    chosen = [each["recompute"] for each in plan["stages"][0]["layers"] if each["role"] == "block"]
    assert plan["layout"]["recompute"] == "mixed" and len(set(chosen)) > 1
    assert cli("export", "plan.json", "-o", "run").status == 0
    code = ast.parse((tmp_path / "run" / "planned.py").read_text())
    named = next(each.value for each in code.body if ast.unparse(each).startswith("RECOMPUTED = "))
    numbers = [int(str(each).removeprefix("model.layers.")) for each in ast.literal_eval(named)]
    assert numbers == [block for block, kind in enumerate(chosen) if kind != "none"]
