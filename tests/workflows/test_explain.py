import json
from collections import defaultdict
from itertools import pairwise

import pytest

import planner
from planner.plan.store import save_plan
from planner.workflows.explain.link_usage import links_of
from planner.workflows.explain.timeline import activity_of
from planner.workflows.explain.what_if import doublings
from planner.workflows.inputs.resolve import gather_inputs, with_settings
from planner.workflows.planning.estimate import step_of

JOB = {"nodes": 2, "global_batch": 64, "target": "deepspeed"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("explain") / "plan.json"
    save_plan(planner.recommend("gpt2", "dgx-h100", nic_gbps=5, fix={"tp": 1}, **JOB), path)
    return path


def test_each_what_if_is_what_recommend_gives(cli, saved):
    explanation, plan = cli("explain", saved, "--json").json, json.loads(saved.read_text())
    assert (explanation["prediction"], explanation["alternatives"]) == (plan["prediction"], plan["alternatives"])
    assert {each["kind"] for each in explanation["what_if"]} == {"network", "intra_node", "memory", "batch"}
    for each in explanation["what_if"]:
        again = cli("recommend", saved, *(f"--set={key}={value}" for key, value in each["settings"].items()), "--json")
        assert each["prediction"] == again.json["prediction"]
        assert each["speedup"] == pytest.approx(
            each["prediction"]["samples_per_s"] / plan["prediction"]["samples_per_s"]
        )
    assert explanation["what_if"][0]["kind"] in ("network", "batch")  # on NICs of 5 Gb/s
    assert len(explanation["candidates"]) > 1


def test_an_estimate_is_set_against_a_fresh_search(cli, tmp_path):
    plan = planner.estimate("gpt2", "dgx-h100", layout={"zero": 3, "recompute": "full"}, **JOB)
    save_plan(plan, tmp_path / "plan.json")
    out = " ".join(cli("explain", tmp_path / "plan.json").out.split())
    assert "faster; the explained plan loses on" in out
    assert "over the recommended layout" in out


def test_figures_in_the_file_are_not_trusted(cli, saved, tmp_path):
    plan = json.loads(saved.read_text())
    true_s, plan["prediction"]["step_time_s"] = plan["prediction"]["step_time_s"], 1234
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    explanation = cli("explain", tmp_path / "plan.json", "--json").json
    assert explanation["prediction"]["step_time_s"] == true_s
    assert "1234 s" in explanation["notes"][-1]


def test_the_plan_is_not_overwritten(cli, saved):
    before = saved.read_text()
    assert cli("explain", saved, "--trace", saved).status == 2
    assert saved.read_text() == before


def test_the_trace_lasts_one_step(cli, saved, tmp_path):
    assert cli("explain", saved, "--trace", tmp_path / "trace.json").status == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    named = {(each["pid"], each["tid"]) for each in events if each["name"] == "thread_name"}
    slices = [each for each in events if each["ph"] == "X"]
    assert {(each["pid"], each["tid"]) for each in slices} == named
    assert {each["cat"] for each in slices} == {"compute", "communication"}
    step_us = 1e6 * json.loads(saved.read_text())["prediction"]["step_time_s"]
    assert max(each["ts"] + each["dur"] for each in slices) == pytest.approx(step_us, abs=1)


@pytest.mark.parametrize("cluster", ["examples/clusters/mixed.toml", "examples/clusters/two-sites.toml", "16xrtx-4090"])
def test_a_doubling_reaches_every_group_and_changes_nothing_else(cluster):
    inputs = gather_inputs("gpt2", cluster, {})
    before = inputs.cluster
    after = {each.kind: with_settings(inputs, each.settings).cluster for each in doublings(inputs)}
    for rank in (0, before.devices - 1):
        assert after["memory"].device_at(rank).memory_gib == pytest.approx(2 * before.device_at(rank).memory_gib)
        assert (after["network"].group_at(rank) or after["network"]).nic_gbps == 2 * (
            before.group_at(rank) or before
        ).nic_gbps
    assert {(each.fabric, each.host_memory_gib) for each in after.values()} == {(before.fabric, before.host_memory_gib)}


def test_a_ring_sends_twice_the_gradients():
    plan = planner.estimate("gpt2", "dgx-h100", nodes=4, devices_per_node=1, global_batch=4, target="pytorch",
                            layout={"zero": 0, "all_reduce": "ring"})  # fmt: skip
    (link,) = links_of(step_of(plan))
    assert link.tier == "node"
    assert link.sent_bytes == pytest.approx(2 * 3 / 4 * 4 * 124_439_808, rel=0.07)  # LL128's flags take up to 1/16


LAYOUTS = [
    ("megatron", {"pp": 1, "dp": 8, "zero": 1}),
    ("megatron", {"pp": 4, "tp": 2}),
    ("megatron", {"pp": 4, "virtual_stages": 3, "zero": 1}),
    ("torchtitan", {"pp": 4, "schedule": "gpipe"}),
    ("torchtitan", {"pp": 2, "schedule": "zero-bubble"}),
    ("torchtitan", {"pp": 1, "zero": 3}),
]


@pytest.mark.parametrize(("wanted", "most"), [(10_000, 10_000), (1, 600), (1, 1)])
@pytest.mark.parametrize(("target", "layout"), LAYOUTS)
def test_the_timeline_is_a_schedule_of_the_whole_step(target, layout, wanted, most):
    step = step_of(planner.estimate("llama-3.1-8b", "dgx-h100", global_batch=128, target=target, layout=layout))
    activity, streams, passes = activity_of(step, wanted, most), defaultdict(list), {}
    for each in activity.slices:
        streams[each.rank, each.stream].append((each.start_s, each.end_s))
        passes |= {(each.kind, each.chunk, each.micro_batch): each} if each.stream == "compute" else {}
    assert all(
        end_s <= start_s + 1e-9 for own in streams.values() for (_, end_s), (start_s, _) in pairwise(sorted(own))
    )
    assert min(each.start_s for each in activity.slices) == pytest.approx(0, abs=1e-12)
    assert max(each.end_s for each in activity.slices) == pytest.approx(step.time_s)
    forwards = [each for each in activity.slices if each.kind == "forward"]
    assert len(forwards) == (128 // step.layout.dp - activity.folded) * step.layout.chunks
    assert bool(activity.folded) == (wanted == 1)
    for (kind, chunk, micro_batch), each in passes.items() if not activity.folded else ():
        if kind in ("forward", "backward") and (
            feeder := passes.get((kind, chunk + (-1) ** (kind == "forward"), micro_batch))
        ):
            assert feeder.end_s <= each.start_s + 1e-9


def test_fsdp_gathers_in_the_forward_pass_and_reduces_in_the_backward_one():
    plan = planner.estimate("llama-3.1-8b", "dgx-h100", global_batch=16, target="torchtitan", layout={"zero": 2})
    slices = activity_of(step_of(plan), 100).slices
    passes = {each.start_s: each.kind for each in slices if each.stream == "compute"}
    for each, kind in zip(plan.collectives, ("forward", "backward"), strict=True):
        own = [piece for piece in slices if piece.stream == each.traffic]
        assert {passes[piece.start_s] for piece in own} == {kind}
        assert sum(piece.end_s - piece.start_s for piece in own) == pytest.approx(each.time_s, rel=0.05)


@pytest.mark.parametrize(
    "edit",
    [
        lambda plan: plan["alternatives"][0].update(trainer="mine"),
        lambda plan: plan["alternatives"][0]["prediction"].update(step_time_s=0),
        lambda plan: plan["prediction"].update(samples_per_s=0),
    ],
)
def test_edited_figures_are_worked_out_again(cli, tmp_path, edit):
    plan = cli("recommend", "gpt2", "--cluster", "1xrtx-4090", "--target", "accelerate", "--json").json
    edit(plan)
    (path := tmp_path / "plan.json").write_text(json.dumps(plan))
    explanation = cli("explain", path, "--html", tmp_path / "page.html", "--json").json
    assert all(each["trainer"] == "accelerate" for each in explanation["alternatives"])
    assert min(each["prediction"]["step_time_s"] for each in explanation["alternatives"]) > 0
