"""What the search does with a fabric, on small jobs whose right answer is plain."""

import planner
from planner.cluster.load import cluster_from


def recommend(fix=(), batch=64, **keys):
    cluster = cluster_from({"base": "dgx-a100"} | keys, "test")
    fix = {"cp": 1, "virtual_stages": 1, "micro_batch": 1, "offload": "none"} | dict(fix)
    return planner.recommend("llama-2-7b", cluster, target="megatron", seq_len=2048, global_batch=batch, fix=fix, top=0)


def test_only_activations_cross_a_slow_wan():
    plan = recommend(nodes=2, nodes_per_site=1, wan_gbps=10)
    assert {each.traffic for each in plan.collectives if each.link == "wan"} == {"pipeline"}
    assert plan.search.separate_step_time_s > 2 * plan.prediction.step_time_s


def test_switches_reduce_only_if_they_have_room_for_every_group():
    fix = {"tp": 8, "pp": 1, "zero": 0}  # eight gradient rings
    roomy, tight = (recommend(fix, nodes=8, nic_gbps=25, in_network_groups=groups) for groups in (8, 4))
    assert "in-network" in {each.algorithm for each in roomy.collectives}
    assert tight.layout.in_network == "none"
    assert roomy.prediction.step_time_s < tight.prediction.step_time_s


def test_faster_devices_get_more_layers():
    plan = recommend({"pp": 2, "tp": 2}, 256, groups=[{"nodes": 1}, {"nodes": 1, "device": "h100-sxm"}])
    old, new = (sum(layer.role == "block" for layer in stage.layers) for stage in plan.stages)
    assert [stage.device for stage in plan.stages] == ["a100-sxm-80gb", "h100-sxm"]
    assert 1.5 < new / old < 3.5  # the peaks are as 3.2 to 1


def test_a_node_with_a_broken_nic_is_better_left_out():
    plan = recommend(groups=[{"nodes": 1}, {"name": "slow", "nodes": 1, "nics_per_node": 1, "nic_gbps": 0.1}])
    assert "Without the nodes of group" in plan.advice[0].text
    assert plan.advice[0].samples_per_s > plan.prediction.samples_per_s
