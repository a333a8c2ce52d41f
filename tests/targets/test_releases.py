"""A job names its trainer's release, and a saved plan keeps the one that it was made for."""

from pathlib import Path

import pytest

RELEASED = Path(__file__).parents[1] / "released" / "0.1" / "plans"


@pytest.mark.parametrize(
    ("typed", "release"), [(None, "0.21.0"), ("0.16.1", "0.16.1"), ("0.16", "0.16.1"), ("core_v0.21.0", "0.21.0")]
)
def test_a_plan_records_its_release(cli, save, typed, release):
    plan = save("megatron", "zero=1", *(("--set", f"job.trainer_version={typed}") if typed else ()))
    assert plan["job"]["trainer_version"] == release
    assert cli("export", "plan.json", "--json").json["version"] == release


@pytest.mark.parametrize("typed", ["0.19.0", "0.2", "0", "0.3.0"])
def test_an_unknown_release_is_refused_with_the_known_ones(cli, typed):
    done = cli("estimate", "gpt2", "--cluster", "dgx-h100", "--target", "megatron", "--set", f"trainer_version={typed}")
    assert done.status == 2 and "0.21.0 or 0.16.1" in done.err


def test_a_plan_without_the_key_keeps_its_release(cli, tmp_path):
    plan = RELEASED / "megatron.json"
    assert cli("export", plan, "-o", tmp_path, "--json").json["version"] == "0.16.1"
    assert cli("estimate", plan, "--json").json["job"]["trainer_version"] == "0.16.1"
    assert (
        cli("estimate", plan, "--set", "job.trainer_version=0.21", "--json").json["job"]["trainer_version"] == "0.21.0"
    )


def test_another_trainer_starts_from_its_newest_release(cli, save):
    save("megatron", "zero=1,recompute=full,loss=plain", "--set", "job.trainer_version=0.16.1")
    assert cli("estimate", "plan.json", "--target", "deepspeed", "--json").json["job"]["trainer_version"] == "0.20.3"
