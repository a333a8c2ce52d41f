import random
from statistics import fmean

import pytest

from planner.cluster.load import load_cluster
from planner.cost.goodput import Hazard, checkpoint_steps, price_per_hour, run_s


def lived_s(step_s, steps, every, hazard, dice):
    """One run, failure by failure."""
    clock_s, saved, restarting = 0.0, 0, False
    while saved < steps:
        stretch = min(every, steps - saved)
        needed_s = hazard.restart_s if restarting else stretch * step_s + hazard.checkpoint_s
        lasts_s = dice.expovariate(hazard.failures_per_s)
        clock_s += min(lasts_s, needed_s)
        saved += stretch * (lasts_s >= needed_s and not restarting)
        restarting = lasts_s < needed_s
    return clock_s


@pytest.mark.parametrize("between_failures_s", [600, 3600, 50_000])
def test_the_expected_time_is_the_mean_of_simulated_runs(between_failures_s):
    hazard, dice = Hazard(1 / between_failures_s, 60, 300), random.Random(0)
    mean_s = fmean(lived_s(10, 1013, 40, hazard, dice) for _ in range(1000))
    assert run_s(10, 1013, 40, hazard) == pytest.approx(mean_s, rel=0.015)


@pytest.mark.parametrize("between_failures_s", [100, 3600, 1e6])
def test_no_other_interval_is_noticeably_better(between_failures_s):
    hazard = Hazard(1 / between_failures_s, 30, 300)
    best_s = min(run_s(5, 100_000, every, hazard) for every in range(1, 4000))
    assert run_s(5, 100_000, checkpoint_steps(5, 100_000, hazard), hazard) <= 1.005 * best_s


def test_without_failures_only_the_last_checkpoint_is_saved():
    hazard = Hazard(0, 30, 300)
    assert run_s(2, 1000, checkpoint_steps(2, 1000, hazard), hazard) == 2030


def test_a_group_has_its_own_price_or_the_clusters():
    mixed = load_cluster("examples/clusters/mixed.toml", **{"groups.1.price_per_device_hour": 3})
    assert price_per_hour(mixed) is None
    assert price_per_hour(load_cluster(mixed, price_per_device_hour=1)) == 32 * 1 + 32 * 3


RUN = ("estimate", "gpt2", "--cluster", "dgx-h100", "--global-batch", 1000, "--seq-len", 1000, "--tokens", "2B")


def test_tokens_give_days_and_cost(cli):
    flags = (*RUN, "--set", "price_per_device_hour=3,failures_per_device_year=0,checkpoint_s=0")
    plan = cli(*flags, "--json").json
    hours = 2000 * plan["prediction"]["step_time_s"] / 3600
    budget = plan["budget"]
    assert (budget["steps"], budget["days"], budget["cost"]) == pytest.approx((2000, hours / 24, hours * 8 * 3))
    assert budget["cost_range"][0] < budget["cost"] < budget["cost_range"][1]
    assert "for 2,000 steps" in cli(*flags).out


def test_a_run_that_cannot_end_is_refused(cli):
    run = cli(*RUN, "--set", "failures_per_device_year=10000,restart_s=100000", "--json")
    assert (run.status, run.json["error"]["code"]) == (2, "endless_run")
