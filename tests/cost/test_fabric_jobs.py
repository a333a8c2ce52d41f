import pytest

from planner.workflows.colocate.contention import Phase, SharedTiming, TrafficPattern, slowdowns, staggered


def job(quiet_s, burst_s, demand=1.0, leaf=0):
    return TrafficPattern((Phase(quiet_s, {}), Phase(burst_s, {"leaf": demand})), frozenset({("leaf", leaf)}))


def together(*jobs):
    return slowdowns(jobs, [SharedTiming()] * len(jobs))


def test_bursts_that_coincide_take_twice_as_long():
    assert together(job(3, 1), job(3, 1)) == pytest.approx([5 / 4, 5 / 4])


def test_jobs_on_other_links_or_within_capacity_are_not_slowed():
    assert together(job(3, 1), job(3, 1, leaf=1)) == pytest.approx([1, 1])
    assert together(job(3, 1, 0.5), job(3, 1, 0.5)) == pytest.approx([1, 1])


def test_sharing_is_max_min():
    assert together(job(1e-6, 1, 0.25), job(1e-6, 1)) == pytest.approx([1, 1 / 0.75], rel=1e-3)


@pytest.mark.parametrize("jobs", [[job(3, 1)] * 2, [job(3, 1)] * 4, [job(7, 1), job(3, 1)]])
def test_bursts_that_fit_round_the_circle_are_interleaved(jobs):
    assert max(together(*jobs)) > 1.01
    assert slowdowns(jobs, staggered(jobs)) == pytest.approx([1] * len(jobs), abs=1e-3)


def test_no_shift_beats_the_links_capacity():
    jobs = [job(1, 3)] * 2  # six seconds of traffic for each pair of four-second steps
    assert 1.45 < max(slowdowns(jobs, staggered(jobs))) < min(together(*jobs))


def test_jobs_that_share_nothing_are_not_shifted():
    assert staggered([job(3, 1), job(3, 1, leaf=1)]) == [SharedTiming(), SharedTiming()]
