"""Schedules against the closed forms of their papers, and against counting as they play."""

from collections import Counter
from itertools import product

import pytest

from planner.cost.pipeline.schedules import BACKWARD, FORWARD, Shape, moments, passes
from planner.cost.pipeline.timeline import played_passes, rank_ends_s


def step_s(schedule, stages, rounds, micro_batches, forward=1.0, backward=2.0, deferrable=1.0):
    chunk = (forward / rounds, backward / rounds, deferrable / rounds)
    return max(rank_ends_s(Shape(schedule, stages, rounds, micro_batches), [chunk] * (stages * rounds)))


@pytest.mark.parametrize(
    ("schedule", "stages", "micro_batches"), list(product(["gpipe", "1f1b"], [2, 5, 8], [1, 8, 101]))
)
def test_a_plain_pipeline_idles_for_one_pass_of_every_other_stage(schedule, stages, micro_batches):
    assert step_s(schedule, stages, 1, micro_batches) == pytest.approx(3 * (micro_batches + stages - 1))


@pytest.mark.parametrize(("stages", "rounds", "groups"), list(product([2, 4, 8], [2, 3], [1, 2, 9])))
def test_interleaving_divides_the_bubble_by_the_chunks_of_a_rank(stages, rounds, groups):
    expected_s = 3 * (groups * stages + (stages - 1) / rounds)  # Narayanan et al., arXiv 2104.04473, section 2.2
    assert step_s("interleaved", stages, rounds, groups * stages) == pytest.approx(expected_s)


@pytest.mark.parametrize("stages", [2, 4, 8])
def test_deferring_the_weight_gradients_leaves_a_third_of_the_bubble(stages):
    expected_s = 3 * 4 * stages + (stages - 1) * (1 + 1 - 1) / 2  # (p - 1)(F + B - W), Qi et al., arXiv 2401.10241
    assert step_s("zero-bubble", stages, 2, 4 * stages) == pytest.approx(expected_s)


def test_a_slow_last_stage_sets_the_pace():
    durations = [(1, 2, 0), (1, 2, 0), (2, 4, 0)]
    assert max(rank_ends_s(Shape("1f1b", 3, 1, 50), durations)) == pytest.approx(50 * 6 + 2 * 3)


@pytest.mark.parametrize("shape", [Shape("1f1b", 3, 1, 20), Shape("interleaved", 3, 2, 21), Shape("gpipe", 4, 1, 19)])
def test_playing_three_groups_gives_what_playing_all_gives(shape):
    durations = [(1 + chunk % 3 / 2, 2 + chunk % 3, 0) for chunk in range(shape.stages * shape.rounds)]
    whole_s = max(each.end_s for each in played_passes(shape, durations))
    assert max(rank_ends_s(shape, durations)) == pytest.approx(whole_s)


@pytest.mark.parametrize(
    "shape",
    [Shape("1f1b", 4, 1, 9), Shape("1f1b", 4, 1, 2), Shape("gpipe", 3, 1, 7)]
    + [Shape("interleaved", stages, rounds, stages * 4) for stages, rounds in product([2, 3, 5], [2, 3, 4])],
)
def test_the_moments_hold_the_peak_of_memory(shape):
    for rank in range(shape.stages):
        for sizes in ([5, 1, 2, 3], [1, 7, 1, 1], [1, 1, 1, 9]):
            held, peak = Counter(), 0
            for kind, chunk, _ in passes(shape, rank):
                held[chunk // shape.stages] += (kind == FORWARD) - (kind == BACKWARD)
                peak = max(peak, sum(sizes[turn] * count for turn, count in held.items()))
            assert peak == max(sum(n * sizes[turn] for turn, n in enumerate(each)) for each in moments(shape, rank))
