import json

import pytest

CLUSTER = {"device": "a100-sxm-80gb", "nodes": 2, "devices_per_node": 8, "intra_node": "nvswitch",
           "nics_per_node": 8, "nic_gbps": 200, "fabric": "infiniband"}  # fmt: skip
ROW = {"id": "x", "cluster": CLUSTER, "op": "all_gather", "ranks": 2, "algorithm": "default", "sizes_bytes": [2**33]}


def rows_file(tmp_path, *changes):
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(ROW | each) + "\n" for each in changes))
    return path


def test_bus_bandwidth_follows_nccl_tests(cli):
    (survey,) = cli("collectives", "--cluster", "dgx-h100", "--size", "1GiB", "--json").json["collectives"]
    (row,) = survey["sizes"]
    assert row["default"]["algorithm"] == "nvls"
    for each in row["algorithms"]:
        assert each["bus_gb_s"] == pytest.approx(2**30 / each["time_us"] / 1e3 * 2 * 7 / 8)


def test_the_lead_changes_hands_at_each_crossover(cli):
    flags = ("collectives", "--cluster", "dgx-a100", "--nodes", 8, "--json")
    crossovers = cli(*flags).json["collectives"][0]["default_crossovers"]
    assert len(crossovers) >= 2
    for each in crossovers:
        sizes = [flag for scale in (0.95, 1.05) for flag in ("--size", round(each["size_bytes"] * scale))]
        leaders = [row["default"] for row in cli(*flags, *sizes).json["collectives"][0]["sizes"]]
        assert [f"{one['algorithm']}/{one['protocol']}" for one in leaders] == [each["below"], each["above"]]


def test_every_operation_is_printed(cli):
    assert cli("collectives", "--cluster", "aws-p5", "--nodes", 2, "--op", "all").out.count("NCCL's default") == 6


def test_rows_are_answered_one_by_one(cli, tmp_path):
    path = rows_file(tmp_path, {}, {"id": "y", "op": "gossip"}, {"id": "z", "algorithm": "Tree"}, {"ranks": 3})
    good, *bad = cli("collectives", "--runs", path, "--json").json
    assert good["times_us"] == pytest.approx([2**32 / 25e9 * 1e6], rel=0.1)  # half the buffer through one NIC
    for answer, words in zip(bad, ("line 2: 'gossip'", "line 3: tree cannot run", "line 4: 3 ranks"), strict=True):
        assert words in answer["error"]


def test_a_cluster_replaces_the_rows_hardware(cli, tmp_path):
    (answer,) = cli("collectives", "--runs", rows_file(tmp_path, {}), "--cluster", "dgx-h100", "--json").json
    assert answer["times_us"] == pytest.approx([2**32 / 50e9 * 1e6], rel=0.1)


def test_measured_points_are_printed_beside_the_prediction(cli, tmp_path):
    path = rows_file(tmp_path, {"sizes_bytes": None, "measured": {"points": [[2**33, 1.8e5]]}})
    assert "180 ms" in cli("collectives", "--runs", path).out


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--size", "-1"], "--size"), (["--op", "allreduse"], "all_reduce"), (["--ranks", 9], "9 ranks"),
     (["--stride", 0], "0 apart"), (["--devices-per-node", 1], "One device")],
)  # fmt: skip
def test_bad_flags(cli, flags, words):
    run = cli("collectives", "--cluster", "dgx-h100", *flags)
    assert run.status == 2
    assert words in run.err
