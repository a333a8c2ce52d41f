import pytest

from planner.cluster.hostlist import expand

TREE = "nodes_per_leaf=2,oversubscription=4,nics_per_node=1,nic_gbps=200"


@pytest.fixture
def plan(cli, tmp_path):
    def saved(name, nodes=3, cluster="dgx-h100", *more):
        settings = ",".join(f"cluster.{pair}" for pair in TREE.split(","))
        flags = ["--nodes", nodes, "--set", settings, "--seq-len", 4096, "--global-batch", 32 * nodes, *more]
        run = cli("estimate", "llama-3.2-3b", "--cluster", cluster, *flags, "--fix", "zero=1", "-o", tmp_path / name)
        assert run.status == 0, run.err
        return tmp_path / name

    return saved


def test_jobs_that_must_share_a_leaf_are_staggered(cli, plan):
    first, second = cli("colocate", plan("a.json"), plan("b.json"), "--json").json["jobs"]
    assert not set(expand(first["hosts"])) & set(expand(second["hosts"]))
    assert first["shares_with"] == [second["plan"]]
    assert first["shift_s"] != second["shift_s"]
    for job in (first, second):
        assert 0.999 < job["staggered_slowdown"] < job["unstaggered_slowdown"] - 0.01 < 2


def test_spare_nodes_keep_jobs_off_each_others_links(cli, plan):
    answer = cli("colocate", plan("a.json"), plan("b.json"), "--nodes", 8, "--json").json
    assert [job["unstaggered_slowdown"] for job in answer["jobs"]] == pytest.approx([1, 1])
    assert answer["in_order_step_times_s"][0] > answer["jobs"][0]["alone_step_time_s"] * 1.01


def test_a_job_alone_keeps_its_plans_time_and_sends_a_rings_bytes(cli, plan):
    saved = cli("estimate", path := plan("a.json", 4), "--json").json
    (job,) = cli("colocate", path, "--json").json["jobs"]
    assert job["staggered_step_time_s"] == pytest.approx(saved["prediction"]["step_time_s"])
    ring_bytes = sum(each["bytes"] * each["calls"] for each in saved["collectives"]) * 31 / 32
    assert [each["sent_bytes"] for each in job["traffic"]] == pytest.approx([ring_bytes] * 2, rel=0.07)  # LL128's flags


def test_the_view_says_that_no_trainer_staggers(cli, plan):
    assert "No trainer has a flag for staggering" in cli("colocate", plan("a.json"), plan("b.json")).out


def test_refusals(cli, plan):
    h100, a100 = plan("a.json"), plan("b.json", 3, "dgx-a100")
    for arguments, words in (
        ([h100, h100, "--nodes", 5], "need 6 nodes"),
        ([h100, a100], "device differs"),
        ([a100, "--cluster", "dgx-h100"], "planned for a100-sxm-80gb"),
    ):
        run = cli("colocate", *arguments)
        assert run.status == 2
        assert words in run.err
