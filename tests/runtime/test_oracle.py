"""transformers' own code as the oracle of the config readers."""

import json
import random
import re

import pytest
import torch

from planner.model.config import FAMILIES, model_from_config
from planner.model.load import builtin_models, load_model
from planner.plan.job import Job
from planner.plan.towers import frozen_towers
from planner.runtime import hf_module
from planner.workflows.inputs.profile import figures_of, profile

pytestmark = pytest.mark.slow

# Keys whose defaults make no model that transformers itself can run.
NEEDED = {
    "nemotron": {"num_key_value_heads": 8},
    "ministral": {"head_dim": 128},
    "deepseek_v2": {"num_experts_per_tok": 6, "moe_intermediate_size": 1408},
}
SWITCHES = (
    "tie_word_embeddings attention_bias mlp_bias qkv_bias enable_bias do_layer_norm_before qk_layernorm lm_head_bias"
    " layer_norm_elementwise_affine use_parallel_residual bias multi_query new_decoder_architecture"
    " downsample_in_first_stage use_qk_norm use_conv_bias use_bias mamba_proj_bias attention_k_eq_v"
)
SIZES = {
    "vocab_size": (1000, 4099), "intermediate_size": (96, 1000), "num_key_value_heads": (1, 2, 4), "head_dim": (32, 96),
    "max_position_embeddings": (64, 300), "n_inner": (100,), "ffn_dim": (100,), "word_embed_proj_dim": (48,),
    "d_ff": (100,), "d_kv": (24,), "num_decoder_layers": (1, 3), "feed_forward_proj": ("relu", "gated-gelu"),
    "moe_intermediate_size": (40,), "shared_expert_intermediate_size": (72,), "decoder_sparse_step": (2,),
    "mlp_only_layers": ([0],), "n_shared_experts": (1, 3), "q_lora_rank": (None, 24), "kv_lora_rank": (40,),
    "first_k_dense_replace": (0, 2), "type_vocab_size": (1, 3), "patch_size": (8, 32), "layer_type": ("basic",),
    "moe_latent_size": (64,), "n_groups": (2,), "linear_num_key_heads": (4,), "linear_value_head_dim": (32,),
    "index_n_heads": (3,), "hc_mult": (2,), "o_groups": (4,), "shared_intermediate_size": (72,), "num_mel_bins": (128,),
    "interleave_moe_layer_step": (2,), "hidden_size_per_layer_input": (0, 32), "conv_kernel": (2,),
}  # fmt: skip


WRAPPERS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "llama4", "gemma3")
WRAPPERS += ("gemma4", "mistral3", "kimi_k25")
LATENT = ("deepseek", "kimi", "mistral4", "glm4_moe_lite", "glm_moe_dsa")


def shallow(family, layers=2):
    depth = {"num_layers" if family in ("t5", "mt5") else "num_hidden_layers": layers}
    if family in WRAPPERS:
        vision = {"depth": layers} if family.startswith("qwen") else depth
        return {"model_type": family, "text_config": depth, "vision_config": vision}
    own = {
        "resnet": {},
        "whisper": {"encoder_layers": layers, "decoder_layers": layers},
        "nemotron_h": {"hybrid_override_pattern": "M*E-"},
        "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
        "kimi_linear": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
        "deepseek_v4": {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128]},
    }
    keys = own.get(family, depth) | (
        {"full_attention_interval": 2} if family.startswith(("qwen3_5", "qwen3_n")) else {}
    )
    dense = {"first_k_dense_replace": 1} if family.startswith((*LATENT, "glm4_moe")) else {}
    return {"model_type": family, **keys, **dense, **NEEDED.get(family, {})}


def built(config):
    with torch.device("meta"):
        return hf_module.build(config)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_take_transformers_defaults(family):
    config = {"model_type": family, **NEEDED.get(family, {})}
    assert model_from_config(config, family, family).parameters == count(built(config))


@pytest.mark.parametrize("family", FAMILIES)
def test_random_variants_have_transformers_count(family):
    chance, known = random.Random(family), built(shallow(family)).config.to_dict()
    options = dict.fromkeys(SWITCHES.split(), (True, False)) | SIZES
    if family.startswith((*LATENT, "mamba")):  # latent attention has no grouped heads, and other keys size them
        del options["num_key_value_heads"], options["head_dim"]
    if family in ("deepseek_v32", "glm_moe_dsa", "deepseek_v4"):  # the indexer reads the low-rank queries
        options["q_lora_rank"] = (24,)
    if family.endswith(("bert", "berta")):  # untied, transformers 5 keeps a second bias, which nothing uses
        del options["tie_word_embeddings"]
    for _ in range(8):
        keys = {key: chance.choice(values) for key, values in options.items() if key in known and chance.random() < 0.5}
        config = shallow(family, 3) | keys | {"pad_token_id": 1}
        assert model_from_config(config, family, family).parameters == count(built(config)), keys


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_reads_alike_once_transformers_has_saved_it(family):
    module = built(shallow(family))
    saved = json.loads(module.config.to_json_string(use_diff=False))
    if family not in ("t5", "mt5"):  # whose saved config is tied, whatever it was
        assert model_from_config(saved, family, family).parameters == count(module)


@pytest.mark.parametrize("family", [*WRAPPERS, "whisper"])
def test_an_export_freezes_the_towers_that_the_plan_does(family):
    config = shallow(family) | ({"audio_config": {}} if family == "gemma4" else {})
    if family == "gemma3":  # as released
        config["vision_config"] = config["vision_config"] | {"vision_use_head": False}
    model, module = model_from_config(config, family, family), built(config)
    towers = [layer.body for layer in model.layers if layer.body.media]

    def frozen(job):
        return sum(
            each.numel() for name, each in module.named_parameters() if re.search(frozen_towers(model, job), name)
        )

    assert frozen(Job(images=0, audio_seconds=0)) == sum(body.parameters for body in towers)
    kept = sum(body.parameters for body in towers if not body.media.projects)
    assert frozen(Job(images=1, audio_seconds=1, frozen_tower=True)) == pytest.approx(kept, rel=0.01)


def test_gemma_4s_small_models_share_keys_and_hear():
    text = {"num_hidden_layers": 12, "num_kv_shared_layers": 6, "use_double_wide_mlp": True}
    config = {"model_type": "gemma4", "text_config": text, "vision_config": {}, "audio_config": {}}
    assert model_from_config(config, "small", "small").parameters == count(built(config))


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "roberta", "t5", "vit", "resnet"])
def test_each_head_has_transformers_count(family):
    import transformers

    stem = type(built(shallow(family)).config).__name__.removesuffix("Config")
    tasks = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForPreTraining")
    endings = ("Model", "EncoderModel") if family == "t5" else ("Model", "ForImageClassification", *tasks)
    for name in (stem + ending for ending in endings if hasattr(transformers, stem + ending)):
        config = shallow(family) | {"architectures": [name], "num_labels": 2 if "Question" in name else 5}
        assert model_from_config(config, family, family).parameters == count(built(config)), name


@pytest.mark.parametrize("name", builtin_models())
def test_builtins_have_transformers_count_and_module_paths(name):
    model = load_model(name)
    module = built(model.config)
    assert model.parameters == count(module)
    blocks = [layer for layer in model.layers if layer.module and layer.name.split(".")[0] in ("block", "vision")]
    assert all(count(module.get_submodule(layer.module)) == layer.body.parameters for layer in blocks)


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_multimodal_decoder_has_the_flops_of_its_trace(family, tmp_path):
    """Its last block, since the two are given different images."""
    (path := tmp_path / "config.json").write_text(json.dumps(shallow(family)))
    read, traced = (profile(str(path), seq_len=256, from_code=each).model for each in (False, True))
    flops, traced_flops = (figures_of(each.layers[-2].body, each).forward_flops for each in (read, traced))
    assert (read.parameters, read.layers[-2].module) == (traced.parameters, traced.layers[-2].module)
    assert flops == pytest.approx(traced_flops, rel=0.02)


# Where a reader misses what transformers' code saves by more than 5%. The last three have sparse attention.
SAVED_MISSES = dict.fromkeys(("llama4_text", "nemotron", "glm4_moe", "glm4_moe_lite", "whisper"), 0.08)
SAVED_MISSES |= dict.fromkeys(("deepseek_v32", "glm_moe_dsa", "deepseek_v4"), 0.23)
SAVED_MISSES["gpt_oss"] = 0.2  # unfused, its softmax is in 16 bits, and is priced in 32
# The code passes more between blocks: T5's biases, Mamba-2's stream in fp32, Gemma 4's inputs for each block.
WIDER_CUTS = ("t5", "mt5", "mamba2", "gemma4_text")


@pytest.mark.parametrize("family", [each for each in FAMILIES if each not in WRAPPERS])
def test_a_config_has_the_flops_and_activations_of_its_trace(family, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(shallow(family)))
    seq_len = None if family in ("vit", "resnet") else 256
    read, traced = (profile(str(path), seq_len=seq_len, from_code=each).model for each in (False, True))
    unfused = any(each.score_bytes for each in traced.attentions)

    def totals(model, role=None):
        layers = [layer for layer in model.layers if role in (None, layer.role)]
        return list(map(sum, zip(*(figures_of(x.body, model, unfused=unfused) for x in layers), strict=True)))

    assert (read.parameters, read.blocks, read.chained) == (traced.parameters, traced.blocks, traced.chained)
    for role in (None, "block"):
        (flops, saved, cuts), (traced_flops, traced_saved, traced_cuts) = totals(read, role), totals(traced, role)
        assert flops == pytest.approx(traced_flops, rel=0.02)
        if read.scans and family != "minimax":  # the trace has the loose operators that the kernels fuse around a scan
            assert saved < traced_saved
        else:
            assert saved == pytest.approx(traced_saved, rel=SAVED_MISSES.get(family, 0.05))
        assert cuts == pytest.approx(traced_cuts, rel=0.01) or family in WIDER_CUTS
