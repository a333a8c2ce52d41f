"""transformers' own model for a config, with example inputs. No code is taken from the model's repository."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from planner.errors import PlannerError
from planner.model.config import USUAL_SEQ_LEN, typo_hint
from planner.runtime import require
from planner.runtime.user_module import cause_of

_AUTO_CLASSES = (
    "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION",
)  # fmt: skip
_USE_A_FACTORY = "Build it yourself in a factory, and pass file.py:factory."
IMAGE_SIZE = 224
AUDIO_SAMPLES = 160_000  # ten seconds at 16 kHz


def build(config: Mapping[str, Any], dtype: torch.dtype = torch.float32, *, eager_attention: bool = False) -> nn.Module:
    """With random weights, on the default device."""
    require("Building a model from its config", "transformers")
    import transformers
    from transformers.models.auto import modeling_auto

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    # A key with a leading underscore, or one that names an implementation, could make transformers fetch a kernel.
    keys = {key: value for key, value in _without_code(config).items() if key not in ("dtype", "torch_dtype")}
    family = str(keys.pop("model_type", "")).strip().lower()
    family = "deepseek_v3" if family == "kimi_k2" else family  # it is that model under another name
    if family not in transformers.CONFIG_MAPPING:
        message = f"transformers {transformers.__version__} has no model_type {family!r:.60}."
        typo = typo_hint(family, transformers.CONFIG_MAPPING.keys())
        remedy = f"Upgrade transformers, if a later release has it. A repository's code is never run. {_USE_A_FACTORY}"
        raise PlannerError("unknown_architecture", message, typo or remedy)
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in _AUTO_CLASSES]
    usual: list[Any] = [table[family] for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES) if family in table]
    try:
        settings = transformers.AutoConfig.for_model(family, **keys)
        settings.use_cache = settings.get_text_config().use_cache = False
        for name in [each for each in vars(settings) if each.endswith("layerdrop")]:  # every rank must run every layer
            setattr(settings, name, 0.0)
        named = (getattr(transformers, str(name), None) for name in keys.get("architectures") or ())
        fitting = (
            (each, part)
            for each in named
            for part in (settings, getattr(settings, "text_config", None))  # a class may be the decoder alone
            if isinstance(part, getattr(each, "config_class", None) or ())
        )
        chosen, settings = next(fitting, None) or (getattr(transformers, usual[0]), settings)
        options = {"attn_implementation": "eager"} if eager_attention else {}
        model: nn.Module = chosen._from_config(settings, dtype=dtype, **options)  # type: ignore[union-attr]
    except Exception as error:
        message = f"transformers cannot build this {family} model ({cause_of(error)})."
        raise PlannerError("untraceable", message, _USE_A_FACTORY) from error
    if family in ("t5", "mt5") and not keys.get("tie_word_embeddings", family == "t5") and hasattr(model, "lm_head"):
        head = model.get_submodule("lm_head")  # transformers 5 ties it until it loads a checkpoint that differs
        head.weight = nn.Parameter(head.get_parameter("weight").detach().clone())
    return model.train()


def _without_code(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _decoded(value)
        for key, value in config.items()
        if not (str(key).startswith("_") and "remove" not in key)
        and not str(key).endswith("_implementation")
        and key not in ("auto_map", "quantization_config")
    }


def _decoded(value: Any) -> Any:
    """A copy, in which transformers' own spelling of infinity is a number again."""
    if isinstance(value, Mapping):
        return float(value["__float__"]) if "__float__" in value else _without_code(value)
    return [_decoded(each) for each in value] if isinstance(value, list) else value


def _first(settings: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(settings, name, None))), None)


def example_inputs(
    model: nn.Module, batch: int, seq_len: int | None = None, *, images: bool = True
) -> dict[str, Tensor]:
    """Random inputs for what the model's `forward` takes, with labels where they make it compute its loss."""
    settings: Any = model.config
    takes, name, text = signature(model.forward).parameters, type(model).__name__, settings.get_text_config()
    dtype, inputs = next(model.parameters()).dtype, {}
    if "input_ids" in takes or "decoder_input_ids" in takes:
        limit = _first(text, "max_target_positions", "max_position_embeddings", "max_seq_len")
        limit = max(limit or 0, 0)  # -1 says that there is none
        limit = (
            limit - 2 if "roberta" in settings.model_type else limit or (512 if settings.is_encoder_decoder else 2048)
        )
        tokens = torch.randint(3, min(text.vocab_size, 1000), (batch, seq_len or min(limit, USUAL_SEQ_LEN)))
        inputs["input_ids" if "input_ids" in takes else "decoder_input_ids"] = tokens
        if "decoder_input_ids" in takes:
            inputs["decoder_input_ids"] = tokens.clone()
        if "labels" in takes and any(task in name for task in ("LM", "Generation")):
            inputs["labels"] = tokens.clone()
    if images and "pixel_values" in takes:
        with suppress(TypeError, ValueError, AttributeError):  # a tower whose sizes are not spelt as usual gets none
            inputs |= _image_inputs(settings, takes, inputs.get("input_ids"), batch, dtype)
    if "input_features" in takes and "input_ids" not in takes:
        frames = 2 * getattr(settings, "max_source_positions", 1500)
        inputs["input_features"] = torch.randn(batch, getattr(settings, "num_mel_bins", 80), frames, dtype=dtype)
    if "input_values" in takes:
        inputs["input_values"] = torch.randn(batch, AUDIO_SAMPLES, dtype=dtype)
    if name.endswith(("ForImageClassification", "ForSequenceClassification")) and settings.num_labels > 1:
        inputs["labels"] = torch.randint(settings.num_labels, (batch,))
    if not inputs:
        raise PlannerError("untraceable", f"{name} takes no tokens, images or audio.", _USE_A_FACTORY)
    return inputs


def _image_inputs(
    settings: Any, takes: Any, tokens: Tensor | None, batch: int, dtype: torch.dtype
) -> dict[str, Tensor]:
    """One image a sample. In a vision-language model its placeholders overwrite the first of `tokens`."""
    vision = getattr(settings, "vision_config", None) or settings
    size = getattr(vision, "image_size", None) or IMAGE_SIZE
    height, width = size if isinstance(size, tuple | list) else (size, size)
    inputs = {"pixel_values": torch.randn(batch, getattr(vision, "num_channels", 3), height, width, dtype=dtype)}
    placeholder = _first(settings, "image_token_id", "image_token_index")
    if tokens is None or placeholder is None:
        return inputs
    count = _first(settings, "mm_tokens_per_image", "image_seq_length") or _first(
        settings.get_text_config(), "num_image_tokens"
    )
    if "image_grid_thw" in takes:  # patches arrive flattened, as in Qwen-VL
        side = 16 * (_first(vision, "spatial_merge_size") or 1)
        frames = _first(vision, "temporal_patch_size") or 1
        patch = (_first(vision, "in_channels", "num_channels") or 3) * frames * (_first(vision, "patch_size") or 1) ** 2
        inputs = {"pixel_values": torch.randn(batch * side**2, patch, dtype=dtype)}
        inputs["image_grid_thw"], count = torch.tensor([[1, side, side]] * batch), 16**2
    if not count or count >= tokens.shape[1] or ("image_sizes" in takes and hasattr(settings, "image_grid_pinpoints")):
        return {}
    tokens[:, :count] = placeholder
    return inputs | {
        key: (tokens == placeholder).long() for key in ("token_type_ids", "mm_token_type_ids") if key in takes
    }
