"""The closed forms against a calculation that follows every flow, with max-min sharing of every link."""

import random
from collections import Counter, defaultdict
from itertools import permutations, product
from statistics import mean

import pytest

from planner.cluster.load import load_cluster
from planner.cost.network.collectives import collective_s
from planner.cost.network.link_load import link_loads
from planner.cost.network.span import send_span, span_of
from planner.cost.network.tiers import ecmp_share

SIZE = 2.0**36  # so large that latency does not count
WIDTH, NIC = 4, 25e9  # devices in a node, and a NIC's bytes per second

FABRICS = {
    "flat": {},
    "shared NICs": {"nics_per_node": 2},
    "4:1": {"nodes_per_leaf": 2, "oversubscription": 4},
    "16:1": {"nodes_per_leaf": 4, "oversubscription": 16},
    "three tiers": {"nodes_per_leaf": 2, "oversubscription": 2, "nodes_per_pod": 4, "pod_oversubscription": 6},
    "two sites": {"nodes_per_site": 4, "wan_gbps": 40},
}


def fabric(nodes=8, **keys):
    return load_cluster("dgx-a100", nodes=nodes, devices_per_node=WIDTH, installed_per_node=WIDTH,
                        **{"nics_per_node": WIDTH} | keys)  # fmt: skip


def route(cluster, source, target):
    """The links from one rank's NIC to another's, with their bytes per second."""
    node_rate = cluster.nics_per_node * NIC
    tiers = [("nic", WIDTH // cluster.nics_per_node, NIC)]
    if nodes := cluster.nodes_per_leaf:
        tiers.append(("leaf", nodes * WIDTH, nodes * node_rate / cluster.oversubscription))
    if nodes := cluster.nodes_per_pod:
        ratio = cluster.oversubscription * cluster.pod_oversubscription
        tiers.append(("pod", nodes * WIDTH, nodes * node_rate / ratio))
    if nodes := cluster.nodes_per_site:
        tiers.append(("site", nodes * WIDTH, cluster.wan_gbps * 1e9 / 8))
    return {
        (name, way, rank // size): rate
        for name, size, rate in tiers
        for way, rank in (("up", source), ("down", target))
        if source // size != target // size
    }


def max_min_rates(routes):
    """Progressive filling: the fullest link fixes the rates of its flows, and the others share what is left."""
    rates, room, users = {}, {}, defaultdict(set)
    for flow, links in routes.items():
        room |= links
        for link in links:
            users[link].add(flow)
    while len(rates) < len(routes):
        level, fullest = min((room[link] / len(flows), link) for link, flows in users.items() if flows)
        for flow in list(users[fullest]):
            rates[flow] = level
            for link in routes[flow]:
                room[link] -= level
                users[link].remove(flow)
    return rates


def finish_s(cluster, flows):
    """When the last of the flows (source, target, bytes) between nodes ends."""
    left = {i: size for i, (source, target, size) in enumerate(flows) if source // WIDTH != target // WIDTH}
    routes, now_s = {i: route(cluster, *flows[i][:2]) for i in left}, 0.0
    while left:
        rates = max_min_rates({i: routes[i] for i in left})
        now_s += (lapse_s := min(left[i] / rates[i] for i in left))
        left = {i: rest for i in left if (rest := left[i] - lapse_s * rates[i]) > 1}
    return now_s


def groups(cluster, size, stride):
    for slab, offset in product(range(0, cluster.devices, size * stride), range(stride)):
        yield range(slab + offset, slab + size * stride, stride)


def ring_flows(cluster, size, stride):
    """A ring leaves each node once, in a channel for each of its members there."""
    for group in groups(cluster, size, stride):
        nodes = [[rank for rank in group if rank // WIDTH == node] for node in sorted({r // WIDTH for r in group})]
        for here, there in zip(nodes, nodes[1:] + nodes[:1], strict=True):
            for source, target in product(here, there):
                yield source, target, SIZE * 2 * (size - 1) / size / len(here) / len(there)


def exchange_flows(cluster, size, stride):
    for group in groups(cluster, size, stride):
        yield from ((source, target, SIZE / size) for source, target in permutations(group, 2))


def closed_s(span, op, algorithm):
    return max((load.busy_s for load in link_loads(span, op, SIZE, algorithm)), default=0)


def shapes(devices):
    pairs = product(range(2, devices + 1), range(1, devices))
    return [(size, stride) for size, stride in pairs if devices % (size * stride) == 0]


OPS = {"all_reduce": ("ring", ring_flows), "all_to_all": ("direct", exchange_flows)}


def test_the_flow_calculation_gives_the_textbook_rates():
    # One flow crosses two links; the first is shared with one flow, and the second, with less room, with two.
    routes = {"long": {"a": 10, "b": 6}, "first": {"a": 10}, "second": {"b": 6}, "third": {"b": 6}}
    assert max_min_rates(routes) == {"long": 2, "second": 2, "third": 2, "first": 8}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("name", FABRICS)
def test_groups_that_line_up_with_the_switches_match_the_flows(name, op):
    cluster, (algorithm, flows) = fabric(**FABRICS[name]), OPS[op]
    for size, stride in shapes(cluster.devices):
        expected_s = finish_s(cluster, list(flows(cluster, size, stride)))
        span = span_of(cluster, ((size, stride),))
        assert closed_s(span, op, algorithm) == pytest.approx(expected_s), (size, stride)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("nodes", "leaf"), [(6, 2), (6, 4), (9, 2), (8, 3), (10, 3)])
def test_groups_that_straddle_switches_stay_near_the_flows(nodes, leaf, op):
    cluster, (algorithm, flows) = fabric(nodes, nodes_per_leaf=leaf, oversubscription=8), OPS[op]
    ratios = {
        (size, stride): closed_s(span_of(cluster, ((size, stride),)), op, algorithm) / expected_s
        for size, stride in shapes(cluster.devices)
        if (expected_s := finish_s(cluster, list(flows(cluster, size, stride))))
    }
    # A ring's few flows are not spread evenly over a node's NICs when its groups have unequal numbers there.
    assert min(ratios.values()) >= (0.85 if op == "all_reduce" else 0.999)
    assert max(ratios.values()) <= 1.001


@pytest.mark.parametrize("name", FABRICS)
def test_pipeline_sends_match_the_flows(name):
    cluster = fabric(**FABRICS[name])
    for stride in (1, 2, 4, 8, 16):
        for first in range(0, cluster.devices - stride, stride):
            flows = [(rank, rank + stride, SIZE) for rank in range(first, first + stride)]
            span = send_span(cluster, first, stride)
            assert closed_s(span, "send_recv", "direct") == pytest.approx(finish_s(cluster, flows)), (first, stride)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("name", FABRICS)
def test_a_collective_takes_the_time_of_its_flows_and_a_little_more(name, op):
    cluster, (algorithm, flows) = fabric(**FABRICS[name]), OPS[op]
    for size, stride in ((32, 1), (8, 4), (2, 16)):
        time_s = collective_s(span_of(cluster, ((size, stride),)), op, SIZE, algorithm)
        assert 1 <= time_s / finish_s(cluster, list(flows(cluster, size, stride))) < 1.15


def test_rail_only_adds_the_forwarding_inside_the_node_to_an_all_to_all():
    tree, rails = (span_of(fabric(topology=kind), ((32, 1),)) for kind in ("fat-tree", "rail-only"))
    forwarded = sum(SIZE / 32 for target in range(32) if target % WIDTH)  # what rank 0 has for other rails
    added_s = collective_s(rails, "all_to_all", SIZE) - collective_s(tree, "all_to_all", SIZE)
    assert 1 < added_s / (forwarded / 300e9) < 1.4  # NVLink's line rate, of which NCCL reaches about 80%


def test_rail_only_costs_a_group_on_one_rail_nothing():
    tree, rails = (span_of(fabric(topology=kind), ((8, 4),)) for kind in ("fat-tree", "rail-only"))
    assert all(collective_s(rails, op, SIZE) == collective_s(tree, op, SIZE) for op in OPS)


@pytest.mark.parametrize(("flows", "links", "blocks"), [(8, 4, 2), (32, 8, 4), (256, 16, 8), (2000, 4, 2)])
def test_ecmp_matches_random_hashing(flows, links, blocks):
    draw = random.Random(0)

    def fullest():
        return max(max(Counter(draw.choices(range(links), k=flows)).values()) for _ in range(blocks))

    assert ecmp_share(flows, links, blocks) == pytest.approx(flows / links / mean(fullest() for _ in range(100)), 0.06)


def test_ecmp_is_slower_than_adaptive_routing_only_across_leaves():
    hashed, spread = (fabric(nodes_per_leaf=2, oversubscription=2, routing=kind) for kind in ("ecmp", "adaptive"))

    def loss(axes):
        return collective_s(span_of(hashed, axes), "all_reduce", SIZE) / collective_s(
            span_of(spread, axes), "all_reduce", SIZE
        )

    assert loss(((8, 1),)) == 1
    assert loss(((8, 4),)) > 1.1
