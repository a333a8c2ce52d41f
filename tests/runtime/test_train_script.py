"""The pytorch export's train.py, run by torchrun on real ranks."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import planner

pytestmark = pytest.mark.slow
TINY = {"model_type": "llama", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2}
JOB = {"seq_len": 8, "global_batch": 4, "precision": "fp32", "target": "pytorch"}


def train(folder, output, steps, **settings):
    settings = {"LEARNING_RATE": 0.01, "LR_DECAY": "constant", "TRAIN_STEPS": steps, "OUTPUT_DIR": output} | settings
    with (folder / "settings.sh").open("a") as file:
        file.writelines(f"export {name}={value}\n" for name, value in settings.items())
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    given = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "MASTER_PORT": port}
    given |= {"SKIP_CHECK": "1"}
    return subprocess.run(["bash", folder / "launch.sh"], env=os.environ | given, capture_output=True, text=True)


def losses(done):
    assert done.returncode == 0, done.stderr[-3000:]
    return dict(re.findall(r"^(.*step \d+): loss ([\d.]+)", done.stdout, re.MULTILINE))


@pytest.mark.parametrize("layout", [{"zero": 3}, {"pp": 2}], ids=str)
def test_a_resumed_run_goes_on_as_an_unbroken_one(tmp_path, layout):
    planner.export(planner.estimate(TINY, "2xh100-sxm", layout=layout, **JOB), tmp_path)
    script = tmp_path / "train.py"
    script.write_text(script.read_text().replace("    return []", "    return [example]"))
    whole = losses(train(tmp_path, tmp_path / "output", 4, CHECKPOINT_STEPS=2))
    (tmp_path / "output" / "latest").write_text("weights-2")
    resumed = losses(train(tmp_path, tmp_path / "output", 4))
    assert resumed == {key: whole[key] for key in ("step 3", "step 4", "evaluation after step 4")}
    assert float(whole["evaluation after step 4"]) < float(whole["evaluation after step 2"]) < float(whole["step 1"])


def test_adapters_train_and_load(tmp_path):
    peft = pytest.importorskip("peft")
    import transformers

    config = transformers.AutoConfig.for_model(**TINY)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    plan = planner.estimate(TINY, "2xh100-sxm", layout={"zero": 3}, adapter="lora", adapter_targets="v_proj", **JOB)
    planner.export(plan, tmp_path)
    seen = losses(train(tmp_path, tmp_path / "output", 3, MODEL=tmp_path / "base"))
    assert float(seen["step 3"]) < float(seen["step 1"])
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "output" / "model")
    trained = {name: each for name, each in model.named_parameters() if "lora_B" in name}
    assert len(trained) == 2 and all(each.any() for each in trained.values())


def test_verify_takes_adapters(cli, tmp_path):
    pytest.importorskip("peft")
    (config := tmp_path / "config.json").write_text(json.dumps(TINY))
    flags = ["--set", "adapter=qlora", "--fix", "loss=chunked", "--seq-len", 8, "--global-batch", 4]
    cli("estimate", config, "--cluster", "2xh100-sxm", *flags, "-o", tmp_path / "plan.json")
    report = cli("verify", tmp_path / "plan.json", "--json").json
    assert report["passed"] and report["trial"]["losses"][1] < report["trial"]["losses"][0]
    assert "the chunked loss" in report["notes"][0]


def test_a_placeholder_loss_must_be_asked_for(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\ndef make():\n"
        "    return torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(2)]), (torch.ones(2, 8),)\n"
    )
    planner.export(planner.estimate(f"{tmp_path}/net.py:make", "1xh100-sxm", target="pytorch"), tmp_path / "out")
    done = train(tmp_path / "out", tmp_path / "output", 1)
    assert done.returncode and "PLACEHOLDER_LOSS=yes" in done.stderr
