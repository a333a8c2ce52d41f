import pytest

from planner.cluster.load import cluster_from, load_cluster
from planner.cost.network.span import send_span, span_of

H100 = load_cluster("dgx-h100", nodes=4)


@pytest.mark.parametrize(
    ("axes", "nodes", "local", "link", "nics"),
    [
        (((8, 1),), 1, 8, "nvswitch", 0),
        (((32, 1),), 4, 8, "infiniband", 8),
        (((4, 8),), 4, 1, "infiniband", 1),
        (((16, 2),), 4, 4, "infiniband", 4),
        (((2, 1), (2, 16)), 2, 2, "infiniband", 2),
    ],
)
def test_a_group_gets_the_nics_of_its_own_members(axes, nodes, local, link, nics):
    span = span_of(H100, axes)
    assert (span.nodes, span.local, span.link, span.nics) == (nodes, local, link, nics)


def test_siblings_share_a_nodes_one_nic():
    assert span_of(load_cluster(H100, nics_per_node=1), ((4, 8),)).network_bytes_s == 50e9 / 8


def test_a_group_of_three_straddles_nodes_of_eight():
    assert span_of(load_cluster(H100, nodes=3), ((3, 1),)).crosses_network


def test_an_nvlink_domain_wider_than_a_node_needs_no_network():
    racks = load_cluster("gb200-nvl72", nodes=36)
    assert span_of(racks, ((72, 1),)).link == "nvswitch"
    both = span_of(racks, ((144, 1),))
    assert (both.nodes, both.local, both.nics) == (2, 72, 72)
    assert [send_span(racks, rank, 4).crosses_network for rank in (64, 68, 72)] == [False, True, False]


def test_bridges_join_only_their_own_pair():
    node = load_cluster("4xa100-pcie-80gb", nvlink_domain=2)
    assert [span_of(node, (axis,)).link for axis in ((2, 1), (2, 2), (4, 1))] == ["nvlink", "pcie", "pcie"]


def test_devices_behind_one_pcie_switch_share_its_link():
    node = load_cluster("8xl40s", devices_per_pcie_switch=4)
    assert span_of(node, ((4, 1),)).intra_bytes_s == 4 * span_of(node, ((2, 4),)).intra_bytes_s


def test_the_slowest_link_is_named():
    tree = load_cluster(
        H100, nodes=16, nodes_per_leaf=2, oversubscription=4, nodes_per_pod=4, pod_oversubscription=4,
        nodes_per_site=8, wan_gbps=100,
    )  # fmt: skip
    links = [span_of(tree, ((ranks, 1),)).link for ranks in (8, 16, 32, 64, 128)]
    assert links == ["nvswitch", "infiniband", "leaf uplinks", "core", "wan"]


def test_one_slow_nic_slows_only_the_groups_that_hold_it():
    mixed = cluster_from({"base": "dgx-h100", "groups": [{"nodes": 3}, {"nodes": 1, "nic_gbps": 100}]}, "test")
    assert [span_of(mixed, ((2, 8),), first).network_bytes_s for first in (0, 16)] == [50e9, 12.5e9]


def test_uneven_leaves_are_taken_from_named_switches():
    switches = [{"name": "a", "hosts": "n[1-4]"}, {"name": "b", "hosts": "n[5-6]"}, {"name": "top", "switches": "a,b"}]
    tree = cluster_from({"base": "dgx-h100", "switches": switches, "oversubscription": 8}, "test")
    assert [bool(span_of(tree, ((ranks, 1),)).tiers) for ranks in (16, 24, 48)] == [False, True, True]


def test_a_million_devices_have_the_spans_of_a_few():
    keys = {"nodes_per_leaf": 16, "oversubscription": 2, "nodes_per_pod": 256, "pod_oversubscription": 4}
    small, large = (load_cluster(H100, nodes=nodes, **keys) for nodes in (512, 2**17))
    assert span_of(large, ((512, 8),)) == span_of(small, ((512, 8),))
