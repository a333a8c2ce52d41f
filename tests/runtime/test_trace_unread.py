"""Configs that no reader knows, and code that computes otherwise than trainers' kernels do."""

import json
from pathlib import Path

import pytest
import torch

from planner.runtime import hf_module
from planner.runtime.trace import recorder
from planner.runtime.trace.trace import trace_config
from planner.workflows.inputs.profile import figures_of

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"vocab_size": 256, "pad_token_id": 0}
FACTORIES = """
import torch
from torch import nn

class Lookup(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table, self.out = table, nn.Linear(128, 1)

    def forward(self, ids):
        rows = self.table(ids)
        return self.out(rows.mean(1) if rows.dim() == 3 else rows)

def bag():
    return Lookup(nn.EmbeddingBag(20_000_000, 128)), torch.zeros(4, 32, dtype=torch.long)

def table():
    return Lookup(nn.Embedding(20_000_000, 128)), torch.zeros(4, 32, dtype=torch.long)

class Attention(nn.Module):
    def __init__(self, by_hand):
        super().__init__()
        self.qkv, self.by_hand = nn.Linear(64, 192), by_hand

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        y = (q @ k.mT).softmax(-1) @ v if self.by_hand else nn.functional.scaled_dot_product_attention(q, k, v)
        return x + y.transpose(1, 2).flatten(2)

def by_hand():
    return nn.Sequential(Attention(True), Attention(True)), torch.zeros(1, 8192, 64)

def fused():
    return nn.Sequential(Attention(False), Attention(False)), torch.zeros(1, 8192, 64)
"""


def forward_flops(model):
    return sum(figures_of(layer.body, model).forward_flops for layer in model.layers)


@pytest.fixture
def predicted(cli, tmp_path):
    (tmp_path / "net.py").write_text(FACTORIES)

    def run(name):
        flags = ("--cluster", "dgx-h100", "--target", "pytorch", "--fix", "zero=0,micro_batch=1,recompute=none")
        done = cli("estimate", f"{tmp_path}/net.py:{name}", *flags, "--global-batch", 64, "--json")
        return done.json["prediction"]

    return run


@pytest.mark.parametrize("family", ["cohere", "exaone"])  # the second is built by Llama's class
def test_an_unread_config_is_traced_without_a_flag_and_loaded_as_traced(cli, tmp_path, monkeypatch, family):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(SMALL | {"model_type": family, "num_hidden_layers": 2}))
    done = cli("estimate", "config.json", "--cluster", "dgx-h100", "--target", "accelerate", "-o", "plan.json")
    name = {"cohere": "CohereForCausalLM", "exaone": "LlamaForCausalLM"}[family]
    assert f"traced from transformers' code for {name}" in " ".join(done.out.split())
    assert cli("export", "plan.json", "-o", "out").status == 0
    assert f"transformers.{name}.from_pretrained" in Path("out/planned.py").read_text()


def test_skipping_repeated_blocks_changes_nothing(monkeypatch):
    config = SMALL | {"model_type": "gemma2", "num_hidden_layers": 8, "sliding_window": 16}
    short = trace_config(config, "", 64)
    monkeypatch.setattr(recorder, "TRACED_OF_A_KIND", 8)
    whole = trace_config(config, "", 64)
    assert [sum(bool(block.twin) for block in trace.blocks) for trace in (short, whole)] == [4, 0]
    assert short.model.layers == whole.model.layers


def test_experts_that_the_code_runs_all_count_as_routed():
    config = SMALL | {"model_type": "llama4_text", "num_hidden_layers": 2, "head_dim": 16}
    few, many = (trace_config(config | {"num_local_experts": count}, "", 64).model for count in (2, 16))
    routers = 2 * 2 * 64 * 64 * (16 - 2)  # blocks × 2 × tokens × width × the further experts
    assert forward_flops(many) - forward_flops(few) == pytest.approx(routers)


def test_a_saved_mamba_config_traces_to_one_scan_a_block():
    config = {"model_type": "mamba2", "num_hidden_layers": 2}
    with torch.device("meta"):
        saved = json.loads(hf_module.build(config).config.to_json_string())
    assert "__float__" in str(saved)
    assert [op.kind for op in trace_config(saved, "").model.layers[1].body.ops if op.scan] == ["ssd"]


def test_a_bag_of_embeddings_costs_what_a_table_does(predicted):
    assert predicted("bag")["step_time_s"] == pytest.approx(predicted("table")["step_time_s"], rel=0.1)


def test_scores_that_code_writes_out_take_memory(predicted):
    scores_gib = 2 * 4 * 8192**2 * 2 / 2**30  # blocks × heads × scores × bytes
    assert predicted("by_hand")["peak_memory_gib"] > predicted("fused")["peak_memory_gib"] + scores_gib
