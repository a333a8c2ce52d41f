"""Every name that a release gave to programs is still there. More may be added."""

import json
import re
import runpy
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PRESENT = runpy.run_path(str(HERE / "public_names.py"))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(params=sorted(HERE.glob("*/names.json")), ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def missing(old, new):
    """For each group of names in `old`, those that `new` lacks."""
    gone = {group: sorted(set(names) - set(new.get(group, ()))) for group, names in old.items()}
    return {group: names for group, names in gone.items() if names}


def without_addresses(signatures):
    """A default that is a function prints with its place in memory."""
    return json.loads(re.sub(r" at 0x\w+", "", json.dumps(signatures)))


def test_commands_and_flags_remain(released):
    assert missing(released["flags"], PRESENT["flags"]()) == {}


def test_built_in_names_and_keys_remain(released, cli):
    assert missing(released["listed"], PRESENT["listed_names"](cli("list", "--json").json)) == {}


@pytest.mark.parametrize("group", ["json", pytest.param("torch_json", marks=pytest.mark.slow)])
def test_json_keys_remain(released, group, cli, tmp_path, monkeypatch):
    shutil.copytree(PRESENT["EXAMPLES"], tmp_path / "examples")
    (tmp_path / "runs.jsonl").write_text(json.dumps(PRESENT["RUN"]))
    monkeypatch.chdir(tmp_path)
    printed = {command: PRESENT["key_paths"](cli(*command.split(), "--json").json) for command in released[group]}
    filled = (".unfilled.TOKENIZER", ".unfilled.TRAIN_STEPS")  # no keys of the format: the plan now supplies them
    promised = {command: [key for key in keys if key not in filled] for command, keys in released[group].items()}
    assert missing(promised, printed) == {}


@pytest.mark.parametrize("module", ["planner", pytest.param("planner.runtime", marks=pytest.mark.slow)])
def test_every_python_call_still_binds_the_same_way(released, module):
    present = without_addresses(PRESENT["signatures"](module))
    for name, old in without_addresses(released["python"][module]).items():
        new = present[name]
        assert [each for each in old if each not in new] == [], name
        by_position = [each for each in old if each["kind"] in POSITIONAL]
        assert new[: len(by_position)] == by_position, name
        added = [each for each in new if each not in old and not each["kind"].startswith("VAR_")]
        assert [each for each in added if each["default"] is None] == [], name
