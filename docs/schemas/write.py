"""Writes the JSON Schemas in this folder: python docs/schemas/write.py"""

import json
from pathlib import Path

from planner.cluster.spec import Cluster
from planner.model.record import Profile
from planner.plan.document import Plan

for name, record in (("plan", Plan), ("profile", Profile), ("cluster", Cluster)):
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | record.model_json_schema()
    Path(__file__).with_name(f"{name}.schema.json").write_text(json.dumps(schema, indent=1) + "\n", encoding="utf-8")
