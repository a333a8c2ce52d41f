"""Memory, traffic and FLOPs of whole steps, against published formulas and reported failures."""

import json

import pytest

import planner
from planner.workflows.measurements.runs import run_of

GIB = 2**30
LLAMA_8B, LLAMA_70B = 8_030_261_248, 70_553_706_496


def estimate(model, layout, cluster="dgx-h100", **keys):
    return planner.estimate(model, cluster, layout=layout, **keys)


def state_gib(stage):
    return sum(stage.memory_gib[kind] for kind in ("weights", "gradients", "optimizer"))


def bytes_of(plan, traffic, op):
    return sum(each.bytes * each.calls for each in plan.collectives if (each.traffic, each.op) == (traffic, op))


@pytest.mark.parametrize(("zero", "per_parameter"), [(0, 18), (1, 6 + 12 / 8)])
def test_megatron_keeps_the_bytes_that_its_distributed_optimizer_documents(zero, per_parameter):
    plan = estimate("llama-3.1-8b", {"zero": zero}, target="megatron")
    assert state_gib(plan.stages[0]) == pytest.approx(per_parameter * LLAMA_8B / GIB, rel=1e-6)


@pytest.mark.parametrize(
    ("layout", "per_element"),
    [
        ({"tp": 8, "sequence_parallel": False}, 10 + 24 / 8 + 5 * 96 * 2048 / (12288 * 8)),
        ({"tp": 8, "sequence_parallel": True}, (34 + 5 * 96 * 2048 / 12288) / 8),
        ({"tp": 8, "sequence_parallel": False, "recompute": "full"}, 2),
    ],
)
def test_activations_follow_korthikanti_et_al(layout, per_element):
    """Table 2 of arXiv 2205.05198, in bytes per token and unit of width. The first stage holds all 96 layers' worth."""
    config = planner.load_model("gpt3-175b").config | {"attn_pdrop": 0.1, "resid_pdrop": 0.1}
    job = {"seq_len": 2048, "global_batch": 64, "precision": "fp16", "attention": "unfused"}
    cluster = {"device": "a100-sxm-80gb", "nodes": 8, "devices_per_node": 8}
    row = {"model": config, "cluster": cluster, "job": job | {"framework": "megatron", "year": 2022}}
    held_bytes = run_of(row | {"layout": layout | {"pp": 8}}).step().stages[0].memory_bytes["activations"]
    assert held_bytes == pytest.approx(96 * 2048 * 12288 * per_element, rel=0.05)  # the embedding's dropout is extra


def test_mfu_counts_six_flops_a_weight_and_half_the_attention():
    plan = estimate("llama-3.1-8b", {"zero": 1, "recompute": "full"}, seq_len=8192, global_batch=8)
    matmuls = LLAMA_8B - 128256 * 4096 - 65 * 4096
    per_token = 6 * matmuls + 32 * 6 * 8192 * 4096
    assert plan.prediction.mfu == pytest.approx(per_token * plan.prediction.tokens_per_s / (8 * 989e12), rel=1e-6)


def test_zero_3_moves_three_times_the_model():
    plan = estimate("llama-3.1-8b", {"zero": 3}, target="deepspeed", global_batch=8)
    assert bytes_of(plan, "weights", "all_gather") == pytest.approx(2 * 2 * LLAMA_8B, rel=1e-4)
    assert bytes_of(plan, "gradients", "reduce_scatter") == pytest.approx(2 * LLAMA_8B, rel=1e-4)


def test_tensor_parallelism_sums_four_activations_a_block():
    plan = estimate("llama-3.1-8b", {"tp": 8, "sequence_parallel": False}, seq_len=4096, global_batch=1)
    assert bytes_of(plan, "tensor", "all_reduce") == pytest.approx((4 * 32 + 2) * 4096 * 4096 * 2, rel=1e-3)


def test_experts_exchange_each_routed_token_four_times():
    keys = {"seq_len": 4096, "global_batch": 8, "router_imbalance": 1.5}
    plan = estimate("mixtral-8x7b", {"ep": 8}, **keys)
    assert bytes_of(plan, "expert", "all_to_all") == pytest.approx(4 * 32 * 1.5 * 2 * 4096 * 4096 * 2, rel=1e-6)


def test_the_causes_add_up_and_the_range_holds_the_step():
    prediction = estimate("llama-3.1-70b", {"tp": 4, "pp": 4, "virtual_stages": 5, "zero": 1}, nodes=8).prediction
    assert sum(prediction.time_s.values()) == pytest.approx(prediction.step_time_s)
    assert prediction.step_time_range_s[0] < prediction.step_time_s < prediction.step_time_range_s[1]
    assert prediction.peak_allocated_gib < prediction.peak_reserved_gib < prediction.peak_memory_gib


def test_a_tied_embedding_stays_on_nvlink_within_one_node():
    plan = estimate("gpt2", {"pp": 4, "tp": 2}, global_batch=8)
    assert {each.link for each in plan.collectives} == {"nvswitch"}


def test_what_was_not_validated_is_named_and_widens_the_range():
    usual, offloaded = (
        estimate("llama-3.1-8b", {"zero": 1, "offload": kind}).prediction for kind in ("none", "optimizer")
    )
    assert (usual.caveats, offloaded.caveats) == ([], ["offload"])
    assert offloaded.step_time_range_s[1] / offloaded.step_time_s > usual.step_time_range_s[1] / usual.step_time_s


def test_packed_documents_attend_only_within_themselves():
    packed = estimate("llama-3.1-8b", {"zero": 1}, seq_len=8192, global_batch=8, mean_document_len=1024)
    short = estimate("llama-3.1-8b", {"zero": 1, "micro_batch": 8}, seq_len=1024, global_batch=64)
    assert packed.prediction.step_time_s == pytest.approx(short.prediction.step_time_s, rel=1e-6)


def test_lora_trains_and_sends_only_its_adapters():
    plan = estimate("llama-3.1-8b", {"zero": 0}, adapter="lora", adapter_rank=16, target="accelerate")
    assert bytes_of(plan, "gradients", "all_reduce") == pytest.approx(4 * 41_943_040, rel=1e-4)  # PEFT's own count


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_configs_dtype_does_not_change_the_weights(dtype, tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(planner.load_model("llama-3.1-70b").config | {"torch_dtype": dtype}))
    plan = estimate(path, {}, target="megatron")
    assert plan.model.parameters == LLAMA_70B
    assert plan.stages[0].memory_gib["weights"] == pytest.approx(131.4, abs=0.05)


def test_offloading_all_state_still_leaves_activations_and_needs_the_host():
    keys = {"devices_per_node": 4, "seq_len": 2048, "global_batch": 40, "target": "deepspeed"}
    prediction = estimate("llama-2-7b", {"zero": 3, "offload": "parameters", "recompute": "full"}, **keys).prediction
    assert 5 < prediction.peak_memory_gib < 25  # about 20 GiB was seen, and 0.49 GB estimated
    assert prediction.host_memory_gib > 16 * 6.7e9 / GIB


def test_an_unfused_loss_holds_about_three_fp32_copies_of_the_logits():
    keys = {"seq_len": 4096, "global_batch": 32, "target": "accelerate"}
    plain, chunked = (
        estimate("qwen2.5-7b", {"zero": 3, "loss": loss}, "dgx-a100", **keys) for loss in ("plain", "chunked")
    )
    copies = (plain.prediction.peak_allocated_gib - chunked.prediction.peak_allocated_gib) / (4096 * 152064 * 4 / GIB)
    assert 2 < copies < 3.6  # less what the chunked loss and the head's gradient hold in its place


def test_unfused_attention_holds_its_scores():
    keys = {"seq_len": 4096, "global_batch": 8, "target": "megatron"}
    unfused = estimate("phi-3-mini", {"zero": 1}, "dgx-a100", attention="unfused", **keys)
    assert not unfused.prediction.fits
    assert unfused.stages[0].memory_gib["activations"] == pytest.approx(126, rel=0.15)
    fused = estimate("phi-3-mini", {"zero": 1}, "dgx-a100", **keys)
    assert fused.prediction.fits
    assert state_gib(fused.stages[0]) == pytest.approx(26.7, abs=0.1)
    assert estimate(
        "phi-3-mini", {"zero": 1, "recompute": "selective"}, "dgx-a100", attention="unfused", **keys
    ).prediction.fits


def test_76_gib_of_tensors_do_not_fit_an_80_gb_device():
    layout = {"pp": 8, "zero": 2, "micro_batch": 4}
    plan = estimate("llama-3.1-70b", layout, nodes=4, seq_len=1024, global_batch=256, target="torchtitan")
    beside_gib = plan.prediction.peak_memory_gib - plan.prediction.peak_allocated_gib
    assert beside_gib >= 4.9  # as reported
    assert 76 + beside_gib > plan.stages[0].capacity_gib


def test_offloaded_activations_and_gathers_share_one_pcie_link():
    layout = {"zero": 3, "offload": "activations", "offload_layers": 31}
    plan = estimate("llama-2-7b", layout, "4xl40s", seq_len=1024, global_batch=4, target="megatron")
    kept = estimate("llama-2-7b", {"zero": 3}, "4xl40s", seq_len=1024, global_batch=4, target="megatron")
    copied_s = 2 * plan.prediction.host_memory_gib / 4 * GIB / (plan.cluster.device.host_gb_s * 1e9)
    assert plan.prediction.step_time_s > kept.prediction.step_time_s + copied_s  # the gathers already fill the link
