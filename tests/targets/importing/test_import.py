import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from planner.errors import PlannerError
from planner.model.architecture import architecture_of
from planner.plan.rules import idle_keys
from planner.targets.importing.source import Supplied
from planner.workflows.existing_job.price import estimate_from, price_job

EXAMPLES = Path(__file__).parents[3] / "examples" / "trainers"
SCRIPT = (EXAMPLES / "megatron_llama.sh").read_text()
GPT = "--num-layers 24 --hidden-size 1024 --num-attention-heads 16 --seq-length 1024 --vocab-size 50257 --fp16"


@pytest.fixture
def read(tmp_path):
    def run(text, name="job.sh", model=None, **settings):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return price_job(tmp_path / name, model, "dgx-h100", settings)[0]

    return run


@pytest.mark.parametrize(
    ("target", "file"), [("megatron", "launch.sh"), ("deepspeed", "ds_config.json"), ("accelerate", "accelerate.yaml")]
)
def test_an_export_reads_back_as_its_layout(seeded, tmp_path, target, file):
    for number, (case, assignment) in enumerate(seeded.seeded_cases(target, 25)):
        shape = architecture_of(case.model)
        if case.model.scans or (shape and shape.indexer):  # the flags of these layers are not read, and so are doubted
            continue
        seeded.write_export(target, case, assignment, folder := tmp_path / str(number))
        settings = {"devices": case.layout.devices}
        try:
            plan, _, reading = price_job(folder / file, case.model, case.cluster, settings)
        except PlannerError as error:
            assert "switches cannot" in error.message or "NCCL cannot" in error.message  # seeded without the links
            continue
        idle = {"overlap_grads": plan.layout.overlap_grads} if case.layout.replicas == 1 else {}
        in_code = ["tp"] * (target == "accelerate" and case.layout.tp == case.layout.devices > 1)
        in_code += ["recompute"] * (target != "megatron" and case.layout.recompute == "mixed")
        if in_code:
            assert [doubt.key for doubt in reading.doubts] == in_code
            continue
        if target != "deepspeed":  # Accelerate's hooks are set in code, and Megatron's flag is the job's gradient_dtype
            idle["compression"] = "none"
        if target == "megatron" and not case.layout.recompute_modules:  # the export names the trainer's own
            idle["recompute_modules"] = plan.layout.recompute_modules
        assert plan.layout == replace(case.layout, **idle_keys(case.model, case.layout), **idle)
        assert reading.doubts == []
        assert (plan.job.global_batch, plan.job.optimizer) == (case.job.global_batch, case.job.optimizer)
        assert (plan.job.precision, plan.job.seq_len) == (case.job.precision, case.job.seq_len)
        assert (plan.job.moment_dtype, plan.job.quantised_head) == (case.job.moment_dtype, case.job.quantised_head)


@pytest.mark.parametrize(
    "model", ["gpt2", "llama-3.1-8b", "qwen2.5-7b", "mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3"]
)
def test_megatrons_flags_give_back_the_model(cli, save, model):
    plan = save("megatron", "zero=1", model=model)
    cli("export", "plan.json", "-o", "out")
    again = price_job(Path("out/launch.sh"), None, "dgx-h100", {})[0]
    assert again.model.parameters == plan["model"]["parameters"]
    assert again.prediction.step_time_s == pytest.approx(plan["prediction"]["step_time_s"], rel=0.01)


def test_a_script_is_priced_beside_the_recommendation(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ("estimate", "--from", EXAMPLES / "megatron_llama.sh", "--cluster", "dgx-h100")
    plan = cli(*command, "--json").json
    layout, imported = plan["layout"], plan["imported"]
    assert plan["model"]["parameters"] == 8_030_261_248  # Llama 3 8B
    assert (layout["dp"], layout["tp"], layout["pp"], layout["sequence_parallel"]) == (4, 4, 2, True)
    assert plan["job"]["gradient_dtype"] == "bf16"  # from --grad-reduce-in-bf16
    assert imported["unused"] == [] and imported["unresolved"] == ["$2", "$1"]
    assert {"setting": "--recompute-method", "yours": "uniform", "recommended": None} in imported["changes"]
    assert imported["speedup"] > 1.2  # full recomputation alone costs a forward pass in four
    text = cli(*command).out
    assert text.startswith(f"Your job would be {imported['speedup']:.2f}× faster")
    for step in text.rpartition("Next: ")[2].split(" && "):
        assert cli(*shlex.split(step)[1:]).status == 0
    assert json.loads(Path("recommended.json").read_text())["layout"] == imported["recommended"]["layout"]


@pytest.mark.parametrize(
    "flags",
    [
        "--tensor-model-parallel-size 4 --recompute-activations",
        "--pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 2 --checkpoint-activations",
        "--pipeline-model-parallel-size 2 --tensor-model-parallel-size 2 --expert-tensor-parallel-size 2",
    ],
)
def test_applying_the_changes_gives_the_promised_job(read, tmp_path, flags):
    flags = f"{GPT} --micro-batch-size 1 --global-batch-size 64 {flags}"
    now = read(f"torchrun --nproc_per_node 8 pretrain_gpt.py {flags}")
    imported = estimate_from(tmp_path / "job.sh", None, "dgx-h100", {}, Supplied(ignored=["all"])).imported
    assert 1 < imported.shortcut.speedup <= imported.speedup
    for advice in (imported, imported.shortcut):
        written = dict(f"--{part.strip()}".partition(" ")[::2] for part in flags.split("--")[1:])
        for change in (each for each in advice.changes if each.setting.startswith("--")):
            assert change.recommended is not None or change.setting in written
            written[change.setting] = change.recommended
        words = " ".join(f"{name} {value}" for name, value in written.items() if value is not None)
        then = read(f"torchrun --nproc_per_node 8 pretrain_gpt.py {words}")
        assert now.prediction.step_time_s / then.prediction.step_time_s == pytest.approx(advice.speedup)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_saved_on_windows(read, encoding):
    assert read(SCRIPT.replace("\n", "\r\n").encode(encoding)).layout == read(SCRIPT).layout


@pytest.mark.parametrize(
    "lines",
    [
        'A=2; B="--tensor-model-parallel-size ${A}"',
        "N=8\nB=--tensor-model-parallel-size=$((N / 4))",
        'B="--tensor-model-parallel-size 8"; B+=" --tensor-model-parallel-size 2" # the last one wins',
        "S=big\nif [ $S = small ]; then T=1; elif [[ $S == big ]]; then T=2; else T=4; fi\n"
        'B="--tensor_model_parallel_size $T"',
        'export T=${T:-2}\ncat <<END\nT=4\nEND\nB="--tensor-model-parallel-size $T"',
    ],
)
def test_plain_shell_is_followed(read, lines):
    assert read(f"{lines}\ntorchrun --nproc_per_node 8 pretrain_gpt.py {GPT} --micro-batch-size 4 $B").layout.tp == 2


def test_nothing_is_run_and_an_unknown_degree_is_not_guessed(read, tmp_path):
    script = f"TP=$(touch {tmp_path}/ran)\npython pretrain_gpt.py {GPT} --tensor-model-parallel-size $TP"
    with pytest.raises(PlannerError, match=r"\$TP.*--fix tp=VALUE"):
        read(script)
    assert read(script, fix={"tp": "4"}).layout.tp == 4
    assert not (tmp_path / "ran").exists()


def test_megatrons_default_batch_is_one_micro_batch_a_replica(read):
    assert read(f"torchrun --nproc_per_node 8 pretrain_gpt.py {GPT} --micro-batch-size 4").job.global_batch == 32


def test_a_log_with_rank_prefixes(read):
    values = {"fp16": True, "hidden_size": 1024, "micro_batch_size": 4, "num_attention_heads": 16, "num_layers": 24}
    values |= {"global_batch_size": 64, "num_layers_per_virtual_pipeline_stage": 3, "pipeline_model_parallel_size": 4}
    values |= {"seq_length": 1024, "tensor_model_parallel_size": 2, "vocab_size": 50257, "world_size": 16}
    log = "".join(f"[default0]:  {name} {'.' * (48 - len(name))} {value}\n" for name, value in values.items())
    plan = read(f"starting\n{log}", "run.log")
    assert (plan.cluster.nodes, plan.layout.dp, plan.layout.virtual_stages) == (2, 2, 2)
    assert plan.model.parameters == 354_823_168  # GPT-2 medium
    with pytest.raises(PlannerError, match="cut short"):
        read(log.rpartition("[default0]")[0], "run.log")


def test_a_deepspeed_config():
    plan, _, reading = price_job(EXAMPLES / "ds_config.json", "llama-3.1-8b", "dgx-h100", {})
    layout = plan.layout
    assert (layout.dp, layout.micro_batch, layout.zero, layout.offload) == (8, 2, 3, "optimizer")
    assert reading.unresolved == ["zero_optimization.reduce_bucket_size"]
    assert layout.bucket_mib == 4096**2 * 2 / 2**20  # Trainer's "auto", in 16-bit gradients
    assert [doubt.setting for doubt in reading.doubts] == ["seq_len", "recompute"]


def test_an_accelerate_config():
    layout = price_job(EXAMPLES / "accelerate.yaml", "llama-3.1-8b", "dgx-h100", {})[0].layout
    assert (layout.dp, layout.shard_size, layout.zero, layout.recompute) == (16, 8, 3, "full")


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("a.sh", "", "not for a trainer that planner reads"),
        ("a.sh", "echo 'open\n", "line 1 is not valid shell"),
        ("a.sh", "A=xx\n" + "A=$A$A\n" * 40, "expand to more than"),
        ("a.sh", f"python p.py {GPT} --micro-batch-size many", "--micro-batch-size is 'many'"),
        ("a.sh", f"python p.py {GPT} --pipeline-model-parallel-size 5", "24 layers do not divide"),
        ("a.sh", f"python p.py {GPT} --tensor-model-parallel-size 16", "add --nodes"),
        ("a.json", '{"zero_optimization": {"stage": 4}}', "zero_optimization.stage is 4"),
        ("a.json", '{"zero_optimization": {"stage": 2},}', "not valid JSON"),
        ("a.json", '{"hidden_size": 8}', "not for a trainer that planner reads"),
        ("a.json", '{"train_batch_size": 256, "train_micro_batch_size_per_gpu": 3}', "not a multiple"),
        ("a.yaml", "distributed_type:", "distributed_type is None"),
        ("a.yaml", "distributed_type: XLA", "distributed_type is 'XLA'"),
    ],
)
def test_bad_input_is_named(read, name, text, named):
    with pytest.raises(PlannerError) as raised:
        read(text, name, "gpt2")
    assert named in str(raised.value)
