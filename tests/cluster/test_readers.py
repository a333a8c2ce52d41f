"""nvidia-smi, Slurm and nccl-tests, on small outputs written for these tests."""

import pytest

from planner.cluster import local
from planner.cluster.load import load_cluster
from planner.cluster.nccl_tests import read_tables
from planner.cluster.nvidia_smi import read_node
from planner.cluster.slurm import read_switches, with_root
from planner.errors import PlannerError

HEADER = "#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong\n"
ROWS = (
    "  1000000   250000  float  sum  -1   100.0  10.00  15.00  0   101.0   9.90  14.85  0\n"
    " 80000000 20000000  float  sum  -1  2000.0  40.00  60.00  0  2000.0  40.00  60.00  0\n"
)
RANKS = "".join(
    f"#  Rank {rank} Group 0 Pid 7 on n{rank // 2} device {rank % 2} [0x07] NVIDIA A100-SXM4-80GB\n"
    for rank in range(4)
)


def matrix(devices, link, nics=0, nic_link=None):
    names = [f"GPU{i}" for i in range(devices)]
    lines = ["\t".join(["", *names, *(f"NIC{i}" for i in range(nics)), "CPU Affinity", "NUMA Affinity"])]
    for i, name in enumerate(names):
        links = [" X " if i == j else link(i, j) for j in range(devices)] + [nic_link(i, j) for j in range(nics)]
        lines.append("\t".join([name, *links, "0-63", "0"]))
    return "\n".join(lines) + "\n\nLegend:\n  X = Self\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (matrix(8, lambda i, j: "NV18", 10, lambda i, j: "PIX" if i == j else "SYS"), (8, "nvswitch", None, 8)),
        (matrix(8, lambda i, j: "NV12", 4, lambda i, j: "PXB" if i // 2 == j else "SYS"), (8, "nvswitch", None, 4)),
        (matrix(4, lambda i, j: "NV6"), (4, "nvlink", None, None)),
        (matrix(4, lambda i, j: "NV12" if i // 2 == j // 2 else "SYS"), (4, "pcie", 2, None)),
        (matrix(2, lambda i, j: "PHB", 1, lambda i, j: "SYS"), (2, "pcie", None, 1)),
    ],
)
@pytest.mark.parametrize("pasted", [str, str.expandtabs, lambda text: f"$ nvidia-smi topo -m\n\x1b[4m{text}\x1b[0m"])
def test_the_matrix_gives_the_links_and_the_nics(text, expected, pasted):
    keys = read_node(pasted(text), "topo.txt").cluster_keys()
    assert tuple(keys[key] for key in ("devices_per_node", "intra_node", "nvlink_domain", "nics_per_node")) == expected


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: "\n".join(text.split("\n")[:3]), "line 1: the header names 4 GPUs, but 2 rows follow"),
        (lambda text: text.replace("NV6", "??", 1), "line 2: the row of GPU0 has '??'"),
        (lambda text: text.partition("\n")[2], "line 1: the row of GPU0 has no header"),
    ],
)
def test_a_spoilt_matrix_is_named_with_its_line(spoil, words):
    with pytest.raises(PlannerError) as refusal:
        read_node(spoil(matrix(4, lambda i, j: "NV6")), "topo.txt")
    assert f"topo.txt, {words}" in str(refusal.value)


@pytest.mark.parametrize("prefix", ["", "0: ", "[1,0]<stdout>:"])
def test_a_log_is_read_under_any_launcher(prefix):
    lines = (RANKS + HEADER + "n0:7:7 [0] NCCL INFO Using network Socket\n" + ROWS).splitlines(keepends=True)
    (table,) = read_tables("".join(prefix + line for line in lines), "run.log")
    assert (table.op, table.ranks, table.nodes, table.fabric) == ("all_reduce", 4, 2, "tcp")
    assert (table.sizes_bytes, table.times_us, table.peak_bus_gb_s) == ((10**6, 8 * 10**7), (100, 2000), 60)


def test_a_bare_table_gives_its_ranks_by_the_bus_factor():
    (table,) = read_tables(ROWS, "run.log")  # 2(n - 1)/n = 1.5
    assert (table.ranks, table.nodes) == (4, None)


@pytest.mark.parametrize(
    ("row", "op", "guess"),
    [
        ("4000000 250000 float sum -1 100 40 30 0 100 40 30 0", "reduce_scatter", False),
        ("4000000 250000 float none -1 100 40 30 0 100 40 30 N/A", "all_to_all", False),
        ("4000000 250000 float 100 40 30 N/A 100 40 30 N/A", "all_gather", True),
        ("4000000 1000000 float none 0 100 40 40 0 100 40 40 0", "broadcast", False),
    ],
)
def test_the_columns_name_the_operation(row, op, guess):
    (table,) = read_tables(RANKS + row, "run.log")
    assert (table.op, table.op_is_guess, table.ranks) == (op, guess, 4)


def test_several_tests_in_one_log_stay_apart():
    text = "".join(f"# Collective test starting: {op}_perf\n{RANKS}{HEADER}{ROWS}" for op in ("all_reduce", "reduce"))
    assert [table.op for table in read_tables(text, "run.log")] == ["all_reduce", ""]


def test_a_cut_last_row_is_dropped_and_a_garbled_one_is_named():
    assert read_tables(RANKS + ROWS[:-48], "run.log")[0].times_us == (100,)
    with pytest.raises(PlannerError, match=r"run\.log, line 5: .* is not its algbw"):
        read_tables(RANKS + ROWS.replace("100.0", "900.0"), "run.log")


def test_slurms_switches_and_blocks():
    text = "# a=b\nSwitchName=top Switches=s[0-1]\nswitchname=s0 \\\n Nodes=n[1-2] LinkSpeed=9\nBlockName=b Nodes=n1"
    found = [(each.name, each.hosts, each.switches, each.nvlink) for each in read_switches(text, "t.conf", [])]
    assert found == [("top", "", "s[0-1]", False), ("s0", "n[1-2]", "", False), ("b", "n1", "", True)]


def test_leaves_alone_get_a_root_and_a_host_keeps_its_first_leaf():
    notes = []
    switches = with_root(read_switches("SwitchName=a Nodes=n[1-2]\nSwitchName=b Nodes=n[2-3]", "t.conf", notes), notes)
    assert [(each.hosts, each.switches) for each in switches] == [("n[1-2]", ""), ("n3", ""), ("", "a,b")]
    assert "line 2: n2 is under both a and b" in notes[0]
    assert "disconnected" in notes[1]


@pytest.mark.parametrize("line", ["SwitchName=b", "SwitchName=b Nodes=n[5-2]"])
def test_a_bad_switch_is_named_with_its_line(line):
    with pytest.raises(PlannerError, match=r"t\.conf, line 2"):
        read_switches(f"SwitchName=a Nodes=n1\n{line}", "t.conf", [])


@pytest.mark.parametrize(
    ("product", "device"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100-sxm-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie-80gb"),
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("Tesla T4", "t4"),
        ("NVIDIA A10", "a10"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA H20", "h20"),
        ("NVIDIA H20-3e", None),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA H200 NVL", "h200-nvl"),
        ("NVIDIA H200", "h200-sxm"),
        ("NVIDIA RTX A6000", "rtx-a6000"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
        ("Quadro RTX 6000", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_the_drivers_names(product, device):
    assert local.device_for(product) == device


def test_local_reads_this_machine(monkeypatch):
    def nvidia_smi(*arguments):
        return matrix(2, lambda i, j: "PHB") if "topo" in arguments else "NVIDIA GeForce RTX 4090, 24564\n" * 2

    monkeypatch.setattr(local, "_nvidia_smi", nvidia_smi)
    cluster = load_cluster("local")
    assert (cluster.device.name, cluster.devices, cluster.intra_node) == ("rtx-4090", 2, "pcie")


def test_local_without_a_driver_names_the_other_way(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(PlannerError, match="4xrtx-4090"):
        load_cluster("local")
