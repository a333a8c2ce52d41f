import json
from pathlib import Path

import jsonschema
import pytest

from planner import load_plan
from planner.cluster.spec import Cluster
from planner.model.record import Profile
from planner.plan.document import Plan
from planner.plan.store import plan_json

ROOT = Path(__file__).parents[2]
GOLDEN = sorted((ROOT / "tests" / "golden").glob("*.json"))


def published(name):
    return json.loads((ROOT / "docs" / "schemas" / f"{name}.schema.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize(("name", "record"), [("plan", Plan), ("profile", Profile), ("cluster", Cluster)])
def test_the_published_schema_is_current(name, record):
    """If not, run docs/schemas/write.py."""
    schema = published(name)
    del schema["$schema"]
    assert schema == json.loads(json.dumps(record.model_json_schema()))


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)
def test_a_saved_plan_matches_the_schema_and_opens_whole(path):
    saved = json.loads(path.read_text(encoding="utf-8"))
    jsonschema.validate(saved, published("plan"))
    reopened = json.loads(plan_json(load_plan(path), path.parent))
    for part in ("model", "job", "layout"):  # keys that are newer than the plan get their defaults
        reopened[part] = {key: reopened[part][key] for key in saved[part]}
    assert reopened == saved
