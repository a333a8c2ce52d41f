import json
from pathlib import Path

import pytest

from planner.cluster.builtin import builtin_clusters, instances
from planner.cluster.load import (
    assumptions,
    builtin_devices,
    changed,
    cluster_from,
    load_cluster,
    load_device,
    non_blocking,
    without_group,
)
from planner.cluster.save import save_cluster
from planner.cluster.topology import levels
from planner.errors import PlannerError

EXAMPLES = Path(__file__).parents[2] / "examples" / "clusters"


def h100(**keys):
    return cluster_from({"device": "h100-sxm"} | keys, "my.toml")


def leaf(name, hosts):
    return {"name": name, "hosts": hosts}


def spine(name, switches):
    return {"name": name, "switches": switches}


def test_every_built_in_cluster_loads_with_nothing_guessed():
    assert {"dgx-a100", "dgx-h100", "dgx-b200", "gb200-nvl72", "aws-p4d", "aws-p5"} <= set(builtin_clusters())
    assert [name for name in (*builtin_clusters(), *instances()) if assumptions(load_cluster(name, nodes=36))] == []


@pytest.mark.parametrize(
    ("typed", "device", "count"),
    [
        ("g5.12xlarge", "a10g", 4),
        ("ml.p4d.24xlarge", "a100-sxm-40gb", 8),
        ("Standard_ND96isr_H100_v5", "h100-sxm", 8),
        ("a3-ultragpu-8g", "h200-sxm", 8),
        ("BM.GPU.MI300X.8", "mi300x", 8),
        ("2xA6000", "rtx-a6000", 2),
    ],
)
def test_names_as_clouds_and_labs_give_them(typed, device, count):
    cluster = load_cluster(typed)
    assert (cluster.device.name, cluster.devices) == (device, count)


def test_a_device_of_ones_own_stays_so_when_its_name_becomes_built_in(tmp_path):
    table = {"architecture": "hopper", "sms": 78, "fp32_tflops": 40, "fp16_tflops": 140, "memory_tb_s": 4}
    cluster = cluster_from({"device": table | {"name": "h20", "memory_gib": 96}}, "lab.toml")
    assert (cluster.device.matmul_efficiency, cluster.device.fp8_tflops, cluster.intra_node) == (0.75, None, "pcie")
    save_cluster(cluster, tmp_path / "lab.toml")
    assert load_cluster(tmp_path / "lab.toml").device == cluster.device


def test_every_built_in_device_loads_under_its_name():
    assert [load_device(name.upper()).name for name in builtin_devices()] == builtin_devices()


@pytest.mark.parametrize(
    ("typed", "name"), [("H100", "h100-sxm"), ("NVIDIA RTX 4090", "rtx-4090"), ("rtx4090", "rtx-4090")]
)
def test_short_device_names(typed, name):
    assert load_device(typed).name == name


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("nic_gbps", "400 Gb/s", 400),
        ("nic_gbps", "50 GB/s", 400),
        ("nic_gbps", "100GbE", 100),
        ("nic_gbps", "3.2 Tbps", 3200),
        ("nic_gbps", "1,000 Mb/s", 1),
        ("intra_node_gb_s", "900 GB/s bidirectional", 450),
        ("intra_node_gb_s", "800 Gb/s", 100),
        ("host_memory_gib", "2 TB", 2048),
        ("host_memory_gib", "512GiB", 512),
        ("wan_latency_ms", "500 us", 0.5),
        ("fabric", "InfiniBand", "infiniband"),
        ("topology", "Rail optimized", "rail-optimised"),
        ("nodes", "1,024", 1024),
    ],
)
def test_values_as_people_write_them(key, typed, value):
    assert getattr(h100(**{key: typed}), key) == value


def test_a_count_and_a_device_assumes_the_slower_link_and_says_so():
    cluster = load_cluster("4xRTX-4090")
    assert (cluster.nodes, cluster.devices_per_node, cluster.intra_node) == (1, 4, "pcie")
    assert "Assumed pcie" in assumptions(cluster)[0]


def test_a_guessed_network_is_mentioned_once_it_matters():
    assert "nic_gbps" not in " ".join(assumptions(h100()))
    assert "cluster.nic_gbps=100" in " ".join(assumptions(changed(h100(), nodes=2)))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"nodes": -1}, "nodes is -1"),
        ({"nodes": True}, "whole number"),
        ({"nic_gbps": float("nan")}, "nic_gbps"),
        ({"nic_gbps": "80 GiB/h"}, "400 Gb/s"),
        ({"nic_gpbs": 400}, "Did you mean 'nic_gbps'"),
        ({"device": "a100"}, "a100-sxm-40gb"),
        ({"device": "h10o-sxm"}, "Did you mean 'h100-sxm'"),
        ({"nodes": 2**17 + 1}, "1,048,576"),
        ({"nodes": 2, "nics_per_node": 0}, "disconnected"),
        ({"nodes": 4, "nodes_per_site": 2}, "sites are disconnected"),
        ({"oversubscription": "4:1"}, "not nodes_per_leaf"),
        ({"nodes_per_leaf": 3, "nodes_per_pod": 8}, "nodes_per_pod (8) is not a multiple of nodes_per_leaf (3)"),
        ({"device": "l40s", "intra_node": "nvswitch"}, "l40s has no such link"),
        ({"nvlink_domain": 12}, "nvlink_domain is 12"),
        ({"fabric": "tcp", "in_network_groups": 4}, "cannot reduce on tcp"),
        ({"nodes": 3, "groups": [{"nodes": 1}, {"nodes": 1}]}, "groups hold 2"),
        ({"switches": [leaf("a", "n1"), leaf("b", "n2")]}, "'a' and 'b' are disconnected"),
        ({"switches": [leaf("a", "n1"), leaf("b", "n1"), spine("s", "a,b")]}, "'n1' is under both 'a' and 'b'"),
        ({"switches": [leaf("a", "n1"), spine("s", "a,c")]}, "lists 'c', which is not defined"),
        ({"switches": [leaf("a", "n1"), spine("s", "a,t"), spine("t", "s")]}, "form a loop"),
        ({"switches": [leaf("a", "n1"), leaf("a", "n2")]}, "'a' is defined twice"),
        ({"switches": [leaf("a", "n1")], "hosts": "n2"}, "Host 'n2' is not in"),
    ],
)
def test_bad_clusters_are_refused_by_name(keys, words):
    with pytest.raises(PlannerError) as refusal:
        h100(**keys)
    assert str(refusal.value).startswith("my.toml")
    assert words in str(refusal.value)


@pytest.mark.parametrize("suffix", [".toml", ".yaml", ".json"])
@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.stem)
def test_a_saved_cluster_reads_back_the_same(example, suffix, tmp_path):
    cluster = changed(load_cluster(example), **{"device.memory_gib": 70, "calibration.network_scale": 1.5})
    save_cluster(cluster, tmp_path / f"saved{suffix}")
    again = load_cluster(tmp_path / f"saved{suffix}")
    assert again.model_dump(exclude={"source"}) == cluster.model_dump(exclude={"source"})


def test_a_measured_rows_block_is_a_cluster_file(tmp_path):
    block = {"device": "t4", "nodes": 1, "devices_per_node": 4, "intra_node": "pcie", "nic_gbps": None, "fabric": None}
    (path := tmp_path / "row.json").write_text(json.dumps(block), encoding="utf-8-sig")
    assert load_cluster(path).devices == 4


def test_using_fewer_devices_keeps_the_nodes_hardware():
    assert load_cluster("dgx-h100", devices_per_node=2).installed == 8


def test_groups_can_be_left_out():
    mixed = load_cluster(EXAMPLES / "mixed.toml")
    assert [mixed.device_at(rank).name for rank in (31, 32)] == ["a100-sxm-80gb", "h100-sxm"]
    assert [group.nodes for group in changed(mixed, nodes=5).groups] == [4, 1]
    new = without_group(mixed, 0)
    assert (new.nodes, new.device_at(0).name) == (4, "h100-sxm")


@pytest.mark.parametrize("name", ["oversubscribed", "two-sites"])
def test_the_non_blocking_twin_has_no_tiers(name):
    cluster = load_cluster(EXAMPLES / f"{name}.toml")
    assert levels(cluster)
    assert not levels(non_blocking(cluster))
