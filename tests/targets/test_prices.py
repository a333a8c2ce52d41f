"""A plan's price is that of the code that its export runs. Expected sizes are worked out from Llama 3.1 8B's."""

import pytest

GIB = 2**30
PARAMETERS, BLOCKS, WIDTH, KV_WIDTH, VOCABULARY, TOKENS = 8_030_261_248, 32, 4096, 1024, 128_256, 4096


@pytest.fixture
def priced(cli):
    def run(target, fix, *more, model="llama-3.1-8b"):
        flags = ("--cluster", "dgx-h100", "--nodes", 1, "--global-batch", 16, "--target", target, "--fix", fix)
        done = cli("estimate", model, *flags, *more, "--json")
        assert done.status == 0, done.err
        return done.json

    return run


def sent_bytes(plan, traffic, op):
    calls = [each for each in plan["collectives"] if (each["traffic"], each["op"]) == (traffic, op)]
    return sum(each["bytes"] * each["calls"] for each in calls)


def held_gib(plan, kind="activations"):
    return plan["stages"][0]["memory_gib"][kind]


def test_megatron_recomputes_no_norm_of_a_dense_block(priced):
    assert held_gib(priced("megatron", "zero=1,recompute=selective")) == held_gib(priced("megatron", "zero=1"))


def test_megatrons_fused_loss_keeps_what_the_plain_one_does(priced):
    fused, plain = (priced("megatron", f"zero=1,loss={loss}")["prediction"] for loss in ("fused", "plain"))
    assert fused["peak_memory_gib"] == plain["peak_memory_gib"] and fused["step_time_s"] < plain["step_time_s"]


def test_deepspeed_all_reduces_at_zero_1(priced):
    assert sent_bytes(priced("deepspeed", "zero=1"), "gradients", "all_reduce") == pytest.approx(2 * PARAMETERS)


@pytest.mark.parametrize("target", ["megatron", "torchtitan"])
def test_fp8_weights_are_gathered_in_16_bits(priced, target):
    narrow, wide = (priced(target, "zero=3,loss=plain", "--precision", each) for each in ("fp8", "bf16"))
    assert sent_bytes(narrow, "weights", "all_gather") == sent_bytes(wide, "weights", "all_gather")


@pytest.mark.parametrize(("release", "reductions"), [("0.3.0", 2), ("0.4.0", 1)])
def test_torchtitan_replicates_with_fsdp(priced, release, reductions):
    copies, shards = (priced("torchtitan", f"zero={zero}", "--set", f"trainer_version={release}") for zero in (0, 2))
    assert held_gib(copies) == held_gib(shards)
    assert sent_bytes(copies, "gradients", "all_reduce") == pytest.approx(reductions * 4 * PARAMETERS)


def test_torchtitan_gathers_and_keeps_the_whole_context(priced):
    split, whole = priced("torchtitan", "cp=8,zero=3"), priced("torchtitan", "zero=3", "--seq-len", TOKENS // 8)
    keys_and_values = BLOCKS * TOKENS * 2 * KV_WIDTH * 2
    assert sent_bytes(split, "context", "all_gather") == 16 * keys_and_values
    assert held_gib(split) - held_gib(whole) == pytest.approx(7 / 8 * keys_and_values / GIB)


def test_accelerate_reduces_fp32_gradients_beside_tp(priced):
    plan = priced("accelerate", "tp=2,zero=3,micro_batch=4")
    ends = 2 * VOCABULARY * WIDTH  # which it does not split
    assert sent_bytes(plan, "gradients", "reduce_scatter") == pytest.approx(4 * (PARAMETERS + ends) / 2, rel=1e-4)


def test_megatrons_fsdp_queues_whole_gradients(priced):
    old, new = (priced("megatron", "zero=2", "--set", f"trainer_version={each}") for each in ("0.16.1", "0.21.0"))
    block = (PARAMETERS - 2 * VOCABULARY * WIDTH) / BLOCKS
    more_gib = old["prediction"]["peak_allocated_gib"] - new["prediction"]["peak_allocated_gib"]
    assert more_gib == pytest.approx(4 * (1e9 - 2 * block) / GIB, rel=1e-4)


def test_tensor_overlap_gains_nothing_with_latent_attention(priced):
    on, off = (priced("megatron", f"tp=2,zero=1,overlap_tp={each}", model="deepseek-v3") for each in ("true", "false"))
    assert on["prediction"]["step_time_s"] == off["prediction"]["step_time_s"]


@pytest.mark.parametrize(("cluster", "gains"), [("dgx-h100", False), ("dgx-b200", True)])
def test_tp_runs_beside_megatrons_fsdp_but_overlaps_only_on_blackwell(priced, cluster, gains):
    on, off = (priced("megatron", f"tp=2,zero=3,overlap_tp={each}", "--cluster", cluster) for each in ("true", "false"))
    assert (on["prediction"]["step_time_s"] < off["prediction"]["step_time_s"]) == gains
