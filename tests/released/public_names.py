"""Prints the names that a program may rely on: flags, keys, built-ins, JSON keys and Python signatures."""

import inspect
import json
import shutil
import subprocess
import tempfile
from functools import cached_property
from importlib import import_module
from pathlib import Path

import typer.main
from pydantic import BaseModel

EXAMPLES = Path(__file__).parents[2] / "examples"
JOB = "gpt2 --cluster dgx-a100 --nodes 2 --global-batch 64"
MEASURED = "examples/measurements"
# In order: the later ones read the plans of the earlier.
JSON_COMMANDS = [
    f"recommend {JOB} --tokens 1B --set price_per_device_hour=2 -o plan.json",
    f"estimate {JOB} --target pytorch --allow powersgd --fix compression=powersgd",
    "estimate gpt2 --cluster examples/clusters/oversubscribed.toml --nodes 2 --global-batch 64 -o part.json",
    "estimate --from examples/trainers/megatron_llama.sh --cluster dgx-h100",
    "estimate --runs runs.jsonl",
    "estimate no-such-model --cluster dgx-h100",
    "check plan.json part.json --exact",
    "export plan.json --slurm",
    "explain plan.json",
    "profile gpt2",
    "collectives --cluster dgx-h100 --nodes 2",
    "cluster show examples/clusters/mixed.toml",
    f"cluster import {MEASURED}/topo.txt {MEASURED}/topology.conf",
    f"calibrate {MEASURED}/all_reduce.log {MEASURED}/runs.csv --cluster dgx-h100 --nodes 4",
    f"compare {JOB}",
    "sweep gpt2 --cluster dgx-a100 --global-batch 64 --over nodes=1,2 --tokens 1B --deadline 7d"
    " --set price_per_device_hour=2",
    "colocate part.json part.json",
    "list",
]
TORCH_JSON_COMMANDS = [
    "estimate examples/models/mlp.py:build --cluster 2xrtx-4090 --global-batch 8 --target pytorch -o mlp.json",
    "verify mlp.json",
]
RUN = {
    "model": "gpt2",
    "cluster": "dgx-a100",
    "job": {"global_batch": 64, "framework": "megatron", "year": 2025},
    "layout": {"dp": 8},
    "measured": {"step_time_s": 0.1},
}
# Objects whose keys are data: which of them appear depends on the prices.
TABLES = ("time_s", "causes_s", "settings", "fix", "overrides")


def flags():
    """Each command's flags, and its arguments by position."""

    def of(command, name):
        options = [each for each in command.params if each.param_type_name == "option"]
        arguments = len(command.params) - len(options)
        yield name, [*(f"argument {i}" for i in range(arguments)), *(flag for each in options for flag in each.opts)]
        for word, inner in getattr(command, "commands", {}).items():
            yield from of(inner, f"{name} {word}")

    return dict(of(typer.main.get_command(import_module("planner.cli.app").app), "planner"))


def key_paths(value, path=""):
    """The path of every key in a JSON value, as `stages[].layers[].name`."""
    if isinstance(value, list):
        return {each for item in value for each in key_paths(item, f"{path}[]")}
    if not isinstance(value, dict) or path.rpartition(".")[2] in TABLES:
        return set()
    return {each for key, item in value.items() for each in (f"{path}.{key}", *key_paths(item, f"{path}.{key}"))}


def printed_json(commands):
    """What each command prints under --json, when they run in turn beside a copy of the examples."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(EXAMPLES, Path(folder, "examples"))
        Path(folder, "runs.jsonl").write_text(json.dumps(RUN))
        runs = (subprocess.run(f"planner {each} --json".split(), cwd=folder, capture_output=True) for each in commands)
        return {command: json.loads(run.stdout) for command, run in zip(commands, runs, strict=True)}


def json_keys(commands):
    return {command: sorted(key_paths(printed)) for command, printed in printed_json(commands).items()}


def listed_names(listed):
    """The built-in names and the keys in the JSON of `planner list`."""
    return {kind: [row["name"] for row in rows] for kind, rows in listed.items()}


def parameters(function):
    """The name, kind and default of each parameter."""
    return [
        {
            "name": each.name,
            "kind": each.kind.name,
            "default": None if each.default is each.empty else repr(each.default),
        }
        for each in inspect.signature(function).parameters.values()
    ]


def signatures(module_name):
    """The parameters of a module's public functions and classes, and of those classes' own public members."""
    module, found = import_module(module_name), {}
    for name in module.__all__:
        public = getattr(module, name)
        # A record's signature is `**data` until pydantic first builds it. The saved plans hold its fields.
        is_record = inspect.isclass(public) and issubclass(public, BaseModel)
        found[name] = parameters(public.__init__)[1:] if is_record else parameters(public)
        for member, value in vars(public).items() if inspect.isclass(public) else ():
            if not member.startswith("_") and inspect.isfunction(value):
                found[f"{name}.{member}"] = parameters(value)
            elif not member.startswith("_") and isinstance(value, property | cached_property):
                found[f"{name}.{member}"] = []
    return found


if __name__ == "__main__":
    names = {
        "flags": flags(),
        "listed": listed_names(printed_json(["list"])["list"]),
        "json": json_keys(JSON_COMMANDS),
        "torch_json": json_keys(TORCH_JSON_COMMANDS),
        "python": {module: signatures(module) for module in ("planner", "planner.runtime")},
    }
    print(json.dumps(names, indent=1))
