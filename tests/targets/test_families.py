"""Recent families reach the trainers that can build them, and the rest say what they lack."""

import re
from pathlib import Path

import pytest


def launch_script(save, exported, model, fix, *more):
    save("megatron", fix, *more, model=model, nodes=4)
    return (exported() / "launch.sh").read_text()


def test_kimi_k2_is_deepseek_v3_to_megatron(save, exported):
    script = launch_script(save, exported, "kimi-k2", "pp=4,ep=8")
    for flags in ("--multi-latent-attention", "--num-experts 384", "--moe-router-score-function sigmoid"):
        assert flags in script


def test_a_hybrids_pattern_is_cut_where_the_stages_are(save, exported):
    script = launch_script(save, exported, "nemotron-3-nano", "pp=2,ep=8,split=6/46")
    pattern = re.search(r"--hybrid-layer-pattern '(.*)'", script)[1]
    assert pattern == "MEMEM*|EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"  # the config's, with one bar
    assert "--pipeline-model-parallel-layout" not in script
    assert "pretrain_hybrid.py" in Path("out/settings.sh").read_text()


def test_a_wrapped_decoder_keeps_its_own_routing_and_rope(save, exported):
    script = launch_script(save, exported, "kimi-k2.5", "pp=4,ep=8")
    assert "--moe-router-topk-scaling-factor 2.827" in script and "--rotary-scaling-factor 64" in script


@pytest.mark.parametrize(
    ("model", "target", "more", "reason"),
    [
        ("qwen3-vl-8b", "megatron", ("--set", "job.images=1"), "job.images=0"),
        ("qwen3-vl-8b", "torchtitan", ("--set", "job.images=1"), "job.images=0"),
        ("qwen3-vl-8b", "pytorch", ("--fix", "pp=2"), "towers"),
        ("llama-4-scout", "megatron", ("--seq-len", 16384), "attention in chunks"),
        ("minimax-m2.5", "megatron", (), "a norm over all heads"),
        ("nemotron-h-56b", "torchtitan", (), "no layers for"),
        ("qwen3.5-27b", "megatron", ("--set", "job.trainer_version=0.16.1"), "job.trainer_version=0.21"),
        ("qwen3.5-27b", "megatron", ("--fix", "tp=8,cp=4"), "recurrent layers"),
        ("nemotron-h-56b", "accelerate", ("--fix", "cp=2"), "recurrent or sparse layers"),
        ("deepseek-v4-flash", "torchtitan", ("--fix", "pp=2"), "no pipeline"),
    ],
)
def test_a_refusal_names_what_is_lacking(cli, model, target, more, reason):
    done = cli("estimate", model, "--cluster", "dgx-h100", "--nodes", 4, "--target", target, *more)
    assert done.status == 2 and reason in " ".join(done.err.split())


@pytest.mark.parametrize(
    ("model", "loader"),
    [
        ("whisper-large-v3", "AutoModelForSpeechSeq2Seq"),
        ("qwen2.5-vl-7b", "AutoModelForImageTextToText"),
        ("kimi-k2", "DeepseekV3ForCausalLM"),
    ],
)
def test_transformers_loads_the_class_that_was_planned(save, exported, model, loader):
    save("accelerate", "zero=3", model=model)
    assert f"transformers.{loader}.from_pretrained" in (exported() / "planned.py").read_text()
