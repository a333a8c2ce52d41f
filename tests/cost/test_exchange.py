"""The queue, the merge, the compressors and the servers, against brute force and closed forms."""

from itertools import combinations
from math import log, sqrt

import pytest
from hypothesis import given
from hypothesis import strategies as st

from planner.cluster.load import changed, load_cluster
from planner.cost.data_parallel import bucketing
from planner.cost.data_parallel.tensor_exchange import straggling_s
from planner.search.refine.buckets import caps_text
from planner.workflows.compare.compare import replicas_of
from planner.workflows.inputs.resolve import gather_inputs

TENSORS = st.lists(st.tuples(st.integers(1, 1000), st.integers(0, 300)), min_size=1, max_size=8)


def released(tensors):
    gaps = [gap for _, gap in tensors]
    return [size for size, _ in tensors], [-float(sum(gaps[index + 1 :])) for index in range(len(gaps))]


@given(TENSORS, st.integers(0, 400))
def test_the_merge_is_the_best_of_all_partitions(tensors, latency):
    sizes, ready = released(tensors)

    def finish(ends):
        return bucketing.finish_s(
            [ready[end - 1] for end in ends], [latency + n for n in bucketing.summed(sizes, ends)]
        )

    cuts = (each for count in range(len(sizes)) for each in combinations(range(1, len(sizes)), count))
    best = min(finish([*each, len(sizes)]) for each in cuts)
    ends = bucketing.optimal_ends(sizes, ready, lambda size: latency + size)
    assert best <= finish(ends) <= best + bucketing.SLACK * (latency + sum(sizes)) + 1e-6


@given(TENSORS)
def test_priorities_against_a_link_that_is_played_tick_by_tick(tensors):
    sizes, ready = released(tensors)
    needed = [-each / 2 for each in ready]
    left, done, now = list(sizes), {}, ready[0]
    while any(left):
        waiting = [index for index in range(len(left)) if left[index] and ready[index] <= now]
        now += 1
        if waiting:
            left[waiting[-1]] -= 1
            done[waiting[-1]] = now
    assert bucketing.prioritised_delay_s(ready, sizes, needed) == max(done[i] - needed[i] for i in done)


@given(st.lists(st.integers(1, 2**26), min_size=1, max_size=12))
def test_written_caps_give_back_their_buckets(sizes):
    caps = [float(cap) * 2**20 for cap in caps_text(sizes).split("/")]
    assert bucketing.ends_under(sizes, caps) == list(range(1, len(sizes) + 1))


def replicas(model="gpt2", jitter=None, nodes=8, fabric="roce", **settings):
    cluster = changed(load_cluster("1xa100-sxm-80gb"), nodes=nodes, nics_per_node=1, nic_gbps=10, fabric=fabric)
    return replicas_of(gather_inputs(model, cluster, settings), jitter=jitter)


@pytest.mark.parametrize(("model", "count"), [("gpt2", 148), ("resnet-50", 161), ("llama-2-7b", 291)])
def test_tensors_are_those_of_the_pytorch_model(model, count):
    own = replicas(model)
    assert (len(own.tensors), sum(own.sizes_bytes)) == (count, 4 * own.step.pricing.model.parameters)
    assert own.ready_s == sorted(own.ready_s) and own.ready_s[-1] == 0


@pytest.mark.parametrize(
    ("hosting", "servers", "laps"),
    [("dedicated", 8, 1), ("dedicated", 2, 4), ("colocated", 8, 1.75), ("byteps", 8, 1), ("byteps", 4, 14 / 11)],
)
def test_servers_load_the_busiest_link(hosting, servers, laps):
    assert replicas().network.served(1.25e9, hosting, servers).time_s == pytest.approx(laps, rel=0.03)


def test_incast_costs_tcp_more_as_workers_are_added():
    two, many = (replicas(nodes=n, fabric="tcp").network.served(1.25e9, "dedicated", n).time_s for n in (2, 64))
    assert two == pytest.approx(1 / 0.9 / 0.75, rel=0.01) and many == pytest.approx(1 / 0.9 / 0.632, rel=0.01)


def test_looser_synchronisation_waits_less_for_stragglers():
    own = replicas(jitter=0.1)
    waits_s = [straggling_s(own, sync) for sync in ("synchronous", "ssp", "local-sgd", "diloco", "asp")]
    assert waits_s[0] == pytest.approx(0.1 * sqrt(2 * log(8)) * own.step.phases_s["passes"])
    assert waits_s == sorted(set(waits_s), reverse=True) and waits_s[-1] == 0
