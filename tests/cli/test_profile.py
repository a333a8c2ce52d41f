import sys

import pytest


def test_a_profile_has_the_figures_of_its_derivation(cli):
    profile = cli("profile", "llama-3.1-8b", "--seq-len", "2k", "--json").json
    block, tokens, hidden = profile["layers"][1], 2048, 4096
    weights = 2 * hidden * hidden + 2 * hidden * 1024 + 3 * hidden * 14336
    assert sum(layer["parameters"] for layer in profile["layers"]) == profile["parameters"] == 8_030_261_248
    assert block["forward_flops"] == pytest.approx(2 * tokens * weights + 4 * hidden * tokens**2 / 2, rel=1e-3)
    assert block["output_bytes"] == 2 * tokens * hidden


@pytest.mark.parametrize("name", ["mixtral-8x7b", "resnet-50", "t5-11b"])
def test_a_saved_profile_is_priced_as_its_config_is(cli, name, tmp_path):
    saved = cli("profile", name, "-o", tmp_path / "profile.json")
    assert "planner recommend" in saved.out
    plans = [
        cli("estimate", each, "--cluster", "dgx-h100", "--json").json for each in (name, tmp_path / "profile.json")
    ]
    assert plans[0]["prediction"] == plans[1]["prediction"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["gpt2", "--seq-len", "2048"], "1024 positions"),
        (["gpt2", "--seq-len", "0"], "--seq-len"),
        (["gpt2", "--seq-len", "long"], "--seq-len"),
        (["llama-2-7b", "--seq-len", "17M"], "16,777,216"),
        (["resnet-50", "--seq-len", "8"], "no sequences"),
        (["absent.json"], "absent.json"),
    ],
)
def test_bad_input_leaves_the_old_profile(cli, arguments, named, tmp_path):
    (tmp_path / "old.json").write_text("old")
    run = cli("profile", *arguments, "-o", tmp_path / "old.json", "--json")
    assert run.status == 2
    assert named in " ".join(run.json["error"].values())
    assert (tmp_path / "old.json").read_text() == "old"


@pytest.mark.parametrize(
    "arguments",
    [["profile", "gpt2", "--from-code"], ["profile", "net.py:build"], ["verify", "p.json"], ["cluster", "probe"]],
)
def test_without_torch_the_commands_say_how_to_install_it(cli, arguments, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    cli("estimate", "gpt2", "--cluster", "dgx-h100", "-o", "p.json")
    monkeypatch.setitem(sys.modules, "torch", None)
    run = cli(*arguments)
    assert run.status == 2
    assert "[torch]" in run.err
