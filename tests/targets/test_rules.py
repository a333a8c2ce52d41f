"""Layouts that trainers refuse, or run wrongly. The named cases come from their public bug reports."""

import re
from pathlib import Path

import pytest


def estimate(cli, model, target, fix, *more):
    return cli("estimate", model, "--cluster", "dgx-h100", "--target", target, "--fix", fix, *more, "--json")


def refusal(done):
    assert done.status == 2
    return f"{done.json['error']['message']} {done.json['error']['remedy']}"


@pytest.mark.parametrize("target", ["torchtitan", "accelerate"])
def test_more_tensor_ranks_than_key_value_heads(cli, target):
    assert "4 key-value heads" in refusal(estimate(cli, "qwen3-30b-a3b", target, "tp=8"))


def test_megatron_repeats_key_value_heads_but_not_query_heads(cli):
    assert estimate(cli, "qwen3-30b-a3b", "megatron", "tp=8").status == 0
    assert "28 query heads" in refusal(estimate(cli, "qwen2.5-7b", "megatron", "tp=8"))


@pytest.mark.parametrize(
    ("model", "more", "fix", "layers", "chunks"),
    [
        ("gpt2", ("--set", "model.n_layer=30"), "pp=4", 30, 4),
        ("llama-3.1-70b", (), "pp=16,virtual_stages=2", 80, 32),
    ],
)
def test_no_layer_is_lost(cli, save, model, more, fix, layers, chunks):
    save("megatron", fix, *more, model=model, nodes=2)
    assert cli("export", "plan.json", "-o", "out").status == 0
    layout = re.search(r"--pipeline-model-parallel-layout '(.*)'", Path("out/launch.sh").read_text())[1]
    assert (sum(map(int, re.findall(r"t\*(\d+)", layout))), layout.count("|") + 1) == (layers, chunks)


@pytest.mark.parametrize("zero", [2, 3])
def test_only_deepspeed_refuses_sharded_gradients_in_a_pipeline(cli, zero):
    reason = refusal(estimate(cli, "gpt2", "deepspeed", f"tp=2,pp=2,zero={zero}", "--precision", "fp16"))
    assert "ZeRO-1" in reason and "pp=1" in reason
    assert estimate(cli, "llama-3.1-8b", "torchtitan", f"tp=2,pp=2,zero={zero}").status == 0


@pytest.mark.parametrize(("micro_batch", "batches"), [(2, "252 or 266"), (1, "252 or 259")])
def test_a_batch_that_seven_devices_cannot_share(cli, micro_batch, batches):
    size = ("--devices-per-node", 7, "--nodes", 1, "--global-batch", 256)
    assert batches in refusal(estimate(cli, "llama-3.1-8b", "deepspeed", f"micro_batch={micro_batch}", *size))


def test_experts_need_more_ranks_than_there_are(cli, save):
    assert "256 ranks" in refusal(estimate(cli, "qwen3-235b-a22b", "megatron", "pp=8,ep=32,etp=1", "--nodes", 8))
    save("megatron", "tp=2,pp=8,ep=8,etp=1", model="qwen3-235b-a22b", nodes=8)
    cli("export", "plan.json", "-o", "out")
    assert "--expert-tensor-parallel-size 1\n" in Path("out/launch.sh").read_text()


@pytest.mark.parametrize(
    ("model", "target", "fix", "more", "named"),
    [
        ("gemma-2-9b", "megatron", "tp=1", (), "soft-capping"),
        ("llama-3.2-1b", "megatron", "tp=2,overlap_tp=true", ("--precision", "fp32"), "16-bit buffers"),
        ("qwen3-30b-a3b", "megatron", "ep=8,dispatcher=deepep", ("--cluster", "gb200-nvl72", "--nodes", 2), "one host"),
        ("deepseek-v3", "megatron", "ep=256,dispatcher=deepep", ("--nodes", 32), "ep × etp is 256"),
        ("qwen3-30b-a3b", "torchtitan", "tp=2,ep=1", (), "at least tp=2"),
        ("t5-small", "megatron", "pp=2", (), "T5"),
        ("llama-3.1-8b", "megatron", "pp=4,virtual_stages=2", ("--global-batch", 12), "groups of 4"),
        ("llama-3.1-8b", "megatron", "pp=2,schedule=gpipe", (), "schedule=gpipe"),
        ("llama-3.1-8b", "megatron", "zero=3", ("--set", "job.optimizer=muon"), "muon"),
        ("llama-3.1-8b", "megatron", "zero=1", ("--set", "job.adapter=lora"), "adapter=lora"),
        ("mixtral-8x7b", "megatron", "tp=2,sequence_parallel=false", (), "sequence parallelism"),
        ("llama-3.1-8b", "deepspeed", "tp=2,zero=3", (), "AutoTP"),
        ("llama-3.1-8b", "deepspeed", "zero=1,offload=parameters", (), "ZeRO-3"),
        ("llama-3.2-1b", "torchtitan", "pp=2", (), "tied embeddings"),
        ("llama-3.1-8b", "torchtitan", "zero=1", (), "zero=1"),
        ("llama-3.1-8b", "torchtitan", "pp=2,cp=2,split=32/0", (), "without blocks"),
        ("gpt2", "torchtitan", "zero=3", (), "no layers for gpt2"),
        ("llama-3.1-8b", "accelerate", "pp=2", (), "pp=1"),
        ("mixtral-8x7b", "accelerate", "ep=2", (), "expert parallelism"),
    ],
)
def test_a_refusal_names_its_rule(cli, model, target, fix, more, named):
    assert named in refusal(estimate(cli, model, target, fix, "--nodes", 1, *more))
