import pytest
from hypothesis import given
from hypothesis import strategies as st

from planner.errors import PlannerError
from planner.plan.keys import LAYOUT_KEYS, count_of, pinned
from planner.plan.layout import MEANINGS
from planner.plan.split import balanced_blocks


@pytest.mark.parametrize(
    ("typed", "base", "count"),
    [
        ("8k", 1024, 8192),
        ("4M", 1024, 4194304),
        ("2T", 1000, 2 * 10**12),
        ("1.5e9", 1000, 15 * 10**8),
        ("4,096", 1024, 4096),
    ],
)
def test_counts_as_people_type_them(typed, base, count):
    assert count_of(typed, "it", base) == count


@pytest.mark.parametrize("typed", ["0", "-8", "nan", "inf", "1.5", "", "8x", "1e999"])
def test_what_is_no_count_is_refused(typed):
    with pytest.raises(PlannerError, match="whole number"):
        count_of(typed, "it", 1024)


def test_pins_ignore_case_and_take_lists():
    assert pinned({"Layout.Micro-Batch": "[1, 2]", "TP": "8", "recompute": "FULL"}) == {
        "tp": 8,
        "micro_batch": [1, 2],
        "recompute": "full",
    }


def test_every_layout_key_is_explained():
    assert set(MEANINGS) == set(LAYOUT_KEYS)


@given(st.integers(1, 200), st.integers(1, 16), st.integers(1, 8))
def test_balanced_blocks_differ_by_one_between_chunks_and_between_ranks(blocks, stages, virtual_stages):
    counts = balanced_blocks(blocks, stages * virtual_stages)
    ranks = [sum(counts[rank::stages]) for rank in range(stages)]
    assert sum(counts) == blocks
    assert max(counts) - min(counts) <= 1
    assert max(ranks) - min(ranks) <= 1


def test_every_listed_key_is_described(cli):
    keys = {row["name"]: row for row in cli("list", "keys", "--json").json["keys"]}
    assert all(row["meaning"] for row in keys.values())
    assert {"cluster.device.memory_gib", "cluster.calibration.host_scale"} <= set(keys)
    assert keys["cluster.host_memory_gib"]["default"] is None  # it is guessed from the devices
