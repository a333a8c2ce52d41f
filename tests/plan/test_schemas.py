import json
import runpy
from pathlib import Path

import jsonschema
import pytest

from planner import load_plan
from planner.plan.store import plan_json

ROOT = Path(__file__).parents[2]
GOLDEN = sorted((ROOT / "tests" / "golden").glob("*.json"))
WRITER = runpy.run_path(str(ROOT / "docs" / "schemas" / "write.py"))


def published(name):
    return json.loads((ROOT / "docs" / "schemas" / f"{name}.schema.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", WRITER["RECORDS"])
def test_the_published_schema_is_current(name):
    """If not, run docs/schemas/write.py."""
    assert published(name) == json.loads(json.dumps(WRITER["schema_of"](name)))


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)
def test_a_saved_plan_matches_the_schema_and_opens_whole(path):
    saved = json.loads(path.read_text(encoding="utf-8"))
    jsonschema.validate(saved, published("plan"))
    reopened = json.loads(plan_json(load_plan(path), path.parent))
    for part in ("model", "job", "layout"):  # keys that are newer than the plan get their defaults
        reopened[part] = {key: reopened[part][key] for key in saved[part]}
    assert reopened == saved
