"""The recommended plan against all of its neighbours, priced with no help from the search."""

import pytest
from neighbours import ALLOWED, best_gain

import planner

JOBS = {
    "a pipeline with few micro-batches": ("llama-3.1-70b", {"nodes": 8, "global_batch": 32, "target": "megatron"}),
    "a strategy for each layer": ("llama-3.2-3b", {"global_batch": 64, "seq_len": 16384, "target": "pytorch"}),
}


@pytest.mark.parametrize("name", JOBS)
def test_no_neighbour_wins(name):
    model, keys = JOBS[name]
    gain, _, count = best_gain(planner.recommend(model, "dgx-a100", **keys))
    assert count > 20
    assert gain <= ALLOWED


def test_more_effort_loses_nothing():
    keys = {"nodes": 4, "target": "megatron", "global_batch": 64}
    usual, longer = (planner.recommend("mixtral-8x7b", "dgx-h100", search_effort=effort, **keys) for effort in (1, 4))
    assert longer.prediction.step_time_s <= usual.prediction.step_time_s * (1 + ALLOWED)
