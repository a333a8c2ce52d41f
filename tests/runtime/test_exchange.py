"""Buckets, hooks and periodic averaging on real ranks, against the same arithmetic in one process."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from planner import load_plan
from planner.cost.data_parallel.gradient_sync import listed_buckets
from planner.runtime import example, parallelize
from planner.runtime.apply import ddp
from planner.runtime.verify.launch import run_on_ranks
from planner.workflows.planning.estimate import step_of

pytestmark = pytest.mark.slow

WIDE = """
import torch
from torch import nn

def build():
    blocks = (nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)) for _ in range(3))
    return nn.Sequential(*blocks), torch.zeros(1, 32)
"""
LOSS, RATE = nn.functional.mse_loss, 0.5


@pytest.fixture
def plan(plan_file, tmp_path):
    (tmp_path / "wide.py").write_text(WIDE)
    return lambda ranks, fix: plan_file(
        ranks, fix, "--precision", "fp32", "--allow", "all", model=f"{tmp_path}/wide.py:build"
    )


def data(ranks):
    return torch.randn(2, ranks, 2, 32, generator=torch.Generator().manual_seed(0))


def hooked(path, device, ranks=2):
    """The third step's gradients as their distance from the exact ones, and DDP's buckets."""
    ddp.POWERSGD_WARMUP_STEPS = 2
    (inputs, targets), model = data(ranks), example(load_plan(path))[0]
    single = deepcopy(model)
    LOSS(single(inputs.flatten(0, 1)), targets.flatten(0, 1)).backward()
    parallel = parallelize(model, path, loss=LOSS)
    for _ in range(3):
        model.zero_grad()
        parallel.step(inputs[parallel.data_rank], targets[parallel.data_rank])
    ours, exact = (torch.cat([each.grad.flatten() for each in module.parameters()]) for module in (model, single))
    return float((ours - exact).norm() / exact.norm()), parallel._roots[0]._get_ddp_logging_data()


@pytest.mark.parametrize(
    ("name", "hook", "most"),
    [
        ("fp16", "fp16_compress_hook", 0.01),  # PyTorch refuses the bf16 hook without a GPU
        ("powersgd", "powerSGD_hook", 0.1),  # four samples make a gradient of rank four
    ],
)
def test_a_hook_is_on_and_approximates_the_gradient(plan, name, hook, most):
    for error, logged in run_on_ranks(partial(hooked, plan(2, f"zero=0,compression={name}")), 2, 60):
        assert logged["comm_hook"] == hook
        assert (0 if name == "powersgd" else 1e-5) < error < most


def test_ddp_makes_the_buckets_that_were_priced(plan):
    path = plan(2, "zero=0,buckets=0.007/0.02/0.007")
    error, logged = run_on_ranks(partial(hooked, path), 2, 60)[0]
    step = step_of(load_plan(path))
    priced = [4 * elements for elements in listed_buckets(step.pricing, step.layout.bucket_caps_mib)]
    assert [int(size) for size in logged["rebuilt_bucket_sizes"].split(",")] == pytest.approx(priced, abs=256)
    assert len(priced) == 4 and error < 1e-5


def trained_apart(path, device):
    plan = load_plan(path)
    (inputs, targets), model = data(plan.layout.dp), example(plan)[0]
    common, copies = deepcopy(model), plan.layout.dp // plan.layout.shard_size
    parallel = parallelize(model, plan, loss=LOSS)
    optimizer = torch.optim.SGD(parallel.parameter_groups(), RATE)
    for _ in range(5):
        parallel.step(inputs[parallel.data_rank], targets[parallel.data_rank])
        parallel.clip_gradients(0.1)
        optimizer.step()
        optimizer.zero_grad()
    parallel.synchronise()

    weights = nn.utils.parameters_to_vector(common.parameters()).detach()
    momentum = torch.zeros_like(weights)
    for steps in (2, 2, 1):
        reached = []
        for own, wanted in zip(inputs.view(copies, -1, 32), targets.view(copies, -1, 32), strict=True):
            nn.utils.vector_to_parameters(weights.clone(), common.parameters())
            inner = torch.optim.SGD(common.parameters(), RATE)
            for _ in range(steps):
                inner.zero_grad()
                LOSS(common(own), wanted).backward()
                nn.utils.clip_grad_norm_(common.parameters(), 0.1)
                inner.step()
            reached.append(nn.utils.parameters_to_vector(common.parameters()).detach())
        change = weights - torch.stack(reached).mean(0)
        momentum = 0.9 * momentum + change
        weights = weights - (0.7 * (change + 0.9 * momentum) if plan.layout.sync == "diloco" else change)
    whole = (each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters())
    torch.testing.assert_close(torch.cat([each.detach().flatten() for each in whole]), weights)


@pytest.mark.parametrize(("ranks", "fix"), [(2, "zero=0,sync=local-sgd"), (4, "zero=3,shard_size=2,sync=diloco")])
def test_copies_train_apart_and_meet_once_a_period(plan, ranks, fix):
    run_on_ranks(partial(trained_apart, plan(ranks, f"{fix},sync_period=2")), ranks, 90)


def test_the_two_level_hook_gives_the_exact_gradient(plan_file, tmp_path):
    (tmp_path / "odd.py").write_text(WIDE.replace("64", "63"))  # the ranks of a node cannot share its bucket evenly
    nodes = ("--set", "devices_per_node=2", "--precision", "fp32")
    path = plan_file(4, "zero=0,all_reduce=two-level", *nodes, model=f"{tmp_path}/odd.py:build")
    for error, logged in run_on_ranks(partial(hooked, path, ranks=4), 4, 60):
        assert "average" in logged["comm_hook"] and error < 1e-6
