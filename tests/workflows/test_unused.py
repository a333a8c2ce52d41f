import pytest

from planner.targets.registry import target_named
from planner.workflows.inputs.resolve import gather_inputs
from planner.workflows.planning.estimate import estimate_plan, step_of
from planner.workflows.planning.network_hints import unused_gains, unused_notes


def step(target, fix, nodes=8, **settings):
    job = {"nodes": nodes, "seq_len": 2048, "global_batch": 64, "target": target, "fix": fix}
    return step_of(estimate_plan(gather_inputs("llama-2-7b", "dgx-a100", job | settings)))


def gains(target, fix, **settings):
    return {each.kind: each for each in unused_gains(step(target, fix, **settings), target_named(target))}


def test_one_node_leaves_nothing_unused():
    assert unused_notes(step("megatron", {"tp": 2}, nodes=1), target_named("megatron")) == []


def test_a_rank_order_is_unused_only_where_the_trainer_lacks_it():
    settings = {"global_batch": 4096, "cluster.nodes_per_site": 4, "cluster.wan_gbps": 10}
    fix = {"pp": 2, "zero": 1}  # with so large a batch, gradients are the lighter load for the WAN
    other = step("megatron", fix | {"rank_order": "tp-cp-pp-dp"}, **settings)
    assert other.time_s < 0.9 * step("megatron", fix, **settings).time_s
    assert "rank_order" not in gains("megatron", fix, **settings)
    assert gains("deepspeed", fix, **settings)["rank_order"].gain > 0.1


def test_sharp_is_unused_where_a_process_wide_switch_cannot_single_out_the_group():
    fix = {"tp": 8, "zero": 3, "shard_size": 2}
    settings = {"nodes": 32, "cluster.nic_gbps": 25}
    assert "in_network" in gains("torchtitan", fix, **settings, **{"cluster.in_network_groups": 256})
    assert "in_network" not in gains("torchtitan", fix, **settings, **{"cluster.in_network_groups": 1})


def test_priority_helps_traffic_that_competes_with_the_gradients():
    slow = step("megatron", {"tp": 16, "zero": 1}, global_batch=4)
    found = {each.kind: each for each in unused_gains(slow, target_named("megatron"))}["priority"]
    assert found.step_time_s == pytest.approx(slow.time_s * (1 - found.gain))
    assert f"{found.gain:.1%} of the step with traffic classes" in unused_notes(slow, target_named("megatron"))[0]
