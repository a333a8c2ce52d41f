"""`check --fit-only`, and the API's `export`."""

from pathlib import Path

import planner


def test_a_chosen_layout_passes_for_as_long_as_it_fits(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lab.toml").write_text('device = "h100-sxm"\ndevices_per_node = 2\n')
    slow = ["--fix", "recompute=full", "--set", "adapter=lora", "--seq-len", "1k"]
    cli("estimate", "llama-3.1-8b", "--cluster", "lab.toml", *slow, "-o", "plan.json")
    assert cli("check", "plan.json", "--fit-only").status == 0
    Path("lab.toml").write_text('device = "a100-sxm-40gb"\ndevices_per_node = 2\n')
    assert cli("check", "plan.json", "--fit-only").status == 0
    Path("lab.toml").write_text('device = "t4"\ndevices_per_node = 2\n')
    run = cli("check", "plan.json", "--fit-only", "--json")
    assert (run.status, run.json["plans"][0]["findings"][0]["kind"]) == (1, "fit")


def test_the_api_plans_a_dict_and_exports_it(tmp_path):
    config = dict(planner.load_model("llama-3.2-1b").config, num_hidden_layers=2)
    plan = planner.estimate(config, "1xrtx-4090", adapter="lora", seq_len=2048)
    assert tmp_path / "trl.yaml" in planner.export(plan, tmp_path, to="trl")
    assert "max_length: 2048" in (tmp_path / "trl.yaml").read_text()
