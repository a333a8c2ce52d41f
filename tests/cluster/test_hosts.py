import pytest
from hypothesis import given
from hypothesis import strategies as st

from planner.cluster.hostlist import compress, expand
from planner.cluster.hosts import rank_map, with_hosts
from planner.cluster.load import assumptions, cluster_from, load_cluster
from planner.cluster.topology import host_order, levels
from planner.errors import PlannerError


def fabric(**keys):
    return cluster_from({"base": "dgx-h100", "hosts": "gpu[01-12]"} | keys, "test")


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("gpu[08-10,12],login", ["gpu08", "gpu09", "gpu10", "gpu12", "login"]),
        ("r[1-2]n[0-1]", ["r1n0", "r1n1", "r2n0", "r2n1"]),
        ("a\nb c", ["a", "b", "c"]),
    ],
)
def test_slurms_host_lists(text, hosts):
    assert expand(text) == hosts


@pytest.mark.parametrize("text", ["gpu[3-1]", "gpu[1-", "gpu[]", "a;b", "$(id)", "-x", "n[1-9999999]"])
def test_other_text_is_refused(text):
    with pytest.raises(PlannerError, match="host list"):
        expand(text)


@given(st.lists(st.from_regex(r"[ab][0-9]{0,3}(-ib)?", fullmatch=True), unique=True))
def test_compressing_keeps_names_and_order(hosts):
    assert expand(compress(hosts)) == hosts


def test_hosts_of_one_leaf_become_neighbours_and_the_fullest_leaf_is_first():
    job = with_hosts(fabric(nodes_per_leaf=4, oversubscription=4), "gpu01,gpu09,gpu02,gpu10,gpu11,gpu12")
    assert host_order(job) == ("gpu09", "gpu10", "gpu11", "gpu12", "gpu01", "gpu02")
    assert rank_map(job)[33] == (33, "gpu01", 1, "leaf0")
    assert levels(job)[0].uplink_gbps == 4 * 8 * 400 / 4


def test_hosts_under_one_leaf_cross_no_uplink():
    assert not levels(with_hosts(fabric(nodes_per_leaf=4, oversubscription=4), "gpu[05-08]"))


def test_hosts_keep_their_groups_hardware():
    job = with_hosts(fabric(groups=[{"nodes": 8}, {"nodes": 4, "device": "h200-sxm"}]), "gpu[12,01-02]")
    assert [job.device_at(8 * node).name for node in range(3)] == ["h100-sxm", "h100-sxm", "h200-sxm"]


def test_hosts_keep_their_sites():
    sites = fabric(nodes_per_site=6, wan_gbps=100)
    assert with_hosts(sites, "gpu[05-08]").nodes_per_site == 2
    assert with_hosts(sites, "gpu[07-12]").nodes_per_site is None


def test_an_unknown_host_is_refused_by_name():
    with pytest.raises(PlannerError, match="Host 'gpu13' is not in the cluster's topology"):
        with_hosts(fabric(), "gpu[11-13]")


def test_a_cluster_without_names_takes_any_hosts_and_says_so():
    job = with_hosts(load_cluster("dgx-h100", nodes_per_leaf=2), "x[1-4]")
    assert job.nodes == 4
    assert "in the order given" in assumptions(job)[0]
