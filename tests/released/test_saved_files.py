"""Files saved with a release open whole in this one. Predictions may move; inputs and decisions may not."""

import json
from pathlib import Path

import pytest

from planner import estimate, load_cluster, load_model, load_plan
from planner.files import read_document, to_json
from planner.model.record import profile_of
from planner.plan.store import plan_json

HERE = Path(__file__).parent


def saved(kind):
    paths = sorted(HERE.glob(f"*/{kind}/*"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parts[-3]}/{path.name}")


def lost(old, new, place=""):
    """The places where `new` lacks a key or a value of `old`. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [each for key in old for each in lost(old[key], new.get(key, "absent"), f"{place}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [each for index, item in enumerate(old) for each in lost(item, new[index], f"{place}[{index}]")]
    return [] if old == new else [f"{place}: {old!r:.60} -> {new!r:.60}"]


def test_a_lost_key_or_value_is_seen_and_an_added_key_is_not():
    assert lost({"a": [{"b": 1}], "c": None}, {"a": [{"b": 2, "d": 0}]}) == [".a[0].b: 1 -> 2", ".c: None -> 'absent'"]


@saved("plans")
def test_a_plan_opens_whole(path):
    assert lost(read_document(path), json.loads(plan_json(load_plan(path), path.parent))) == []


@saved("plans")
def test_a_plan_priced_again_keeps_its_inputs_and_its_layout(path):
    old = read_document(path)
    kept = {key: old[key] for key in ("model", "cluster", "job", "overrides", "trainer", "layout")}
    kept["stages"] = [{"device": stage["device"], "layers": stage["layers"]} for stage in old["stages"]]
    assert lost(kept, json.loads(plan_json(estimate(path), path.parent))) == []


@saved("profiles")
def test_a_profile_opens_whole(path):
    old = read_document(path)
    old.pop("source", None)  # it becomes the profile itself
    for layer in old["layers"]:
        for prediction in ("forward_flops", "saved_bytes", "output_bytes"):
            del layer[prediction]
    assert lost(old, json.loads(to_json(profile_of(load_model(path))))) == []


@saved("clusters")
def test_a_cluster_opens_whole(path):
    old = read_document(path)
    for part in (old, *old.get("groups", ())):
        if isinstance(part.get("device"), str):
            part["device"] = {"name": part["device"]}
    assert lost(old, load_cluster(path).model_dump(mode="json")) == []


def test_check_blames_the_planner_for_a_corrected_price(cli, tmp_path):
    plan = read_document(HERE / "0.1/plans/accelerate.json")
    plan["prediction"]["step_time_s"] *= 3
    (path := tmp_path / "plan.json").write_text(json.dumps(plan))
    run = cli("check", path)
    assert run.status == 1
    assert "The planner changed, not your inputs: 0.1.0 made this plan" in run.out


def test_check_does_not_blame_the_planner_for_an_estimate_that_never_won(cli, tmp_path):
    plan = cli("estimate", "gpt2", "--cluster", "1xh100-sxm", "--global-batch", "8", "--json").json
    (path := tmp_path / "plan.json").write_text(json.dumps(plan | {"planner_version": "0.1.0"}))
    assert [each["kind"] for each in cli("check", path, "--json").json["plans"][0]["findings"]] == ["beaten"]
