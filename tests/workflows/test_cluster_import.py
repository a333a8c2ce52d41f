"""`planner cluster import` and `show`."""

from pathlib import Path

import pytest

from planner.cluster.load import load_cluster

EXAMPLES = Path(__file__).parents[2] / "examples"
TOPO, SLURM, LOG = (EXAMPLES / "measurements" / name for name in ("topo.txt", "topology.conf", "all_reduce.log"))


def test_three_kinds_of_file_make_one_cluster(cli, tmp_path):
    run = cli("cluster", "import", TOPO, SLURM, LOG, "-o", tmp_path / "lab.toml")
    cluster = load_cluster(tmp_path / "lab.toml")
    assert (cluster.name, cluster.device.name, cluster.nodes, cluster.intra_node) == ("lab", "h100-sxm", 16, "nvswitch")
    assert (cluster.nics_per_node, cluster.nic_gbps) == (8, 200)  # the log peaks at 170 GB/s
    assert {"nic_gbps", "fabric", "oversubscription"} <= set(cluster.assumed)
    assert not {"device", "nics_per_node"} & set(cluster.assumed)
    assert "planner calibrate" in run.out


def test_they_may_be_pasted_into_one_file_from_windows(cli, tmp_path):
    text = "\n".join(path.read_text() for path in (LOG, TOPO, SLURM))
    (pasted := tmp_path / "all.txt").write_text(text, encoding="utf-16", newline="\r\n")
    assert cli("cluster", "import", pasted, "--json").json == cli("cluster", "import", TOPO, SLURM, LOG, "--json").json


def test_what_the_user_sets_is_no_guess(cli):
    keys = cli("cluster", "import", TOPO, LOG, "--set", "cluster.nic_gbps=400", "--json").json
    assert keys["nic_gbps"] == 400
    assert "nic_gbps" not in keys["assumed"]


def test_slurm_blocks_are_nvlink_domains(cli, tmp_path):
    (path := tmp_path / "topology.conf").write_text("BlockName=a Nodes=n[01-18]\nBlockName=b Nodes=n[19-27]\n")
    keys = cli("cluster", "import", path, "--json").json
    assert (keys["nodes"], keys["nvlink_domain"], keys["nics_per_node"], keys["nic_gbps"]) == (27, 72, 4, 400)
    assert {"device", "nics_per_node", "nic_gbps"} <= set(keys["assumed"])


@pytest.mark.parametrize("content", [b"", b"hello\n", bytes(range(256))])
def test_an_unreadable_file_leaves_the_output_as_it_was(cli, tmp_path, content):
    (path := tmp_path / "notes.txt").write_bytes(content)
    (output := tmp_path / "lab.toml").write_text("kept")
    run = cli("cluster", "import", TOPO, path, "-o", output, "--json")
    assert (run.status, output.read_text()) == (2, "kept")
    assert "notes.txt, line 1" in run.json["error"]["message"]


def test_show_prints_the_tiers_and_the_groups(cli):
    assert "8 of 4 nodes; 800 Gb/s out of each" in cli("cluster", "show", EXAMPLES / "clusters/oversubscribed.toml").out
    assert "Group old: 4 nodes" in cli("cluster", "show", EXAMPLES / "clusters/mixed.toml").out


def test_show_narrows_to_hosts_and_refuses_a_stranger(cli, tmp_path):
    cli("cluster", "import", SLURM, "-o", path := tmp_path / "lab.yaml")
    assert "gpu[05-06, 01]" in cli("cluster", "show", path, "--hosts", "gpu[01,05-06]").out
    run = cli("cluster", "show", path, "--hosts", "gpu[16-17]")
    assert run.status == 2
    assert "'gpu17'" in run.err


def smi_table(product, mib, count):
    row = "|   {}  {:<27} Off |   00000000:4{}:00.0 Off |  Off |\n| 30%  25C  P8  7W /  300W |  2MiB /  {}MiB |  0% |\n"
    processes = "|    0   N/A  N/A      1234      C   python      512MiB |\n"
    return "".join(row.format(index, product, index, mib) for index in range(count)) + processes


def smi_list(product, count):
    return "".join(f"GPU {index}: {product} (UUID: GPU-{index})\n" for index in range(count))


@pytest.mark.parametrize(
    ("text", "device", "count", "gib"),
    [
        (smi_list("NVIDIA RTX A5000", 3), "rtx-a5000", 3, 24),
        (smi_table("NVIDIA RTX 6000 Ada Gene...", 46068, 2), "rtx-6000-ada", 2, 45),
        (smi_table("NVIDIA A100-SXM...", 81920, 8), "a100-sxm-80gb", 8, 80),
        (smi_table("NVIDIA A100 80G...", 81920, 4) + smi_list("NVIDIA A100 80GB PCIe", 4), "a100-pcie-80gb", 4, 80),
    ],
)
def test_nvidia_smi_gives_the_device_and_its_count(cli, tmp_path, text, device, count, gib):
    (path := tmp_path / "smi.txt").write_text(text)
    keys = cli("cluster", "import", path, "--json").json
    assert (keys["device"]["name"], round(keys["device"]["memory_gib"])) == (device, gib)
    assert (keys["nodes"], keys["devices_per_node"]) == (1, count)
    assert not {"device", "devices_per_node"} & set(keys["assumed"])


@pytest.mark.parametrize("product", ["NVIDIA A100 80G...", "NVIDIA GeForce ..."])
def test_a_name_that_is_cut_too_short_is_not_guessed(cli, tmp_path, product):
    (path := tmp_path / "smi.txt").write_text(smi_table(product, 81920, 1))
    run = cli("cluster", "import", path)
    assert run.status == 2 and "nvidia-smi -L" in run.err


def test_an_rccl_log_is_of_amd_devices(cli, tmp_path):
    (path := tmp_path / "a.log").write_text(
        "rccl-tests: Version 2\n" + LOG.read_text().replace("NVIDIA H100 80GB HBM3", "")
    )
    keys = cli("cluster", "import", path, "--json").json
    assert keys["device"]["architecture"].startswith("cdna") and "device" in keys["assumed"]


def test_too_few_nvlinks_for_the_device_are_named(cli, tmp_path):
    (path := tmp_path / "topo.txt").write_text(TOPO.read_text().replace("NV18", "NV12"))
    assert "12 NVLinks a GPU, but h100-sxm has 18" in cli("cluster", "import", path, "--set", "device=h100-sxm").err
    assert "NVLinks" not in cli("cluster", "import", TOPO, "--set", "device=h100-sxm").err
