"""Megatron's own parser, and its model's logits on a CPU beside those of transformers.

The device's generation and Transformer Engine's version are stubbed. The model runs on Megatron's plain PyTorch layers.
"""

import io
import os
import re
import sys
from contextlib import ExitStack, redirect_stdout
from unittest import mock

import torch
from checking import fake_world, reference_model, same
from megatron.core import parallel_state, tensor_parallel, utils
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import multi_latent_attention, transformer_config
from megatron.training import arguments as parser
from megatron.training.argument_utils import core_transformer_config_from_args, gpt_config_from_args
from megatron_mixers import check_mixer
from packaging.version import Version
from safetensors.torch import load_file

LOGIT_TOLERANCE = 1e-3  # in fp32, of logits near 1
GENERATIONS = {"hopper": 9, "blackwell": 10}
OFFSET_NORMS = "--apply-layernorm-1p"  # the plain layers lack it, so their weights are given the 1
FUSIONS = ("rope", "bias-swiglu", "bias-gelu", "bias-dropout", "masked-softmax", "gradient-accumulation")
# Megatron's names for a block's weights, and those of transformers that it holds one above the other.
BLOCK = {
    "input_layernorm": ["input_layernorm"],
    "pre_mlp_layernorm": ["post_attention_layernorm"],
    "self_attention.linear_proj": ["self_attn.o_proj"],
    "self_attention.linear_q_proj": ["self_attn.q_proj"],
    "self_attention.linear_q_down_proj": ["self_attn.q_a_proj"],
    "self_attention.linear_q_up_proj": ["self_attn.q_b_proj"],
    "self_attention.linear_kv_down_proj": ["self_attn.kv_a_proj_with_mqa"],
    "self_attention.linear_kv_up_proj": ["self_attn.kv_b_proj"],
    "self_attention.q_layernorm": ["self_attn.q_norm", "self_attn.q_a_layernorm"],
    "self_attention.k_layernorm": ["self_attn.k_norm"],
    "self_attention.kv_layernorm": ["self_attn.kv_a_layernorm"],
    "mlp.router": ["mlp.gate", "mlp.router", "block_sparse_moe.gate"],
}


def parse(case, words=None):
    """The validated arguments and the model's config. Two fusions need Transformer Engine itself."""
    words = [word for word in words or case.arguments if word != "--moe-permute-fusion"] + ["--no-rope-fusion"]
    required = re.search(r"transformer-engine>=([\d.]+)", (case.folder / "launch.sh").read_text())[1]
    engine = max(Version(required), Version("2.18"))  # the last with the unstable loss, unless the export needs a later
    with ExitStack() as stubs:
        stubs.enter_context(mock.patch.object(sys, "argv", words))
        stubs.enter_context(mock.patch.dict(os.environ, WORLD_SIZE=str(case.devices)))
        stubs.enter_context(mock.patch.object(utils, "get_te_version", return_value=engine))
        generation = GENERATIONS[case.architecture]
        stubs.enter_context(mock.patch.object(parser, "get_device_arch_version", return_value=generation))
        stubs.enter_context(mock.patch.object(torch.cuda, "get_device_capability", return_value=(generation, 0)))
        stubs.enter_context(mock.patch.object(transformer_config, "_validate_dsa_kernel_backend_dependencies"))
        stubs.enter_context(redirect_stdout(io.StringIO()))
        arguments = parser.validate_args(parser.parse_args())
        return arguments, core_transformer_config_from_args(arguments)


def mlp_weight(theirs, name):
    """A weight of an MLP or an expert, from a block of transformers."""
    expert, matmul, kind = re.fullmatch(r"mlp\.(.*)linear_fc([12])\.(\w+)", name).groups()
    number = re.search(r"\d+", expert)
    if number and "mlp.experts.down_proj" in theirs:  # stacked; gpt-oss, which has biases, interleaves gate and up
        stacked = "mlp.experts." + ("gate_up_proj" if matmul == "1" else "down_proj")
        weight = theirs[f"{stacked}_bias"][int(number[0])] if kind == "bias" else theirs[stacked][int(number[0])]
        if "mlp.router.weight" in theirs:
            weight = weight.t()
        return torch.cat([weight[::2], weight[1::2]]) if matmul == "1" and f"{stacked}_bias" in theirs else weight
    owner = rf"experts\.{number[0]}\." if number else r"shared_experts?\." if expert else ""
    parts = ("gate_up_proj|gate_proj|w1", "up_proj|w3") if matmul == "1" else ("down_proj|w2",)
    patterns = [rf"(mlp|block_sparse_moe)\.{owner}({part})\.{kind}" for part in parts]
    return torch.cat([theirs[key] for pattern in patterns for key in theirs if re.fullmatch(pattern, key)])


def block_weight(theirs, name, config):
    module, _, kind = name.rpartition(".")
    if module == "self_attention.linear_qkv":  # each group of queries is followed by its key and its value
        groups = config.num_query_groups
        sizes = [heads * config.kv_channels for heads in (config.num_attention_heads, groups, groups)]
        fused = theirs.get(f"self_attn.qkv_proj.{kind}")
        parts = [theirs[f"self_attn.{each}_proj.{kind}"] for each in "qkv"] if fused is None else fused.split(sizes)
        return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)
    if "linear_fc" in name:
        return mlp_weight(theirs, name)
    others = {
        "softmax_offset": ["self_attn.sinks"],
        "expert_bias": ["mlp.gate.e_score_correction_bias"],
        "gate_weight": ["mlp.shared_expert_gate.weight"],
    }
    keys = others.get(kind) or [f"{each}.{kind}" for each in BLOCK[module]]
    return next(theirs[key] for key in keys if key in theirs)


def load_weights(model, weights, norm_offset):
    weights = {name.replace("feed_forward", "mlp"): each for name, each in weights.items()}
    ends = {
        "embedding.word_embeddings.weight": weights["model.embed_tokens.weight"],
        "decoder.final_layernorm.weight": weights["model.norm.weight"],
        "decoder.final_layernorm.bias": weights.get("model.norm.bias"),
        "output_layer.weight": weights.get("lm_head.weight"),
    }
    biases = [(name, each) for name, each in model.named_buffers() if name.endswith("expert_bias")]
    for name, weight in (*model.named_parameters(), *biases):
        if block := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name):
            prefix = f"model.layers.{block[1]}."
            theirs = {key.removeprefix(prefix): each for key, each in weights.items() if key.startswith(prefix)}
            found = block_weight(theirs, block[2], model.config)
        else:
            found = ends[name]
        same(weight.shape, found.shape, name)
        weight.copy_(found + norm_offset * name.endswith("layernorm.weight"))


class LatentAttention(torch.nn.Module):
    """Stands in for Transformer Engine's kernel: Megatron's plain one has no values narrower than the keys."""

    def __init__(self, *, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, *tensors, **_):
        q, k, v = (each.permute(1, 2, 0, 3) for each in tensors[:3])
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        return out.permute(2, 0, 1, 3).flatten(2)


def build(case):
    """The model that pretrain_gpt.py makes of the export's flags, in fp32 and without fused kernels."""
    dropped = ("--bf16", "--moe-grouped-gemm", OFFSET_NORMS)
    words = [word for word in case.arguments if word not in dropped] + [f"--no-{each}-fusion" for each in FUSIONS]
    words += ["--use-cpu-initialization", "--no-persist-layer-norm", "--transformer-impl", "local"]
    arguments, config = parse(case, [*words, "--attention-backend", "auto"])
    made = gpt_config_from_args(arguments, config)
    names = ("position_embedding_type", "rotary_percent", "rotary_base", "rope_scaling", "rope_scaling_factor")
    names += ("seq_len_interpolation_factor", "share_embeddings_and_output_weights", "vocab_size")
    layers = get_gpt_decoder_block_spec(config, False, config.normalization, config.qk_l2_norm)
    for layer in layers.layer_specs if config.multi_latent_attention else ():
        layer.submodules.self_attention.submodules.core_attention = LatentAttention
    return GPTModel(
        config, layers, max_sequence_length=made.seq_length, **{name: getattr(made, name) for name in names}
    )


class OnCpu(torch.overrides.TorchFunctionMode):
    """Keeps on the CPU every tensor that Megatron would put on its GPU."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if function in (torch.Tensor.cuda, torch.Tensor.record_stream):
            return arguments[0]
        if "device" in keywords:
            keywords["device"] = "cpu"
        if function is torch.Tensor.to:
            arguments = ["cpu" if isinstance(each, torch.device | str) else each for each in arguments]
        return function(*arguments, **keywords)


def check_logits(case):
    """They agree with transformers' on the same weights, unless the export says that the model differs."""
    if {"--experimental-attention-variant", "--hybrid-layer-pattern"} & set(case.arguments):
        check_mixer(*parse(case), reference_model(case).config)
        return
    if case.model.get("q_lora_rank", 0) is None:  # only Transformer Engine's layers build it
        same(any("norm before the queries" in each for each in case.differences), True, "the declared difference")
        return
    multi_latent_attention.QuantizedTensor = ()  # a class of Transformer Engine, of which no tensor is an instance
    reference = reference_model(case)
    reference.save_pretrained(case.folder / "model")
    tokens = torch.randint(reference.config.vocab_size, (1, case.job.seq_len))
    positions = torch.arange(case.job.seq_len)[None]
    streams = dict.fromkeys(("Stream", "stream", "current_stream"), mock.MagicMock())
    streams["is_current_stream_capturing"] = lambda: False
    with (
        fake_world(case),
        torch.no_grad(),
        OnCpu(),
        mock.patch.multiple(torch.cuda, current_device=lambda: 0, **streams),
    ):
        tensor_parallel.get_cuda_rng_tracker = mock.MagicMock()  # for dropout, which is off
        parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
        try:
            model = build(case).eval()
            load_weights(model, load_file(case.folder / "model" / "model.safetensors"), OFFSET_NORMS in case.arguments)
            error = (model(tokens, positions, None) - reference(tokens).logits).abs().max().item()
        finally:
            parallel_state.destroy_model_parallel()
    print(f"  {case.folder.name}: logits differ by {error:.1e} {' '.join(case.differences)}", flush=True)
    same(error > LOGIT_TOLERANCE, bool(case.differences), "whether the logits differ")
