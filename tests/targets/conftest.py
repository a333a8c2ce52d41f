import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def seeded():
    """The plans and the recording torchrun of the checks in the trainers' own environments."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "trainers" / "seeded.py")))


@pytest.fixture
def save(cli, tmp_path, monkeypatch):
    """Save an estimate as plan.json in a scratch folder, which becomes the current one."""
    monkeypatch.chdir(tmp_path)

    def run(target, fix, *more, model="llama-3.1-8b", nodes=1):
        flags = ("--cluster", "dgx-h100", "--nodes", nodes, "--target", target, "--fix", fix, "-o", "plan.json")
        done = cli("estimate", model, *flags, *more, "--json")
        assert done.status == 0, done.err
        return done.json

    return run


@pytest.fixture
def exported(cli, seeded):
    """Export plan.json, and fill in the settings."""

    def run(*flags, folder="out", **settings):
        done = cli("export", "plan.json", "-o", folder, *flags)
        assert done.status == 0, done.err
        seeded.fill_settings(Path(folder), seeded.SETTINGS | settings)
        return Path(folder).resolve()

    return run
