"""The PyTorch modules behind each operator, by their paths in transformers' own code, and PEFT's way to name them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from planner.errors import PlannerError
from planner.model.architecture import architecture_of
from planner.model.graph import Layer, Model, Op

ALL_LINEAR = "all-linear"
_EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")
_PLAIN_NAME = re.compile(r"[\w.-]+")


class Module(NamedTuple):
    path: str
    share: float  # of the operator's outputs, and so of its parameters


# For each operator its modules, in the order of its outputs. Paths start at the block, or else at the model's trunk.
_LLAMA = {
    "tokens": "embed_tokens", "final_norm": "norm",
    "attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm",
    "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj", "attention_out": "self_attn.o_proj",
    "qk_norm": "self_attn.q_norm self_attn.k_norm",
    "q": "self_attn.q_proj", "q_down": "self_attn.q_a_proj", "q_up": "self_attn.q_b_proj",
    "kv_down": "self_attn.kv_a_proj_with_mqa", "kv_up": "self_attn.kv_b_proj",
    "q_norm": "self_attn.q_a_layernorm", "kv_norm": "self_attn.kv_a_layernorm",
    "gate_up": "mlp.gate_proj mlp.up_proj", "up": "mlp.up_proj", "down": "mlp.down_proj",
    "router": "mlp.gate", "expert_gate_up": "mlp.experts.gate_up_proj", "expert_down": "mlp.experts.down_proj",
    "shared_gate_up": "mlp.shared_experts.gate_proj mlp.shared_experts.up_proj",
    "shared_down": "mlp.shared_experts.down_proj",
}  # fmt: skip
_AFTER_BRANCHES = {
    "attention_out_norm": "post_attention_layernorm", "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}  # fmt: skip
_BLOOM = {
    "tokens": "word_embeddings", "embedding_norm": "word_embeddings_layernorm", "final_norm": "ln_f",
    "qkv": "self_attention.query_key_value", "attention_out": "self_attention.dense",
    "up": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h",
}  # fmt: skip
_BERT = {
    "tokens": "embeddings.word_embeddings", "positions": "embeddings.position_embeddings",
    "qkv": "attention.self.query attention.self.key attention.self.value", "attention_out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm", "mlp_norm": "output.LayerNorm",
    "up": "intermediate.dense", "down": "output.dense",
}  # fmt: skip
_FAMILIES = {
    "gpt2": {
        "tokens": "wte", "positions": "wpe", "final_norm": "ln_f", "attention_norm": "ln_1", "mlp_norm": "ln_2",
        "qkv": "attn.c_attn", "attention_out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj",
    },
    "gpt_neox": _BLOOM | {
        "tokens": "embed_in", "final_norm": "final_layer_norm",
        "qkv": "attention.query_key_value", "attention_out": "attention.dense",
    },
    "opt": {
        "positions": "embed_positions", "final_norm": "final_layer_norm", "attention_norm": "self_attn_layer_norm",
        "mlp_norm": "final_layer_norm", "attention_out": "self_attn.out_proj", "up": "fc1", "down": "fc2",
    },
    "mpt": {
        "tokens": "wte", "final_norm": "norm_f", "attention_norm": "norm_1", "mlp_norm": "norm_2",
        "qkv": "attn.Wqkv", "attention_out": "attn.out_proj", "up": "ffn.up_proj", "down": "ffn.down_proj",
    },
    "phi": {"final_norm": "final_layernorm", "attention_out": "self_attn.dense", "up": "mlp.fc1", "down": "mlp.fc2"},
    "phi3": {"qkv": "self_attn.qkv_proj", "gate_up": "mlp.gate_up_proj"},
    "qwen2_moe": {
        "shared_gate_up": "mlp.shared_expert.gate_proj mlp.shared_expert.up_proj",
        "shared_down": "mlp.shared_expert.down_proj", "shared_gate": "mlp.shared_expert_gate",
    },
    "gpt_oss": {"router": "mlp.router"},
    "bloom": _BLOOM, "falcon": _BLOOM, "bert": _BERT, "roberta": _BERT, "xlm-roberta": _BERT,
}  # fmt: skip
_AT_THE_ROOT = ("lm_head", "classifier")


@lru_cache(maxsize=64)
def _names(model: Model) -> dict[str, str]:
    shape = architecture_of(model)
    if shape is None or shape.kind == "encoder-decoder":
        return {}
    placed = _AFTER_BRANCHES if shape.norm_placement in ("output", "sandwich") else {}
    return _LLAMA | placed | _FAMILIES.get(shape.family, {})


def modules_of(model: Model, layer: Layer, op: Op) -> tuple[Module, ...]:
    """The modules that own the operator's weights. One whose name is not known goes by the operator's."""
    is_traced = op.saved_bytes is not None
    names = (op.name if is_traced else _names(model).get(op.name, op.name)).split()
    if op.kind == "matmul" and len(names) != op.parts:
        names = [op.name] * op.parts
    parent = layer.module
    if not (parent or is_traced or op.name in _AT_THE_ROOT):
        first_block = next(each.module for each in model.layers if each.role == "block")
        parent = first_block.rsplit(".", 2)[0].removesuffix(".encoder")
    widths = _widths(layer, op, len(names))
    return tuple(
        Module(f"{parent}.{name}".lstrip("."), width / sum(widths)) for name, width in zip(names, widths, strict=True)
    )


def _widths(layer: Layer, op: Op, parts: int) -> list[int]:
    """The relative widths of an operator's parts: equal, unless they are queries, keys and values."""
    attention = next((each.attention for each in layer.body.ops if each.attention), None)
    if op.name != "qkv" or parts != 3 or not attention:
        return [1] * parts
    keys = attention.kv_heads * attention.head_dim
    values = attention.kv_heads * attention.value_dim
    return [op.width_out - keys - values, keys, values]


def is_linear(op: Op) -> bool:
    """Whether PEFT's all-linear takes the operator, in a block. It leaves out routers and stacked experts."""
    return op.kind == "matmul" and not op.experts and op.name != "router"


def is_named_in_full(model: Model) -> bool:
    """Whether the path of every linear layer in the blocks is known."""
    ops = {op for layer in model.layers if layer.role == "block" for op in layer.body.ops if op.kind == "matmul"}
    names = _names(model)
    return all(op.saved_bytes is not None or len(names.get(op.name, "").split()) == op.parts for op in ops)


def names_experts(model: Model, name: str) -> bool:
    """Whether PEFT puts adapters on the model's stacked experts for this target."""
    return bool(model.experts) and any(each in name if is_pattern(name) else each == name for each in _EXPERT_NAMES)


def is_pattern(name: str) -> bool:
    return not _PLAIN_NAME.fullmatch(name)


@lru_cache(maxsize=256)
def _compiled(name: str) -> re.Pattern[str]:
    try:
        return re.compile(name)
    except (re.error, RecursionError, OverflowError) as error:
        message = f"'{name:.80}' is neither a module's name nor a regular expression: {error}."
        raise PlannerError("bad_value", message, "Write it as PEFT takes it.") from None


def is_called(path: str, name: str) -> bool:
    """PEFT's match: a plain name is the end of the module's path, and a regular expression the whole of it."""
    if is_pattern(name):
        return _compiled(name).fullmatch(path) is not None
    return path == name or path.endswith(f".{name}")


def pattern_of(names: Iterable[str]) -> str:
    """One regular expression for the whole paths that any of the names calls."""
    return "|".join(f"(?:{name})" if is_pattern(name) else rf"(?:.*\.)?{re.escape(name)}" for name in names)


def lies_in(path: str, names: Iterable[str]) -> bool:
    """Whether one of the names calls the module, or a module around it."""
    return any(is_called(each, name) for name in names for each in _lineage(path))


def unknown_names(model: Model, names: Iterable[str]) -> list[str]:
    """Those of the names that call no module whose path is known."""
    paths = [path for _, path in weighted_modules(model)]
    return [name for name in names if name != ALL_LINEAR and not any(lies_in(path, [name]) for path in paths)]


def _lineage(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(".")[0]


def weighted_modules(model: Model) -> Iterator[tuple[Op, str]]:
    """Every module with weights, as its operator and its path."""
    for layer in model.layers:
        for op in layer.body.ops:
            if op.parameters or op.tied_parameters:
                yield from ((op, module.path) for module in modules_of(model, layer, op))
