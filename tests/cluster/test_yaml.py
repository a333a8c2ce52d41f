"""A cluster file in YAML means what it says."""

import pytest

from planner import PlannerError, load_cluster
from planner.cluster.save import save_cluster
from planner.files import read_document
from planner.yaml_text import to_yaml


@pytest.fixture
def load(tmp_path):
    def from_text(text, name="lab.yaml"):
        (tmp_path / name).write_text(text)
        return load_cluster(tmp_path / name)

    return from_text


def test_numbers_are_decimal(load):
    cluster = load("base: dgx-h100\nnodes: 016\nnodes_per_leaf: 4\noversubscription: 4:1\nnic_gbps: 2e2")
    assert (cluster.nodes, cluster.oversubscription, cluster.nic_gbps) == (16, 4, 200)


@pytest.mark.parametrize("name", ["2024-05-01", "2024-13-45", "no", "1.10", "007", "12:30", "true", "1e3"])
def test_a_name_stays_as_typed(load, name, tmp_path):
    save_cluster(load(f"device: h100-sxm\nname: {name}"), tmp_path / "saved.yaml")
    assert load_cluster(tmp_path / "saved.yaml").name == name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lab.yaml", "base: dgx-h100\nnodes: 16\nnodes: 2"),
        ("lab.yaml", "base: dgx-h100\nnodes: 16\nNodes: 2"),
        ("lab.json", '{"base": "dgx-h100", "nodes": 16, "nodes": 2}'),
    ],
)
def test_a_repeated_key_is_named(load, name, text):
    with pytest.raises(PlannerError, match=r"""duplicate key "nodes"|'nodes' is given twice"""):
        load(text, name)


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_cannot_multiply_without_end(load, form):
    lines = [f"a{level}: &a{level} " + form.format(", ".join([f"*a{level - 1}"] * 9)) for level in range(1, 12)]
    with pytest.raises(PlannerError, match="aliases"):
        load("\n".join(["a0: &a0 {x: 1}", *lines]))


def test_groups_may_share_keys_through_an_alias(load):
    cluster = load("groups:\n- &first {device: h100-sxm, nodes: 2}\n- {<<: *first, nodes: 1}")
    assert [group.nodes for group in cluster.groups] == [2, 1]


def test_a_trainers_yaml_is_written_and_read_as_the_trainer_reads_it(tmp_path):
    assert to_yaml({"mixed_precision": "no", "a": 1e-5}) == "mixed_precision: 'no'\na: 1.0e-05\n"
    (path := tmp_path / "accelerate.yaml").write_text("use_cpu: no")
    assert read_document(path, yaml_version=(1, 1)) == {"use_cpu": False}


def test_a_no_break_space_is_named(load):
    with pytest.raises(PlannerError, match="no-break spaces"):
        load("base:\N{NO-BREAK SPACE}dgx-h100\nnodes: 2")
