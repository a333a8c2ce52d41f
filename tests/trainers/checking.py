"""Shared by the checks that run inside a trainer's own environment, where planner is not installed."""

import json
import os
import random
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


def load_case(folder):
    case = SimpleNamespace(**json.loads((folder / "case.json").read_text()), folder=folder)
    case.job, case.layout = SimpleNamespace(**case.job), SimpleNamespace(**case.layout)
    case.devices = case.layout.dp * case.layout.tp * case.layout.pp * case.layout.cp
    return case


@contextmanager
def as_launched(case):
    """The environment that the launcher gave torchrun."""
    before = dict(os.environ)
    os.environ.update(case.environment)
    sys.path.insert(0, case.environment["PYTHONPATH"])
    try:
        yield
    finally:
        sys.path.remove(case.environment["PYTHONPATH"])
        sys.modules.pop("planned", None)
        os.environ.clear()
        os.environ.update(before)


@contextmanager
def fake_world(case):
    """Process groups as one seeded rank of the plan's devices would make them."""
    rank = random.Random(case.folder.name).randrange(case.devices)
    dist.init_process_group("fake", rank=rank, world_size=case.devices, store=FakeStore())
    try:
        yield rank
    finally:
        dist.destroy_process_group()


def planned_groups(layout, rank):
    """The groups of `rank` as a plan prices them: each is a line through the grid of ranks."""
    grid = np.arange(layout.dp * layout.tp * layout.pp * layout.cp)
    if layout.rank_order == "tp-cp-dp-pp":
        stages = grid.reshape(layout.pp, -1)
    else:
        stages = grid.reshape(layout.dp, layout.pp, -1).swapaxes(0, 1).reshape(layout.pp, -1)

    def line(axis, *shape):
        ranks = stages.reshape(layout.pp, *shape)
        place = list(np.argwhere(ranks == rank)[0])
        place[axis] = slice(None)
        return ranks[tuple(place)].tolist()

    dense, shards = (layout.dp, layout.cp, layout.tp), (-1, layout.shard_size, layout.tp)
    return {
        **{name: line(axis, *dense) for axis, name in enumerate(("pp", "dp", "cp", "tp"))},
        "copies": line(1, *shards),
        "shards": line(2, *shards),
        "ep": line(2, -1, layout.ep, layout.etp),
        "etp": line(3, -1, layout.ep, layout.etp),
    }


def reference_model(case):
    """The config's model as transformers builds it, with weights large enough for each part to show in the logits."""
    import transformers

    torch.manual_seed(0)
    family = case.model["model_type"].replace("kimi_k2", "deepseek_v3")
    config = transformers.AutoConfig.for_model(**case.model | {"model_type": family})
    auto = transformers.AutoModelForPreTraining if family == "mistral4" else transformers.AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.state_dict().items():
        if weight.is_floating_point():
            weight.normal_(1 if "norm" in name else 0, 0.1)
        else:  # a table of each token's experts
            weight.copy_(torch.arange(weight.numel()).view_as(weight) % config.n_routed_experts)
    return model


def same(found, expected, what):
    assert found == expected, f"{what}: the trainer has {found}, the plan {expected}"


def check_all(check, part="seeded"):
    """Run `check` on every export in that part of the folder named on the command line. Returns the failures."""
    folders = sorted((Path(sys.argv[1]).resolve() / part).iterdir())
    failed = []
    for folder in folders:
        case = load_case(folder)
        try:
            with as_launched(case):
                check(case)
        except (Exception, SystemExit):
            failed.append(folder.name)
            print(f"FAILED {folder}\n{traceback.format_exc(limit=-4)}", flush=True)
    print(f"{part}: {len(folders) - len(failed)} of {len(folders)} exports passed", flush=True)
    return failed if folders else ["no exports"]
