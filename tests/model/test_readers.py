"""Config readers, without PyTorch. Counts are those of transformers' own classes for the published configs."""

import json
import subprocess
import sys

import pytest

from planner import PlannerError, load_model
from planner.model.architecture import architecture_of
from planner.model.config import model_from_config
from planner.model.load import builtin_models
from planner.model.record import model_of, profile_of, record_of
from planner.model.shrink import shrunken

LLAMA = {
    "model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3,
    "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 100,
}  # fmt: skip
# Two tables; a block's q and o, k and v, three MLP matrices and two norms; the last norm.
LLAMA_PARAMETERS = 2 * 100 * 64 + 3 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 96 + 2 * 64) + 64
PUBLISHED = {
    "gpt2": 124_439_808, "gpt3-175b": 174_604_259_328, "bert-base": 109_514_298, "bert-large": 335_174_458,
    "resnet-50": 25_557_032, "llama-2-7b": 6_738_415_616, "llama-3.1-8b": 8_030_261_248,
    "llama-3.1-70b": 70_553_706_496, "llama-3.1-405b": 405_853_388_800, "gemma-2-9b": 9_241_705_984,
    "mixtral-8x7b": 46_702_792_704, "deepseek-v3": 671_026_404_352, "t5-11b": 11_307_321_344,
}  # fmt: skip


def read(**keys):
    return model_from_config(LLAMA | keys, "tiny", "config.json")


def refusal(spec):
    with pytest.raises(PlannerError) as caught:
        load_model(spec)
    return caught.value


@pytest.mark.parametrize("name", PUBLISHED)
def test_builtin_counts_are_exact(name):
    assert load_model(name).parameters == PUBLISHED[name]


@pytest.mark.parametrize(
    ("keys", "more"),
    [
        ({}, 0),
        ({"tie_word_embeddings": True}, -100 * 64),
        ({"attention_bias": True}, 3 * (64 + 32 + 32 + 64)),
        ({"mlp_bias": True}, 3 * (96 + 96 + 64)),
        ({"head_dim": 32}, 3 * (2 * 64 * 64 + 2 * 64 * 32)),
        ({"num_key_value_heads": None}, 3 * 2 * 64 * 32),
        ({"architectures": ["LlamaForSequenceClassification"], "id2label": dict.fromkeys("abc")}, (3 - 100) * 64),
        ({"model_type": " Llama"}, 0),
    ],
)
def test_each_key_changes_the_count_as_derived(keys, more):
    assert read(**keys).parameters == LLAMA_PARAMETERS + more


def test_windows_and_dense_layers_follow_the_family():
    windows = [op.attention.window for x in load_model("gemma-2-9b").layers for op in x.body.ops if op.attention]
    assert windows == [4096, None] * 21
    routed = [any(op.experts for op in x.body.ops) for x in load_model("deepseek-v3").layers if x.role == "block"]
    assert routed == [False] * 3 + [True] * 58


def test_the_default_length_is_one_for_training():
    lengths = [load_model(name).default_seq_len for name in ("llama-3.1-8b", "gpt2", "resnet-50")]
    assert lengths == [4096, 1024, None]


@pytest.mark.parametrize("name", builtin_models())
def test_a_builtin_survives_saving_and_shrinking(name, tmp_path):
    model = load_model(name)
    (tmp_path / "profile.json").write_text(json.dumps(profile_of(model)))
    assert load_model(tmp_path / "profile.json").layers == model.layers == model_of(record_of(model)).layers
    small = shrunken(model, tp=2)
    assert small.blocks == model.blocks
    assert small.parameters < min(model.parameters / 10, 2e7)
    assert all(each.kv_heads % 2 == 0 for each in small.attentions) or architecture_of(model).kv_heads == 1


@pytest.mark.parametrize(
    "spec", ["Llama-3.1-8B", "meta-llama/Llama-3.1-8B", "https://huggingface.co/meta-llama/Llama-3.1-8B-Instruct/"]
)
def test_the_ids_of_builtins_resolve_offline(spec, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert load_model(spec).name == "llama-3.1-8b"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_is_read_however_its_config_was_saved(encoding, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=1), encoding, newline="\r\n")
    model = load_model(tmp_path)
    assert (model.name, model.parameters) == (tmp_path.name, LLAMA_PARAMETERS)


@pytest.mark.parametrize(
    ("keys", "code", "named"),
    [
        ({"model_type": "mamba"}, "unknown_architecture", "--from-code"),
        ({"model_type": "lama"}, "unknown_architecture", "'llama'"),
        ({"architectures": ["LlamaForDancing"]}, "unknown_architecture", "LlamaForDancing"),
        ({"hidden_size": -64}, "bad_value", "hidden_size"),
        ({"hidden_size": float("nan")}, "bad_value", "hidden_size"),
        ({"hidden_size": 64.5}, "bad_value", "hidden_size"),
        ({"hidden_size": 66}, "bad_value", "66"),
        ({"vocab_size": "many"}, "bad_value", "vocab_size"),
        ({"vocab_size": True}, "bad_value", "vocab_size"),
        ({"num_key_value_heads": 3}, "bad_value", "num_key_value_heads"),
        ({"tie_word_embeddings": "no"}, "bad_value", "tie_word_embeddings"),
        ({"num_hidden_layers": 10_001}, "over_limit", "10,000"),
        ({"tie_word_embedings": True}, "unknown_key", "tie_word_embeddings"),
        ({"model_type": "mixtral", "num_local_experts": 1}, "bad_value", "num_experts_per_tok"),
        ({"model_type": "gemma2", "layer_types": ["full_attention"]}, "bad_value", "layer_types"),
    ],
)
def test_a_bad_config_is_refused_by_its_key(keys, code, named, tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps(LLAMA | keys))
    error = refusal(tmp_path / "bad.json")
    assert error.code == code
    assert "bad.json" in error.message
    assert named in str(error)


def test_an_unknown_name_gets_the_nearest():
    assert "llama-3.1-8b" in refusal("lama-3.1-8b").remedy


def test_loading_never_runs_code(tmp_path):
    (tmp_path / "net.py").write_text("raise SystemExit")
    assert "planner profile" in refusal(f"{tmp_path}/net.py:build").remedy


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda profile: profile.update(parameters=1), "parameters"),
        (lambda profile: profile.update(format=2), "format 2"),
        (lambda profile: profile["layers"].reverse(), "inputs"),
        (lambda profile: profile["layers"][1].update(body=9), "body 9"),
        (lambda profile: profile["bodies"][1]["ops"][1].update(width_in=-1), "negative"),
        (lambda profile: profile["bodies"][1]["ops"][1].update(kind="magic"), "kind"),
    ],
)
def test_a_damaged_profile_is_refused(damage, named, tmp_path):
    damage(profile := profile_of(read()))
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    assert named in str(refusal(tmp_path / "profile.json"))


def test_reading_a_config_imports_no_torch():
    code = "import sys, planner.workflows.inputs.profile as p; p.profile('t5-11b'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
