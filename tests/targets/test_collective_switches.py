"""The choices of collectives by group: when the search makes them, and that the export switches them on."""

import ctypes
from pathlib import Path

import pytest

TWO_SITES = Path(__file__).parents[2] / "examples" / "clusters" / "two-sites.toml"
SLOW_NIC = ("--set", "nics_per_node=1", "--set", "nic_gbps=10", "--set", "fabric=tcp")
ALL_GATHER, ALL_REDUCE, TREE, RING = 2, 4, 0, 1  # NCCL's numbers
ALGORITHMS, PROTOCOLS = 7, 3
SIZE, INT, POINTER = ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p


class Tuner(ctypes.Structure):
    """Version 3 of the interface, by which NCCL calls a plugin."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("init", ctypes.CFUNCTYPE(INT, SIZE, SIZE, POINTER, POINTER)),
        ("choose", ctypes.CFUNCTYPE(INT, POINTER, INT, SIZE, INT, POINTER, INT, INT, POINTER)),
    )

    def allowed(self, op, nodes, ranks, size_bytes, offered=(TREE, RING)):
        """The algorithms that it leaves NCCL, of those that the group can run."""
        context, channels = POINTER(), INT(0)
        costs = [1 if algorithm in offered else -1 for algorithm in range(ALGORITHMS) for _ in range(PROTOCOLS)]
        table = (ctypes.c_float * len(costs))(*costs)
        assert self.init(ranks, nodes, None, ctypes.byref(context)) == 0
        assert self.choose(context, op, size_bytes, 1, table, ALGORITHMS, PROTOCOLS, ctypes.byref(channels)) == 0
        assert channels.value == 0  # or NCCL would take that many channels
        return {entry // PROTOCOLS for entry, cost in enumerate(table) if cost >= 0}


@pytest.fixture
def recommended(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(model, cluster, target, fix, *more):
        flags = ("--cluster", cluster, "--target", target, "--fix", fix, "-o", "plan.json", "--json")
        done = cli("recommend", model, *flags, *more)
        assert done.status == 0, done.err
        return done.json

    return run


def test_a_tuner_gives_the_group_across_sites_a_tree_and_leaves_the_rest(recommended, exported, seeded):
    plan = recommended("llama-3.1-8b", TWO_SITES, "deepspeed", "tp=8,pp=1,zero=1", "--global-batch", 256)
    assert plan["layout"]["all_reduce"] == "tuned"
    gradients = next(each for each in plan["collectives"] if each["traffic"] == "gradients")
    assert (gradients["algorithm"], gradients["ranks"]) == ("tree", 16)
    folder = exported()
    environment = seeded.launch(folder, NODE_RANK="0", MASTER_ADDR="127.0.0.1", TMPDIR=str(folder)).environment
    assert "NCCL_ALGO" not in environment
    tuner = Tuner.in_dll(ctypes.CDLL(environment["NCCL_TUNER_PLUGIN"]), "ncclTunerPlugin_v3")
    assert tuner.allowed(ALL_REDUCE, 16, 16, gradients["bytes"]) == {TREE}
    assert tuner.allowed(ALL_REDUCE, 16, 16, gradients["bytes"], offered=(RING,)) == {RING}
    for other in ((ALL_REDUCE, 1, 8, gradients["bytes"]), (ALL_GATHER, 16, 16, 2**30), (ALL_REDUCE, 16, 16, 4)):
        assert tuner.allowed(*other) == {TREE, RING}


def test_on_aws_the_plugins_tuner_stays_on_unless_an_algorithm_is_pinned(cli, recommended):
    job = ("llama-3.1-8b", TWO_SITES, "deepspeed")
    more = ("--global-batch", 256, "--set", "fabric=efa")
    assert recommended(*job, "tp=8,pp=1,zero=1", *more)["layout"]["all_reduce"] == "default"
    for pinned in ("tree", "tuned"):
        recommended(*job, f"tp=8,pp=1,zero=1,all_reduce={pinned}", *more)
        assert any("AWS" in note for note in cli("export", "plan.json", "-o", pinned, "--json").json["notes"])


@pytest.mark.parametrize(("network", "chosen"), [(SLOW_NIC, "two-level"), ((), "default")])
def test_ddp_reduces_in_two_levels_where_the_network_is_slow(recommended, exported, network, chosen):
    plan = recommended("gpt2", "dgx-a100", "accelerate", "zero=0,tp=1", "--nodes", 4, "--global-batch", 192, *network)
    assert plan["layout"]["all_reduce"] == chosen
    assert (exported() / "two_level.py").exists() == (chosen == "two-level")
    sent = {(each["op"], each["ranks"]): each["bytes"] * each["calls"] for each in plan["collectives"]}
    whole = 4 * 124_439_808
    hooked = {("reduce_scatter", 8): whole, ("all_reduce", 4): whole / 8, ("all_gather", 8): whole}
    assert sent == pytest.approx(hooked if chosen == "two-level" else {("all_reduce", 32): whole})


@pytest.mark.parametrize(
    ("target", "fix", "named"),
    [
        ("megatron", "zero=0,all_reduce=two-level", "takes no two-level hook"),
        ("accelerate", "zero=2,all_reduce=two-level", "is a DDP hook"),
        ("pytorch", "zero=0,all_gather=two-level", "NCCL has no setting"),
        ("deepspeed", "tp=2,zero=1,priority_streams=true", "no setting for priority_streams"),
    ],
)
def test_a_switch_that_the_trainer_lacks_is_refused(cli, target, fix, named):
    done = cli("estimate", "llama-3.2-1b", "--cluster", "dgx-h100", "--nodes", 2, "--target", target, "--fix", fix)
    assert done.status == 2 and named in " ".join(done.err.split())


def test_megatron_gets_its_priority_streams(recommended, exported, seeded):
    recommended("llama-3.2-1b", "dgx-h100", "megatron", "tp=2,priority_streams=true")
    arguments = seeded.launch(exported()).arguments
    assert arguments[arguments.index("--high-priority-stream-groups") + 1] == "tp"
