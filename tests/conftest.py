import gc
import json
import sys
from dataclasses import dataclass

import pytest
from hypothesis import settings

from planner.cli.app import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run `planner` with these arguments, in this process."""

    def run(*arguments):
        monkeypatch.setenv("PLANNER_TRACEBACK", "1")
        monkeypatch.setattr(sys, "argv", ["planner", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        gc.unfreeze()  # a command leaves its objects to the end of the process
        return Run(stop.value.code, *capsys.readouterr())

    return run
