"""Which files get a verdict, which get none, and which are refused."""

import json
import shlex
from pathlib import Path

import pytest

from planner.targets.megatron.read.caveats import CAVEATS, PRICED_AT
from planner.targets.megatron.read.harmless import HARMLESS
from planner.targets.megatron.read.levers import JOB_LEVERS, LAYOUT_LEVERS, MODEL_SETTINGS
from planner.targets.megatron.read.settings import read_settings

SIZES = "--num-layers 12 --hidden-size 768 --num-attention-heads 12 --seq-length 1024 --micro-batch-size 2"
GPT = f"{SIZES} --vocab-size 50257 --global-batch-size 64 --bf16"
RUN = f"torchrun --nproc_per_node 8 pretrain_gpt.py {GPT}"
TITAN = '[model]\nname = "llama3"\nflavor = "8B"\n[activation_checkpoint]\nmode = "full"\n'


@pytest.fixture
def estimate(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *flags, name="job.sh"):
        Path(name).write_text(text)
        return cli("estimate", "--from", name, "--cluster", "dgx-h100", *flags)

    return run


def table(**values):
    values = {"hidden_size": 768, "num_attention_heads": 12, "num_layers": 12, "seq_length": 1024} | values
    values = {"micro_batch_size": 2, "tensor_model_parallel_size": 1, "world_size": 8, "bf16": True} | values
    rows = "".join(f"  {name} {'.' * (48 - len(name))} {value}\n" for name, value in values.items())
    return f"------ arguments ------\n{rows}------ end of arguments ------\n"


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("a.sh", "torchrun --nproc_per_node=8 mine.py --num_layers=32", "it runs mine.py"),
        ("a.sh", "megatron sft --tensor_model_parallel_size 2 --micro_batch_size 1", "ms-swift"),
        ("a.sh", f"{RUN} --deepspeed --zero-stage 2", "Megatron-DeepSpeed"),
        ("a.log", table(deepspeed=True), "Megatron-DeepSpeed"),
        ("a.sh", RUN.replace("_gpt", "_mamba"), "pretrain_mamba.py"),
        ("a.sh", RUN.replace("pretrain_gpt", "run_text_generation_server"), "not for a trainer"),
        ("a.sh", "python tune.py --per_device_train_batch_size 2 --deepspeed ds.json", "ds.json, which is missing"),
        ("a.sh", "trl grpo --model_name_or_path gpt2", "is for grpo"),
        ("a.yaml", "model_name_or_path: gpt2\nfinetuning_type: lora\nstage: ppo", "is for ppo"),
        ("a.yaml", "base_model: gpt2\nrl: kto", "is for kto"),
        ("a.yaml", "base_model: model.py:make", "names 'model.py:make' as its model"),
        ("a.sh", f"if [ $1 = moe ]; then M='--num-experts 8'; fi\n{RUN} $M", "$1 decides on --num-experts"),
        ("a.sh", "srun python pretrain_gpt.py $ALL", "they are in $ALL"),
        ("a.sh", f"{RUN}\n  --sequence-parallel", "is cut off from its command"),
        (
            "a.sh",
            f"python pretrain_gpt.py {SIZES} --tokenizer-type HuggingFaceTokenizer",
            "vocab",
        ),
        ("a.sh", f"{RUN} --hybrid-override-pattern M-M-", "does not describe a whole model"),
        ("a.sh", "x" * 500_000, "over 256 KiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_refusal_names_its_cause(estimate, name, text, named):
    result = estimate(text, name=name)
    assert result.status == 2 and named in " ".join(result.err.split())


@pytest.mark.parametrize(
    ("text", "setting"),
    [
        (f"{RUN} --use-nccl-ub", "--use-nccl-ub"),
        (f"{RUN} --log-everything-twice", "--log-everything-twice"),  # it only begins as harmless ones do
        (f"{RUN} --fp8-format hybrid --fp8-recipe custom", "--fp8-recipe"),
        (f"{RUN} --no-gradient-accumulation-fusion", "--no-gradient-accumulation-fusion"),
        (f"{RUN} --squared-relu", "--squared-relu"),
        (RUN.replace("--vocab-size 50257", "--merge-file m.txt --vocab-file ja-100k.json"), "--vocab-file"),
        (f"{RUN} --decoder-seq-length 128", "--decoder-seq-length"),
        (f"{RUN} --cross-entropy-loss-fusion --cross-entropy-fusion-impl liger", "--cross-entropy-fusion-impl"),
        (f"{RUN} $EXTRA", "$EXTRA"),
        (f"{RUN} --optimizer $OPT", "--optimizer"),
        (f"source site.sh\n{RUN}", "site.sh"),
        (f"NCCL_P2P_DISABLE=1 {RUN}", "NCCL_P2P_DISABLE"),
        (f"{RUN}\n{RUN} --fp16", "launches"),
        (RUN.replace("pretrain_gpt", "mine"), "mine.py"),
        (RUN.replace("torchrun", "torchrun --nnodes $N"), "nodes"),
        (f"python pretrain_gpt.py {GPT}", "nodes"),
        (table(vocab_size=50257, new_trick=True, other_trick=False), "new_trick"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_doubt_withholds_the_verdict(estimate, text, setting):
    plan = estimate(text, "--json").json
    assert [doubt["setting"] for doubt in plan["imported"]["doubts"]] == [setting]
    assert plan["prediction"]["fits"] is plan["imported"]["speedup"] is plan["imported"]["recommended"] is None


def test_a_verdict_follows_once_the_doubts_are_ignored(estimate, cli):
    screen = estimate(f"{RUN} --use-nccl-ub $EXTRA", "-o", "job.json").out
    assert screen.startswith("No verdict") and not any(word in screen.lower() for word in ("fit", "faster", "free"))
    assert cli("estimate", "job.json").status == cli("explain", "job.json").status == 2
    plan = cli(*shlex.split(screen.rpartition("Next: ")[2])[1:], "--json").json
    assert plan["prediction"]["fits"] and plan["imported"]["speedup"] >= 1
    assert plan["imported"]["ignored"] == ["--use-nccl-ub", "$EXTRA"]


def test_arguments_and_variables_choose_the_branches(estimate):
    Path("sizes.sh").write_text("TP=$(cat tp.txt)\n")
    script = f"""#SBATCH -N 2
        source "$(dirname "$0")/sizes.sh"
        case $1 in sharded) ZERO=--use-distributed-optimizer ;; esac
        [ -d saved ] && LOAD="--load saved"
        export RUN="torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 pretrain_gpt.py {GPT} $ZERO $LOAD"
        srun bash -c '$RUN --tensor-model-parallel-size '$TP"""
    plan = estimate(script, "--script-args", "sharded", "--env", "TP=2", "--json").json
    assert [plan["layout"][key] for key in ("dp", "tp", "zero")] == [8, 2, 1]
    assert plan["prediction"]["fits"]
    overruled = estimate(f"TP=1\n{RUN} --tensor-model-parallel-size $TP", "--env", "TP=2", "--json").json
    assert [doubt["setting"] for doubt in overruled["imported"]["doubts"]] == ["$TP"]


def test_a_log_of_two_runs_with_the_vocabulary_after_the_table(estimate):
    runs = [table(world_size=size, odd=True) + f" > padded vocab (size: {size}000) with 0 dummy" for size in (4, 8)]
    plan = estimate("\n".join(runs), "--json", name="a.log").json
    assert (plan["layout"]["dp"], plan["model"]["config"]["vocab_size"]) == (8, 8000)
    assert "The log holds 2 runs. The last was read, from line 13." in plan["notes"]


def test_ulysses_and_advice_in_the_files_own_keys(estimate):
    config = """
        distributed_type: DEEPSPEED
        mixed_precision: bf16
        num_processes: 8
        deepspeed_config: {zero_stage: 3, offload_optimizer_device: cpu}
        parallelism_config: {parallelism_config_sp_size: 4, parallelism_config_dp_shard_size: 2}"""
    job = ("llama-3.1-8b", "--seq-len", "32k", "--global-batch", "8", "--fix", "recompute=full", "--json")
    plan = estimate(config, *job, name="a.yaml").json
    assert [plan["layout"][key] for key in ("dp", "cp", "cp_kind")] == [2, 4, "all-to-all"]
    settings = {change["setting"] for change in plan["imported"]["changes"]}
    assert (
        {"deepspeed_config.offload_optimizer_device"}
        <= settings
        <= {
            "deepspeed_config.offload_optimizer_device",
            "deepspeed_config.zero_stage",
        }
    )


def test_a_config_for_trainer_needs_what_it_leaves_out(estimate):
    autos = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    config = json.dumps(autos | {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3}})
    doubts = estimate(config, "gpt2", "--json", name="a.json").json["imported"]["doubts"]
    assert {doubt["key"] for doubt in doubts} == {"global_batch", "micro_batch", "precision", "seq_len", "recompute"}
    job = ("--global-batch", "64", "--precision", "bf16", "--seq-len", "1k", "--fix", "micro_batch=1,recompute=full")
    changes = estimate(config, "gpt2", *job, "--json", name="a.json").json["imported"]["changes"]
    assert changes and all(change["setting"].startswith("zero_optimization.") for change in changes)


@pytest.mark.parametrize(
    "settings",
    [
        "[training]\nlocal_batch_size = 2\nseq_len = 8192\n[parallelism]\ntensor_parallel_degree = 2",
        "[training]\nbatch_size = 2\nseq_len = 8192\ntensor_parallel_degree = 2",
    ],
)
def test_torchtitans_toml_and_its_changes_applied(estimate, settings):
    plan = estimate(TITAN + settings, "--json", name="a.toml").json
    assert (plan["model"]["parameters"], plan["job"]["global_batch"]) == (8_030_261_248, 8)
    assert [plan["layout"][key] for key in ("dp", "tp", "zero", "recompute")] == [4, 2, 3, "full"]
    overrides = " ".join(f"--{each['setting']} {each['recommended']}" for each in plan["imported"]["changes"])
    changed = estimate(TITAN + settings, f"--script-args={overrides}", "--json", name="a.toml").json
    assert changed["layout"] == plan["imported"]["recommended"]["layout"] != plan["layout"]


def test_config_fields_give_keys_as_flags_do():
    fields = {"pipeline_model_parallel_size": 2, "num_layers": 8, "virtual_pipeline_model_parallel_size": 2}
    fields |= {"bf16": True, "grad_reduce_in_fp32": False, "fp8": None, "recompute_modules": [], "nccl_ub": False}
    reading = read_settings(fields | {"attention_backend": "auto", "mlp_chunks_for_training": 2}, "run")
    assert [reading.layout[key] for key in ("split", "schedule")] == ["2/2/2/2", "interleaved"]
    assert reading.job["gradient_dtype"] == "bf16"
    assert [doubt.setting for doubt in reading.doubts] == ["mlp_chunks_for_training"]


@pytest.mark.parametrize(
    "fields",
    [
        {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.0},
        {"cpu_offloading": False, "cpu_offloading_num_layers": 1},
    ],
)
def test_an_offload_that_moves_nothing_is_none(fields):
    assert read_settings({"num_layers": 8, "bf16": True} | fields, "run").layout["offload"] == "none"


def test_no_setting_is_both_harmless_and_priced():
    priced = {name for lever in JOB_LEVERS + LAYOUT_LEVERS for name in lever.settings}
    assert not HARMLESS & {*priced, *PRICED_AT, *MODEL_SETTINGS, *(caveat.setting for caveat in CAVEATS)}


def test_recorded_runs_of_which_none_is_priced(cli, tmp_path):
    (tmp_path / "runs.jsonl").write_text('{"id": "a", "model": "gpt2"}\n')
    result = cli("estimate", "--runs", tmp_path / "runs.jsonl")
    assert result.status == 2 and "a was not priced" in result.out
