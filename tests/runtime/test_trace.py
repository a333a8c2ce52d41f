import json
from dataclasses import replace
from textwrap import dedent

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from planner import load_model
from planner.runtime.user_module import FactoryFile
from planner.workflows.inputs.profile import figures_of, profile

TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
WITH_IMAGES = {
    "llava": {
        "text_config": {"model_type": "llama", "vocab_size": 32064, **TINY},
        "vision_config": {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14, **TINY},
    },
    "gemma3": {"text_config": TINY, "vision_config": {"image_size": 448, "patch_size": 14, **TINY}},
    "qwen2_5_vl": {"text_config": {"num_hidden_layers": 2}, "vision_config": {"depth": 2, "out_hidden_size": 8192}},
}
DECODER = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(y.transpose(1, 2).flatten(2))

def build():
    net = nn.Sequential(nn.Embedding(50, 32), Block(), Block(), nn.Linear(32, 50, bias=False))
    net[3].weight = net[0].weight
    return net, torch.zeros(3, 24, dtype=torch.long)
"""


@pytest.fixture
def factory(tmp_path):
    def write(code):
        (tmp_path / "net.py").write_text("import torch\nfrom torch import nn\n" + dedent(code))
        return f"{tmp_path / 'net.py'}:build"

    return write


def traced_config(tmp_path, config, **options):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return profile(str(tmp_path / "config.json"), from_code=True, **options)


def blocks(model):
    return [layer for layer in model.layers if layer.role == "block"]


@pytest.mark.parametrize("name", ["mlp.py:build", "diffusion.py:unet"])
def test_a_trace_agrees_with_a_real_forward_pass(examples, name):
    module, inputs = FactoryFile.named(f"{examples}/{name}").load()()
    weights, saved = {each.data_ptr() for each in module.bfloat16().parameters()}, {}

    def pack(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    inputs = [each.bfloat16() if each.is_floating_point() else each for each in inputs]
    with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(pack, lambda each: each):
        loss = module(*inputs)
    document, batch = profile(f"{examples}/{name}").document(), len(inputs[0])
    assert loss.requires_grad
    assert document["parameters"] == sum(each.numel() for each in module.parameters())
    assert batch * sum(layer["forward_flops"] for layer in document["layers"]) == counter.get_total_flops()
    assert batch * sum(x["saved_bytes"] for x in document["layers"]) == pytest.approx(sum(saved.values()), rel=0.03)


def test_skip_connections_cross_the_cuts(examples):
    profiled = profile(f"{examples}/diffusion.py:unet")
    crossing = {layer.name: profiled.figures[layer.body].output_bytes / 2 for layer in profiled.model.layers}
    first, second, bottom = 32 * 32 * 32, 64 * 16 * 16, 64 * 8 * 8
    assert crossing["middle"] == first + second + bottom
    assert crossing["up.1"] == first
    assert not profiled.model.chained


def test_a_diffusion_transformer_splits_all_but_its_modulation(examples):
    model = profile(f"{examples}/diffusion.py:dit").model
    assert len(blocks(model)) == 4
    assert len({layer.body for layer in blocks(model)}) == 1
    splits = {op.name: op.split for op in blocks(model)[0].body.ops if op.kind == "matmul"}
    columns = dict.fromkeys(("query", "key", "value", "mlp.0"), "column")
    assert splits == {"modulation": "none", "out": "row", "mlp.2": "row", **columns}


def test_a_shared_weight_counts_once_and_a_fused_projection_is_not_split(factory):
    model = profile(factory(DECODER)).model
    assert model.parameters == 50 * 32 + 2 * (33 * 96 + 33 * 32)
    assert model.layers[-1].body.ops[0].tied_parameters == 50 * 32
    assert {op.split for body in model.bodies for op in body.ops} == {"none"}
    assert [(each.heads, each.causal) for each in model.attentions] == [(2, True)]


def test_a_saved_profile_rescales_to_what_a_new_trace_gives(cli, factory, tmp_path):
    cli("profile", factory(DECODER), "-o", tmp_path / "short.json")
    rescaled, fresh = (
        replace(load_model(tmp_path / "short.json"), default_seq_len=96),
        profile(factory(DECODER), seq_len=96),
    )
    for old, new in zip(rescaled.layers, fresh.model.layers, strict=True):
        assert figures_of(old.body, rescaled) == pytest.approx(fresh.figures[new.body])
    assert cli("estimate", tmp_path / "short.json", "--cluster", "dgx-h100", "--seq-len", 96).status == 0


def test_a_profile_that_cannot_rescale_refuses(cli, factory, tmp_path):
    code = """
    def build():
        return nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(32, 2)), torch.zeros(1, 8, dtype=torch.long)
    """
    assert "only at this length" in cli("profile", factory(code), "-o", tmp_path / "fixed.json").out
    run = cli("estimate", tmp_path / "fixed.json", "--cluster", "dgx-h100", "--seq-len", 16)
    assert (run.status, "only at 8 tokens" in run.err) == (2, True)


def test_pytorchs_own_encoder_has_its_copied_layers(factory):
    code = """
    def build():
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        return nn.TransformerEncoder(layer, 3), torch.zeros(2, 16, 64)
    """
    model = profile(factory(code)).model
    assert (model.blocks, model.parameters) == (3, 3 * (4 * 65 * 64 + 65 * 128 + 129 * 64 + 4 * 64))


@pytest.mark.parametrize(("between", "chained"), [("nn.ReLU()", True), ("nn.AvgPool1d(1)", False)])
def test_only_activations_may_lie_between_the_blocks_of_a_chain(factory, between, chained):
    code = f"def build(): return nn.Sequential(nn.Linear(4, 4), {between}, nn.Linear(4, 4)), torch.zeros(1, 4)"
    assert profile(factory(code)).model.chained == chained


def test_no_weight_is_allocated(factory):
    code = "def build():\n    return nn.Linear(2**20, 2**20, bias=False), torch.zeros(1, 2**20)"
    assert profile(factory(code)).model.parameters == 2**40


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def build(): raise OSError('no weights here')", ["line 3", "no weights here"]),
        ("import absent_package", ["absent_package"]),
        ("def build(: pass", ["SyntaxError"]),
        ("def built(): pass", ["Did you mean 'built'"]),
        ("def build(): return nn.Linear(2, 2)", ["(module, inputs)"]),
        ("def build(): return nn.ReLU(), torch.zeros(1, 2)", ["no parameters"]),
        ("def build(): return nn.Bilinear(2, 2, 2), (torch.zeros(1, 2), torch.zeros(3, 2))", ["[1, 3]", "batch"]),
        ("def build(): return nn.Sequential(nn.Linear(2, 3), nn.Linear(4, 2)), torch.zeros(1, 2)", ["'1'", "addmm"]),
        (
            """
            class Picky(nn.Linear):
                def forward(self, x):
                    return super().forward(x).nonzero()
            def build(): return nn.Sequential(Picky(2, 2)), torch.zeros(1, 2)
            """,
            ["module '0' (Picky)", "aten.nonzero"],
        ),
    ],
)
def test_what_cannot_be_traced_is_named(cli, factory, code, words):
    run = cli("profile", factory(code))
    assert run.status == 2
    assert all(word in run.err for word in words), run.err


def test_a_factorys_prints_stay_out_of_the_json(cli, factory):
    run = cli("profile", factory(f"print('loading')\n{DECODER}"), "--json")
    assert (run.json["name"], run.err) == ("net", "loading\n")


@pytest.mark.slow
def test_measured_times_replace_the_roofline_on_their_device_only(cli, examples, tmp_path):
    measured = cli("profile", f"{examples}/diffusion.py:unet", "--measure", "--json").json
    assert all(body["measured"][0]["backward_s"] > 0 for body in measured["bodies"])
    for body in measured["bodies"]:
        body["measured"][0] |= {"device": "h100-sxm", "precision": "bf16", "forward_s": 1, "backward_s": 2}
    (tmp_path / "profile.json").write_text(json.dumps(measured))
    flags = ["--global-batch", 2, "--fix", "micro_batch=2,zero=2", "--target", "pytorch", "--json"]
    same, other = (
        cli("estimate", tmp_path / "profile.json", "--cluster", each, *flags).json["prediction"]["step_time_s"]
        for each in ("1xh100-sxm", "1xl40s")
    )
    assert same == pytest.approx(3 * len(measured["layers"]), rel=0.05)
    assert other < 1


@pytest.mark.slow
def test_whisper_carries_its_encoders_output_beside_the_decoders(tmp_path):
    profiled = traced_config(tmp_path, {"model_type": "whisper"})
    model, width = profiled.model, 384
    assert (model.parameters, model.blocks, model.tied) == (37_760_640, 8, True)  # whisper-tiny
    assert profiled.figures[blocks(model)[5].body].output_bytes == 2 * width * (1500 + 448)


@pytest.mark.slow
@pytest.mark.parametrize("family", WITH_IMAGES)
def test_a_vision_language_model_has_both_stacks(cli, family, tmp_path):
    profiled = traced_config(tmp_path, {"model_type": family, **WITH_IMAGES[family]}, seq_len=1024)
    assert ["language_model" in layer.name for layer in blocks(profiled.model)] == [False, False, True, True]
    assert {each.causal for each in profiled.model.attentions} == {True, False}
    (tmp_path / "profile.json").write_text(json.dumps(profiled.document()))
    assert cli("estimate", tmp_path / "profile.json", "--cluster", "dgx-h100").status == 0


@pytest.mark.slow
def test_a_mixture_routes_its_rows(tmp_path):
    model = traced_config(tmp_path, {"model_type": "mixtral", **TINY, "num_key_value_heads": 2}, seq_len=64).model
    routed = [op for op in blocks(model)[0].body.ops if op.experts and op.kind in ("dispatch", "matmul", "combine")]
    assert [(op.kind, op.experts, op.rows.at(64)) for op in routed] == [
        (kind, 8, 2 * 64) for kind in ("dispatch", "matmul", "matmul", "combine")
    ]


@pytest.mark.slow
def test_a_configs_own_code_is_never_run(cli, tmp_path):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"}}
    for family, status in (("theirs", 2), ("llama", 0)):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **TINY, **code}))
        assert cli("profile", tmp_path, "--from-code").status == status
    assert not (tmp_path / "ran").exists()
