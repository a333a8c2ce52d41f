"""The pytorch target offers only what `parallelize` can apply."""

import pytest


@pytest.mark.parametrize(
    ("model", "fix", "named"),
    [
        ("gpt2", "tp=2", "fused projections"),
        ("phi-3-mini", "tp=2", "fused projections"),
        ("olmo-2-7b", "tp=2", "norm over all heads"),
        ("t5-small", "tp=2", "position biases"),
        ("mixtral-8x7b", "tp=2", "stacked experts"),
        ("resnet-50", "tp=2", "no pair of matmuls"),
        ("qwen2.5-7b", "tp=8", "28 query heads"),
        ("t5-small", "pp=2", "one tensor"),
        ("llama-3.2-1b", "pp=2,split=16/0", "without blocks"),
        ("llama-3.2-1b", "pp=2,schedule=zero-bubble,recompute=full", "zero-bubble"),
        ("llama-3.2-1b", "cp=2,zero=0", "shard_size"),
    ],
)
def test_a_layout_that_the_code_cannot_take_is_refused(cli, model, fix, named):
    run = cli("estimate", model, "--cluster", "dgx-h100", "--target", "pytorch", "--fix", fix)
    assert (run.status, named in run.err) == (2, True), run.err


@pytest.mark.parametrize("setting", ["optimizer=sgd", "optimizer=adamw-8bit", "optimizer=adafactor", "adapter=lora"])
def test_each_job_gets_a_script_that_compiles(cli, setting, tmp_path):
    plan = tmp_path / "plan.json"
    cli("estimate", "gpt2", "--cluster", "dgx-h100", "--target", "pytorch", "--set", setting, "-o", plan)
    assert cli("export", plan, "-o", tmp_path / "out").status == 0
    script = (tmp_path / "out" / "train.py").read_text()
    compile(script, "train.py", "exec")
    assert setting.partition("=")[2].replace("-", "") in script.lower()
