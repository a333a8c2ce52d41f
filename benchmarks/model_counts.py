"""Checks the config readers against real configs: python benchmarks/model_counts.py FOLDER.

The folder holds NAME.json for each NAME of its expected.json, which gives the exact `parameters`.
"""

import argparse
import json
import sys
from pathlib import Path

from planner import PlannerError, load_model
from planner.model.load import builtin_models


def count(spec: Path | str) -> int | str:
    try:
        return load_model(spec).parameters
    except PlannerError as error:
        return error.message


def is_whole(folder: Path, name: str) -> bool:
    """Whether the folder's config states the built-in's tower. If not, its count is with transformers' default one."""
    stated = json.loads((folder / f"{name}.json").read_text())
    return "vision_config" in stated or "vision_config" not in (load_model(name).config or {})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    expected = {name: row["parameters"] for name, row in json.loads((folder / "expected.json").read_text()).items()}
    cases: list[tuple[Path | str, int]] = [(folder / f"{name}.json", total) for name, total in expected.items()]
    cases += [(name, expected[name]) for name in builtin_models() if name in expected and is_whole(folder, name)]
    wrong = [f"{spec}: {found}, not {total}" for spec, total in cases if (found := count(spec)) != total]
    print(*wrong, f"{len(cases) - len(wrong)} of {len(cases)} counts are exact ({len(expected)} configs)", sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
