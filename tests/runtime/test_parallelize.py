"""The public function as a user calls it, and the script that `export --to pytorch` writes."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from planner import PlannerError, load_plan
from planner.runtime import example, parallelize
from planner.runtime.verify.launch import run_on_ranks

STACK = """
import torch
from torch import nn

def build():
    blocks = (nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(3))
    return nn.Sequential(*blocks), torch.zeros(1, 8)
"""


@pytest.fixture
def stack(tmp_path):
    (tmp_path / "stack.py").write_text(STACK)
    return f"{tmp_path}/stack.py:build"


def gradients_with_own_loss(path, device):
    inputs, target = torch.arange(64.0).view(2, 4, 8).sin()
    single = example(load_plan(path))[0]
    nn.functional.mse_loss(single(inputs), target).backward()
    parallel = parallelize(example(load_plan(path))[0], path, loss=nn.functional.mse_loss)
    loss = parallel.step(inputs, target)
    for name, parameter in parallel.named_parameters():
        torch.testing.assert_close(parameter.grad.cpu(), single.get_parameter(name).grad)
    return loss is not None, sorted({name[0] for name, _ in parallel.named_parameters()})


def test_stages_hold_their_own_blocks_under_their_own_names(plan_file, stack):
    path = plan_file(2, "pp=2,split=2/1", "--precision", "fp32", model=stack)
    assert run_on_ranks(partial(gradients_with_own_loss, path), 2, 60) == [(False, ["0", "1"]), (True, ["2"])]


def misuse(path, kind, device):
    model = nn.Linear(8, 8) if kind == "wrong_model" else example(load_plan(path))[0]
    parallelize(model, path).step(torch.zeros(3 if kind == "bad_inputs" else 4, 8))


@pytest.mark.parametrize("kind", ["wrong_ranks", "wrong_model", "bad_inputs", "no_loss"])
def test_misuse_is_named(plan_file, stack, kind):
    path = plan_file(1 + (kind == "wrong_ranks"), "zero=0", model=stack)
    with pytest.raises(PlannerError) as caught:
        run_on_ranks(partial(misuse, path, kind), 1, 60)
    assert caught.value.code == kind


def first_loss(path, device):
    model, inputs = example(load_plan(path))
    assert all(each.is_meta for each in model.parameters())
    loss = parallelize(model, path).step({key: torch.arange(16).expand_as(value) for key, value in inputs.items()})
    return loss and float(loss)


@pytest.mark.slow
def test_a_model_on_the_meta_device_starts_from_the_same_weights_in_any_layout(plan_file):
    losses = [
        run_on_ranks(partial(first_loss, plan_file(ranks, fix, "--precision", "fp32")), ranks, 120)[-1]
        for ranks, fix in ((1, "zero=0"), (2, "tp=2"), (4, "pp=2,zero=3"))
    ]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-5)


def launched(cli, plan, folder, port, **settings):
    assert cli("export", plan, "--to", "pytorch", "-o", folder).status == 0
    settings |= {"LEARNING_RATE": 0.01, "TRAIN_STEPS": 4, "OUTPUT_DIR": folder}
    with (folder / "settings.sh").open("a") as file:
        file.writelines(f"export {name}='{value}'\n" for name, value in settings.items())
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "MASTER_PORT": port, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(["bash", folder / "launch.sh"], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    losses = list(map(float, re.findall(r"loss (\S+)", done.stdout)))
    assert len(losses) == 4
    assert losses[-1] < losses[0]
    dcp_to_torch_save(folder / "weights", folder / "weights.pt")
    saved = torch.load(folder / "weights.pt")
    return {name: value for name, value in saved.items() if not name.startswith(("optimizer.", "progress."))}


@pytest.mark.slow
def test_the_exported_script_trains_given_weights_and_saves_the_whole_model(cli, plan_file, port, tmp_path):
    plan = plan_file(2, "pp=2,zero=3,recompute=full", "--precision", "fp16")
    model = example(load_plan(plan))[0]
    (start := type(model)(model.config)).save_pretrained(tmp_path / "start")
    weights = launched(cli, plan, tmp_path / "out", port, MODEL=tmp_path / "start")
    torch.testing.assert_close(weights, start.state_dict(), atol=0.05, rtol=0)  # four steps of 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("fix", "optimizer"), [("zero=0", "muon"), ("tp=2,zero=3", "sgd")])
def test_the_exported_script_trains_a_factory(cli, plan_file, stack, port, fix, optimizer, tmp_path):
    plan = plan_file(2, fix, "--set", f"optimizer={optimizer}", model=stack)
    weights = launched(cli, plan, tmp_path / "out", port, PLACEHOLDER_LOSS="yes")
    assert weights.keys() == example(load_plan(plan))[0].state_dict().keys()
