"""Runs the scorer on the measured data, and fails if a figure is worse than the one that docs/accuracy.md gives.

python benchmarks/accuracy_floor.py FOLDER

FOLDER holds score.py and data/.
"""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

LIMITS = {
    "runs": {
        "answered": (1, 1),
        "time_error": (0, 0.08),
        "in_range": (0.75, 0.90),
        "pick_slowdown": (0, 0.052),
        "false_fit": (0, 0.045),
        "false_oom": (0, 0.015),
        "memory_error": (0, 0.05),
    },
    "collectives": {"answered": (1, 1), "time_error": (0, 0.14)},
}


def main() -> None:
    shared, failed = Path(sys.argv[1]), False
    for kind, limits in LIMITS.items():
        files = sorted((shared / "data" / kind).glob("*.jsonl"))
        command = [sys.executable, str(shared / "score.py"), kind, *map(str, files), "--json"]
        figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["all"]
        for name, (least, most) in limits.items():
            holds = least <= figures[name] <= most
            print(f"{kind:12}{name:15}{figures[name]:7.1%}  {'ok' if holds else 'OUTSIDE'} ({least:.1%} to {most:.1%})")
            failed |= not holds
    sys.exit(failed)


if __name__ == "__main__":
    main()
