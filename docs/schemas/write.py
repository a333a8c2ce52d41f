"""Writes the JSON Schemas in this folder: python docs/schemas/write.py"""

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from planner.cluster.spec import Cluster
from planner.model.record import Profile
from planner.plan.document import Plan
from planner.workflows.colocate.colocate import Colocation
from planner.workflows.compare.compare import Comparison
from planner.workflows.explain.explain import Explanation
from planner.workflows.measurements.collectives import Survey
from planner.workflows.sweep.summary import Sweep

RECORDS = {
    "plan": Plan,
    "profile": Profile,
    "cluster": Cluster,
    "explain": Explanation,
    "sweep": Sweep,
    "compare": Comparison,
    "colocate": Colocation,
    "collectives": Survey,
}


def schema_of(name: str) -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | TypeAdapter(RECORDS[name]).json_schema()


if __name__ == "__main__":
    for name in RECORDS:
        path = Path(__file__).with_name(f"{name}.schema.json")
        path.write_text(json.dumps(schema_of(name), indent=1) + "\n", encoding="utf-8")
