"""launch.sh finds the installed release, checks its requirements, and passes the whole plan on."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

MEGATRON = {"torch": "2.13.0", "transformer-engine": "2.18.0", "transformers": "5.27.1", "apex": "0.1"}
TITAN = {"torch": "2.15.0a0+git1", "flash-attn-3": "3.0.0"}


def after(words, flag):
    return words[words.index(flag) + 1]


@pytest.fixture
def launch_with(seeded):
    """Run launch.sh beside a Python that has just these packages."""

    def run(folder, packages):
        site = folder.parent / "site"
        for name, version in packages.items():
            (info := site / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (folder / "bin").mkdir(exist_ok=True)
        (python := folder / "bin" / "python3").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -S "$@"\n')
        python.chmod(0o755)
        return seeded.launch(folder, SKIP_CHECK="", PYTHONPATH=str(site))

    return run


@pytest.mark.parametrize(("installed", "has_yarn"), [("0.21.0", True), ("0.16.1", False), ("0.18.2", False)])
def test_megatron_gets_the_flags_of_the_installed_release(save, exported, launch_with, installed, has_yarn):
    save("megatron", "ep=8,zero=1,recompute=full", model="gpt-oss-20b")
    done = launch_with(exported(), MEGATRON | {"megatron-core": installed})
    assert (after(done.arguments, "--position-embedding-type") == "yarn") == has_yarn
    assert ("'yarn' rope scaling is left out" in done.stderr) != has_yarn
    assert ("no release that planner knows" in done.stderr) == (installed == "0.18.2")


def test_a_checkout_of_megatron_tells_its_release(save, exported, launch_with):
    save("megatron", "zero=1")
    (core := Path("checkout/megatron/core")).mkdir(parents=True)
    (core / "__init__.py").write_text("raise SystemExit('imported')")
    (core / "package_info.py").write_text("MAJOR = 0\nMINOR = 16\nPATCH = 1\n")
    folder = exported(TRAIN_SCRIPT=str(Path("checkout/pretrain_gpt.py").resolve()))
    assert "launch-0.16.1.sh runs it" in launch_with(folder, MEGATRON | {"megatron-core": "0.21.0"}).stderr


@pytest.mark.parametrize(("installed", "config"), [("0.4.0", "activation_remat="), ("0.3.0", "activation_checkpoint=")])
def test_torchtitan_gets_the_recipe_of_the_installed_release(save, exported, launch_with, installed, config):
    save("torchtitan", "zero=3,recompute=full")
    done = launch_with(folder := exported(), TITAN | {"torchtitan": installed})
    assert config in (folder / f"{after(done.arguments, '--module')}.py").read_text()


def test_a_release_that_cannot_run_the_plan_gets_a_command_that_works(cli, save, exported, launch_with):
    save("torchtitan", "tp=2,zero=3,overlap_tp=true,recompute=full", model="llama-3.2-1b")
    done = launch_with(exported(), TITAN | {"torchtitan": "0.3.0"})
    assert done.returncode and "compiler pass" in done.stderr
    again = cli(*shlex.split(done.stderr.partition(": planner ")[2]), "--json").json
    assert (again["trainer"], again["job"]["trainer_version"]) == ("torchtitan", "0.3.0")


@pytest.mark.parametrize(
    ("packages", "named"),
    [
        ({"torchtitan": "0.4.0", "torch": "2.15.0"}, "flash-attn-3 is not installed"),
        (TITAN | {"torchtitan": "0.4.0", "torch": "2.13.0"}, "2.15 or later"),
        (TITAN, "torchtitan==0.4.0 is not installed"),
    ],
)
def test_no_rank_starts_without_a_requirement(save, exported, launch_with, packages, named):
    save("torchtitan", "zero=3,recompute=full")
    done = launch_with(folder := exported(), packages)
    assert done.returncode and named in done.stderr and not (folder / "bin" / "call.arguments").exists()


def test_fp8_takes_the_newest_torchtitan_that_has_it(cli, save):
    assert save("torchtitan", "zero=3", "--precision", "fp8")["job"]["trainer_version"] == "0.3.0"
    assert "Use job.trainer_version=0.3.0" in cli("estimate", "plan.json", "--set", "job.trainer_version=0.4").err


def test_the_run_of_the_plan_reaches_the_trainer(cli, save, seeded):
    plan = save("megatron", "zero=1", "--tokens", "100B", model="meta-llama/Llama-3.1-8B-Instruct")
    report = cli("export", "plan.json", "-o", "out", "--json").json
    assert any("random weights" in note for note in report["notes"]) and "apex" in report["requirements"]
    seeded.fill_settings(Path("out"), dict.fromkeys(report["unfilled"], "1") | {"ADAM_BETA2": "0.99"})
    words = seeded.launch(Path("out").resolve()).arguments
    assert int(after(words, "--train-iters")) == -(-(10**11) // (plan["job"]["global_batch"] * 4096))
    assert int(after(words, "--save-interval")) == plan["budget"]["checkpoint_steps"]
    assert after(words, "--tokenizer-model") == "meta-llama/Llama-3.1-8B-Instruct"
    assert (after(words, "--adam-beta2"), after(words, "--lr-decay-style")) == ("0.99", "cosine")


def test_a_changed_model_is_not_the_hubs(save):
    assert save("megatron", "zero=1", "--set", "model.num_hidden_layers=2")["model"]["hub_id"] is None


def test_the_settings_of_an_older_export_still_launch(cli, save, seeded):
    save("megatron", "zero=1", "--tokens", "100B")
    Path("out").mkdir()
    names = ("TRAIN_SCRIPT", "TOKENIZER", "DATA_PATH", "LEARNING_RATE", "TRAIN_STEPS", "OUTPUT_DIR")
    Path("out/settings.sh").write_text("".join(f"export {name}=5\n" for name in names))
    notes = " ".join(cli("export", "plan.json", "-o", "out", "--json").json["notes"])
    assert "The plan has TRAIN_STEPS=" in notes and "ADAM_BETA2=0.95" in notes
    assert after(seeded.launch(Path("out").resolve()).arguments, "--adam-beta2") == "0.95"


def test_a_folder_with_a_colon_is_importable(save, exported, seeded):
    save("accelerate", "zero=3")
    done = seeded.launch(exported(folder="run-12:31"), TMPDIR=str(Path.cwd()), PATH=f".:{os.defpath}")
    modules = done.environment["PYTHONPATH"]
    assert any((Path(each) / "planned.py").is_file() for each in modules.split(os.pathsep))


@pytest.mark.parametrize(
    ("hosts", "name", "rank"),
    [
        ("a.lab.example,b.lab.example", "b", "1"),
        ("a.lab.example,b.lab.example", "B.Lab.Example", "1"),
        ("b,b1", "b.lab.example", "0"),
        ("b.one.example,b.two.example", "b.two.example", "1"),
        ("b.one.example,b.two.example", "b", None),
        ("b.one.example,c.one.example", "b.two.example", None),
    ],
)
def test_a_node_finds_itself_with_or_without_its_domain(save, exported, seeded, hosts, name, rank):
    save("megatron", "zero=1", model="gpt2", nodes=2)
    done = seeded.launch(exported("--hosts", hosts), SLURMD_NODENAME=name)
    assert (None if done.returncode else after(done.arguments, "--node_rank")) == rank


@pytest.mark.parametrize("target", ["megatron", "deepspeed"])
def test_an_offloaded_optimizer_gets_its_share_of_the_cores(save, exported, seeded, target):
    save(target, "zero=1,offload=optimizer")
    folder = exported()
    (folder / "bin").mkdir()
    (folder / "bin" / "nproc").write_text("#!/bin/sh\necho 112\n")
    (folder / "bin" / "nproc").chmod(0o755)
    assert seeded.launch(folder).environment["OMP_NUM_THREADS"] == "14"


@pytest.mark.parametrize(("cluster", "value"), [("dgx-a100", "1"), ("dgx-h100", "")])
def test_tensor_overlap_does_without_multicast_before_hopper(save, exported, cluster, value):
    save("megatron", "tp=2,overlap_tp=true", "--cluster", cluster)
    command = ["bash", "-c", 'source "$0"; echo -n "$UB_SKIPMC"', exported() / "nccl.sh"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == value


def test_megatrons_withdrawn_loss_is_not_used(save, exported, seeded):
    save("megatron", "zero=1")
    assert after(seeded.launch(exported()).arguments, "--cross-entropy-fusion-impl") == "native"


def test_latent_attention_gets_a_kernel_that_ampere_has(cli, save, exported, seeded):
    save("megatron", "ep=8,zero=1", "--cluster", "dgx-a100", model="deepseek-v3")
    assert after(seeded.launch(exported()).arguments, "--attention-backend") == "flash"
    assert "job.attention=unfused" in cli("estimate", "plan.json", "--set", "job.trainer_version=0.16.1").err


def test_zero_3_saves_whole_weights(save, exported):
    save("deepspeed", "zero=3")
    zero = json.loads((exported() / "ds_config.json").read_text())["zero_optimization"]
    assert zero["stage3_gather_16bit_weights_on_model_save"]


@pytest.mark.parametrize(
    ("model", "target", "more", "named"),
    [
        ("deepseek-v3", "megatron", (), "0 of the config's 1 multi-token prediction layers"),
        ("llama-3.2-1b", "megatron", ("--set", "job.trainer_version=0.16.1"), "factor=8, and not 32"),
        ("qwen3-30b-a3b", "torchtitan", ("--set", "job.trainer_version=0.3.0"), "selection bias"),
        ("gemma-2-9b", "accelerate", ("--precision", "fp32"), "soft cap"),
    ],
)
def test_what_differs_from_the_config_is_said_at_the_top(cli, save, model, target, more, named):
    save(target, "dp=8", *more, model=model)
    top = cli("export", "plan.json", "-o", "out").out.partition("Wrote")[0]
    assert named in " ".join(top.split()) and named in Path("out/launch.sh").read_text().splitlines()[2]
