"""A few published runs, which guard the step time's accuracy where the whole body of measurements is absent."""

import pytest

from planner.workflows.measurements.runs import run_of

TOLERANCE = 0.15


def gpt(width, layers, heads):
    sizes = {"n_embd": width, "n_layer": layers, "n_head": heads}
    return sizes | {"model_type": "gpt2", "n_positions": 2048, "vocab_size": 51200}


def a100s(nodes):
    return {"device": "a100-sxm-80gb", "nodes": nodes, "devices_per_node": 8, "nics_per_node": 8, "nic_gbps": 200}


def megatron(year, batch):
    return {"framework": "megatron", "year": year, "global_batch": batch, "precision": "fp16", "attention": "unfused"}


def llama_on_h100s(nodes, batch, **job):
    cluster = {"device": "h100-96gb-hbm2e", "nodes": nodes, "devices_per_node": 8}
    return "llama-3.1-8b", cluster, {"framework": "torchtitan", "year": 2024, "global_batch": batch} | job


RUNS = {
    # Korthikanti et al., arXiv 2205.05198, table 5
    "22B, selective": (
        gpt(6144, 48, 64), a100s(1), megatron(2022, 4),
        {"tp": 8, "micro_batch": 4, "recompute": "selective", "sequence_parallel": True}, 1.10,
    ),
    "175B, full recomputation": (
        gpt(12288, 96, 96), a100s(8), megatron(2022, 64),
        {"tp": 8, "pp": 8, "virtual_stages": 3, "recompute": "full"}, 18.13,
    ),
    # Narayanan et al., arXiv 2104.04473, table 1
    "3.6B": (gpt(3072, 30, 32), a100s(8), megatron(2021, 512), {"tp": 2, "micro_batch": 16, "recompute": "full"}, 3.70),
    # torchtitan's benchmarks of December 2024, table 1: 6,667 tokens/s a GPU
    "Llama 3.1 8B under FSDP": (
        *llama_on_h100s(1, 16, seq_len=8192, compile=True, attention="flash2"),
        {"zero": 3, "micro_batch": 2, "recompute": "selective"}, 2 * 8192 / 6667,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", RUNS)
def test_the_step_time_is_near_the_published_one(name):
    model, cluster, job, layout, published_s = RUNS[name]
    row = {"model": model, "cluster": cluster | {"fabric": "infiniband"}, "job": {"seq_len": 2048} | job}
    assert run_of(row | {"layout": layout}).step().time_s == pytest.approx(published_s, rel=TOLERANCE)
