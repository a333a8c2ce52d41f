import json
import shutil

import pytest

from planner.runtime.apply import block, parallel

slow = pytest.mark.slow


def assert_agrees(run, ops):
    """Loss and gradients as in one process, and these collectives with the predicted bytes."""
    result = run.json
    assert run.status == 0, result["failures"]
    trial = result["trial"]
    assert trial["losses"] == pytest.approx(trial["single_process_losses"], rel=1e-5)
    assert trial["gradient_error"] < 1e-4
    for part in (trial, result["rehearsal"]):
        assert {each["op"] for each in part["collectives"]} == set(ops.split())
        assert all(each["bytes"] == pytest.approx(each["predicted_bytes"], rel=0.01) for each in part["collectives"])
    return result


SHARDED = "all_gather reduce_scatter"


@slow
@pytest.mark.parametrize(
    ("ranks", "fix", "ops"),
    [
        (2, "zero=0", "all_reduce"),
        (3, "zero=0,recompute=full", "all_reduce"),
        (2, "zero=3", SHARDED),
        (2, "zero=2,recompute=selective", SHARDED),
        (4, "zero=3,shard_size=2", f"{SHARDED} all_reduce"),
        (2, "tp=2,recompute=full", "all_reduce"),
        (4, "tp=2,zero=0", "all_reduce"),
        (2, "pp=2,split=1/3", "send_recv"),
        (4, "pp=4,schedule=gpipe", "send_recv"),
        (2, "pp=2,schedule=interleaved", "send_recv"),
        (2, "pp=2,schedule=zero-bubble", "send_recv"),
        (2, "pp=2,schedule=zero-bubble,virtual_stages=1", "send_recv"),
        (4, "pp=2,zero=0,rank_order=tp-cp-pp-dp", "send_recv all_reduce"),
        (2, "cp=2,zero=3", f"{SHARDED} send_recv"),
        (8, "tp=2,pp=2,zero=3", f"{SHARDED} all_reduce send_recv"),
    ],
)
def test_a_layout_trains_as_one_process_does(cli, plan_file, ranks, fix, ops):
    result = assert_agrees(cli("verify", plan_file(ranks, fix), "--json"), ops)
    assert (result["trial"]["ranks"], result["trial"]["changes"]) == (ranks, [])
    assert ("no CPU kernel" in str(result["notes"])) == ("cp=" in fix and result["trial"]["backend"] == "gloo")


@slow
@pytest.mark.parametrize(
    ("keys", "ranks", "fix", "ops"),
    [
        ({"tie_word_embeddings": True}, 4, "pp=2,zero=3", f"{SHARDED} send_recv all_reduce"),
        ({"model_type": "qwen3", "head_dim": 16}, 2, "tp=2", "all_reduce"),
        ({"model_type": "gpt_oss", "num_local_experts": 4, "head_dim": 16}, 2, "zero=3,recompute=selective", SHARDED),
        ({"model_type": "bert"}, 2, "tp=2", "all_reduce"),
        ({"model_type": "mixtral", "num_local_experts": 3}, 2, "zero=3", SHARDED),
    ],
)
def test_other_architectures_do_too(cli, plan_file, keys, ranks, fix, ops):
    assert_agrees(cli("verify", plan_file(ranks, fix, **keys), "--json"), ops)


@slow
def test_frozen_blocks_are_gathered_once(cli, plan_file):
    assert_agrees(cli("verify", plan_file(2, "zero=3", "--set", "frozen_layers=2"), "--json"), SHARDED)


@slow
def test_a_model_without_attention_is_split(cli, plan_file, examples):
    assert_agrees(cli("verify", plan_file(2, "tp=2", model=f"{examples}/mlp.py:build"), "--json"), "all_reduce")


@slow
def test_pytorchs_own_encoder_is_pipelined(cli, plan_file, tmp_path):
    stack = "nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 3)"
    code = f"import torch\nfrom torch import nn\ndef build(): return {stack}, torch.randn(1, 8, 16)"
    (tmp_path / "net.py").write_text(code)
    assert_agrees(cli("verify", plan_file(2, "pp=2", model=f"{tmp_path}/net.py:build"), "--json"), "send_recv")


@slow
def test_padded_shards_are_allowed_and_named(cli, plan_file, examples):
    result = cli("verify", plan_file(3, "zero=3", model=f"{examples}/mlp.py:build"), "--json").json
    gathered = result["trial"]["collectives"][0]
    assert gathered["bytes"] > 1.01 * gathered["predicted_bytes"]
    assert (result["passed"], "pads the shards" in result["notes"][0]) == (True, True)


@slow
def test_strategies_may_differ_by_layer(cli, plan_file):
    plan = json.loads((path := plan_file(2, "zero=3")).read_text())
    whole = cli("verify", path, "--json").json["trial"]["collectives"][0]
    plan["layout"]["recompute"] = "mixed"
    for layer, recompute in zip(plan["stages"][0]["layers"][1:], ("full", "selective", "none"), strict=False):
        layer |= {"recompute": recompute, "reshard": False}
    path.write_text(json.dumps(plan))
    mixed = assert_agrees(cli("verify", path, "--json"), SHARDED)["trial"]["collectives"][0]
    assert whole["calls"] - mixed["calls"] == 3 * 2  # three blocks are not gathered again, in two micro-batches


@slow
def test_a_large_plan_is_tried_small_and_rehearsed_whole(cli, plan_file):
    flags = ["--set", "model.num_hidden_layers=4", "--global-batch", 1024]
    result = assert_agrees(cli("verify", plan_file(256, "zero=3", *flags, model="llama-3.1-8b"), "--json"), SHARDED)
    rehearsal = result["rehearsal"]
    assert (result["trial"]["ranks"], rehearsal["ranks"]) == (2, 256)
    assert "narrow copy" in str(result["trial"]["changes"])
    assert rehearsal["peak_allocated_gib"] > 3 * 4096 * 128_256 * 4 / 2**30  # the loss holds three fp32 logits
    assert rehearsal["peak_allocated_gib"] == pytest.approx(rehearsal["predicted_peak_allocated_gib"], rel=0.3)


@slow
def test_a_stage_is_rehearsed_without_the_others_weights(cli, plan_file):
    plan = plan_file(4, "pp=4,zero=0", "--precision", "fp32", hidden_size=4096, intermediate_size=16384)
    rehearsal = cli("verify", plan, "--json").json["rehearsal"]
    block_gib = (3 * 4096 * 16384 + 3 * 4096**2) * 4 / 2**30
    assert 4 * block_gib < rehearsal["peak_allocated_gib"] < 5 * block_gib  # weights, gradients and two moments


def test_a_factorys_plan_is_verified_from_another_folder(cli, plan_file, examples, monkeypatch, tmp_path):
    shutil.copy(examples / "mlp.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    path = plan_file(2, "tp=1,pp=2,split=3/1", model="mlp.py:build")
    monkeypatch.chdir(examples.parent)
    assert_agrees(cli("verify", path, "--json"), "send_recv")
    (tmp_path / "mlp.py").write_text((examples / "mlp.py").read_text().replace("depth=4", "depth=12"))
    assert "now builds" in cli("verify", path).err


def test_a_wrong_gradient_fails(cli, plan_file, examples, monkeypatch):
    def doubled(self):
        dict(self.named_parameters())["head.bias"].grad.mul_(2)

    monkeypatch.setattr(parallel.Parallel, "_finish_gradients", doubled)
    run = cli("verify", plan_file(2, "zero=0", model=f"{examples}/mlp.py:build"))
    assert run.status == 1
    assert "The gradient of head.bias differs" in run.out


@slow
def test_unpredicted_traffic_fails(cli, plan_file, examples, monkeypatch):
    shard = block.shard
    monkeypatch.setattr(block, "shard", lambda *args, is_root, **_: shard(*args, reshard=True, is_root=is_root))
    result = cli("verify", plan_file(2, "zero=2", model=f"{examples}/mlp.py:build"), "--json").json
    assert not result["passed"]
    assert [each["op"] for each in result["trial"]["collectives"] if not each["passed"]] == ["all_gather"]


@slow
def test_unpredicted_memory_fails(cli, plan_file, monkeypatch):
    monkeypatch.setattr(block, "recompute", lambda *_: None)
    run = cli("verify", plan_file(1, "recompute=full,micro_batch=4", max_position_embeddings=4096, hidden_size=4096))
    assert run.status == 1
    assert "Tensors take" in run.out


def test_a_ranks_error_is_the_report(cli, plan_file, examples, monkeypatch):
    monkeypatch.setattr(parallel.Parallel, "step", lambda *_: [][0])
    run = cli("verify", plan_file(2, "zero=0", model=f"{examples}/mlp.py:build"), "--json")
    assert run.status == 1
    assert "failed with IndexError" in run.json["failures"][0]


@slow
def test_under_torchrun_only_the_first_rank_reports(plan_file, examples, torchrun):
    done = torchrun(2, "-m", "planner", "verify", plan_file(2, "zero=3", model=f"{examples}/mlp.py:build"), "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["trial"]["ranks"] == 2


@pytest.mark.parametrize(
    ("flags", "arguments", "named"),
    [
        (["--target", "megatron", "--fix", "zero=1"], [], "--target pytorch"),
        ([], ["--timeout", "0"], "--timeout"),
        ([], ["--timeout", "nan"], "--timeout"),
    ],
)
def test_what_cannot_be_verified_is_refused(cli, plan_file, flags, arguments, named):
    run = cli("verify", plan_file(2, "tp=1", *flags), *arguments)
    assert (run.status, named in run.err) == (2, True)


@pytest.mark.slow
def test_ranks_start_afresh_where_they_cannot_fork(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("planner.runtime.verify.launch.can_fork", lambda: False)
    job = ["gpt2", "--cluster", "2xh100-sxm", "--global-batch", 4, "--target", "pytorch", "--fix", "zero=3"]
    cli("estimate", *job, "-o", tmp_path / "plan.json")
    assert cli("verify", tmp_path / "plan.json", "--json").json["passed"]
