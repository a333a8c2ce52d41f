import json
from dataclasses import replace

import pytest

from planner import PlannerError, load_cluster
from planner.cluster.save import save_cluster
from planner.cost.network.collectives import collective_s
from planner.runtime.verify.probe import ProbeReading, Timings
from planner.workflows.measurements.collective_runs import spread_span
from planner.workflows.measurements.probe import described

SIZES = tuple(4.0**power for power in range(6, 15))
CPU = ProbeReading("cpu", 16, 16, 1, 1, (0, 0), True, 0.3, 0.1, 1e10, [])
H100 = ProbeReading("NVIDIA H100 80GB HBM3", 79.2, 2000, 8, 132, (9, 0), True, 600, 50, 2.5e12, [])


def timings(op, ranks, nodes, latency_s, bytes_s):
    return Timings(op, ranks, nodes, SIZES, tuple(latency_s + size / bytes_s for size in SIZES))


@pytest.mark.parametrize(
    "reading",
    [
        replace(
            CPU,
            collectives=[
                timings(op, 2, 2, 2e-4, 1.2e7 * speed)
                for op, speed in {"all_reduce": 1, "all_gather": 2, "reduce_scatter": 1, "send_recv": 1}.items()
            ],
        ),
        replace(H100, collectives=[timings("all_reduce", 8, 1, 3e-5, 2e11), timings("all_reduce", 32, 4, 9e-5, 4e10)]),
    ],
)
def test_the_saved_file_reproduces_each_collective(reading, tmp_path):
    save_cluster(described([reading] * reading.collectives[-1].ranks, "probed", {}).cluster, tmp_path / "probed.toml")
    cluster = load_cluster(tmp_path / "probed.toml")
    for each in reading.collectives:
        span = spread_span(cluster, each.ranks, each.nodes)
        assert collective_s(span, each.op, SIZES[-1]) == pytest.approx(each.times_s[-1], rel=0.1)
        assert each.op != "all_reduce" or collective_s(span, each.op, SIZES[0]) == pytest.approx(
            each.times_s[0], rel=0.2
        )


def test_the_slowest_device_sets_the_rate():
    device = described([H100] * 7 + [replace(H100, half_tflops=400)], "probed", {}).cluster.device
    assert (device.name, device.fp16_tflops * device.matmul_efficiency) == ("h100-sxm", pytest.approx(400, rel=0.01))


def test_a_device_that_is_not_built_in_is_described_by_its_timings():
    device = described(
        [replace(H100, product="Some Card", ranks_per_node=1, capability=(8, 6))], "x", {}
    ).cluster.device
    assert (device.name, device.architecture, device.fp16_tflops * device.matmul_efficiency) == (
        "Some Card",
        "ampere",
        600,
    )


def test_unequal_nodes_are_refused():
    with pytest.raises(PlannerError, match="1 × cpu, 2 × cpu"):
        described([CPU, *[replace(CPU, ranks_per_node=2)] * 2], "probed", {})


def test_a_misspelt_key_is_refused(cli):
    assert "nic_gbps" in cli("cluster", "probe", "--set", "cluster.nic_gpbs=1").err


@pytest.mark.slow
def test_under_torchrun_it_writes_a_file_that_plans(cli, torchrun, tmp_path):
    done = torchrun(2, "-m", "planner", "cluster", "probe", "-o", tmp_path / "here.toml", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["devices_per_node"] == load_cluster(tmp_path / "here.toml").devices == 2
    assert cli("estimate", "gpt2", "--cluster", tmp_path / "here.toml", "--target", "pytorch").status == 0
