"""The vision and audio towers that multimodal models put before their decoders, each read from its own table."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from planner.model.dimensions import Architecture
from planner.model.families.common import activation, head_size
from planner.model.graph import Attention, Media, Op
from planner.model.keys import Keys
from planner.model.parts import linear, norm, weights
from planner.model.tower import Tower

USUAL_IMAGE_SIZE = 1024  # pixels on a side, for a tower that takes any size
AUDIO_SECONDS = 30
GEMMA_AUDIO_TOKENS_PER_S = 25
_QWEN_PATH = "model.visual.blocks"


def _encoder(keys: Keys, family: str, path: str, layers: int, hidden: int, heads: int, ffn: int) -> Architecture:
    """A vision transformer's blocks, with biases and layer norms."""
    hidden = keys.count("embed_dim" if family == "qwen2_vl" else "hidden_size vt_hidden_size", hidden)
    heads = keys.count("num_attention_heads num_heads vt_num_attention_heads", heads)
    return Architecture(
        family=family,
        kind="encoder",
        layers=keys.layers("num_hidden_layers depth vt_num_hidden_layers", layers),
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=head_size(keys, hidden, heads),
        ffn=keys.count("intermediate_size vt_intermediate_size", ffn),
        vocab=1,
        max_positions=1,
        tied=False,
        causal=False,
        gated=False,
        activation=activation(keys, "hidden_act hidden_activation", "gelu"),
        norm="layer_norm",
        norm_vectors=2,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        block_path=path,
    )


def _like_llama(shape: Architecture) -> Architecture:
    return replace(shape, gated=True, norm="rms_norm", norm_vectors=1, qkv_bias=False, out_bias=False, mlp_bias=False)


def _patches(keys: Keys, shape: Architecture, patch: int, bias: bool, frames: int = 1) -> Op:
    channels = keys.count("num_channels in_channels in_chans", 3)
    return linear("patches", channels * frames * patch**2, shape.hidden, bias)


def _positions(shape: Architecture, vectors: int) -> Op:
    return Op("positions", "add", shape.hidden, shape.hidden, parameters=vectors * shape.hidden)


def _two_layers(width_in: int, width: int, width_out: int, bias: bool, name: str = "projector") -> list[Op]:
    return [
        linear(f"{name}_up", width_in, width, bias),
        Op(f"{name}_activation", "gelu", width, width),
        linear(f"{name}_down", width, width_out, bias),
    ]


def _any_size(patch: int, merge: int) -> Media:
    """Of a tower that takes an image at its own size, and merges merge × merge patches into a token."""
    side = max(1, USUAL_IMAGE_SIZE // (patch * merge))
    return Media("image", side * patch * merge, side**2, "native")


def _qwen_tower(keys: Keys, shape: Architecture, patch: int, width_out: int, *, bias: bool) -> Tower:
    patch = keys.count("patch_size", patch)
    merge = keys.count("spatial_merge_size", 2)
    media = _any_size(patch, merge)
    merged = shape.hidden * merge**2
    return Tower(
        shape=replace(shape, fused_qkv=True),
        media=media,
        rows=media.tokens * merge**2,
        stem=[_patches(keys, shape, patch, bias, keys.count("temporal_patch_size", 2))],
        tail=[norm(shape, "projector_norm")],
        projector=_two_layers(merged, merged, width_out, True),
    )


def qwen2(keys: Keys) -> Tower:
    shape = _encoder(keys, "qwen2_vl", _QWEN_PATH, 32, 1280, 16, 1)
    shape = replace(shape, ffn=int(shape.hidden * keys.number("mlp_ratio", 4)))
    return _qwen_tower(keys, shape, 14, keys.count("hidden_size", 3584), bias=False)


def qwen2_5(keys: Keys) -> Tower:
    shape = _encoder(keys, "qwen2_5_vl", _QWEN_PATH, 32, 3584, 16, 3420)
    window = max(1, keys.count("window_size", 112) // keys.count("patch_size", 14)) ** 2
    whole = keys.items("fullatt_block_indexes", int, [7, 15, 23, 31])
    windows = tuple(None if index in whole else window for index in range(shape.layers))
    shape = replace(shape, gated=True, norm="rms_norm", norm_vectors=1, windows=windows, chunked=True)
    return _qwen_tower(keys, shape, 14, keys.count("out_hidden_size", 3584), bias=False)


def qwen3(keys: Keys, deep_stack: bool) -> Tower:
    """With a deep stack, some blocks' outputs have projectors of their own."""
    shape = _encoder(keys, "qwen3_vl", _QWEN_PATH, 27, 1152, 16, 4304)
    tower = _qwen_tower(keys, shape, 16, keys.count("out_hidden_size", 3584), bias=True)
    merged = tower.projector[0].width_in
    projector = list(tower.projector)
    for index in keys.items("deepstack_visual_indexes", int, [8, 16, 24]) if deep_stack else ():
        name = f"deep_{index}"
        projector += [norm(shape, f"{name}_norm", merged)]
        projector += _two_layers(merged, merged, tower.projector[-1].width_out, True, name)
    stem = [*tower.stem, _positions(shape, keys.count("num_position_embeddings", 2304))]
    return replace(tower, stem=stem, projector=projector)


def moonvit(keys: Keys, width_out: int) -> Tower:
    shape = _encoder(keys, "kimi_k25", "model.vision_tower.layers", 27, 1152, 16, 4304)
    patch = keys.count("patch_size", 14)
    merge = keys.items("merge_kernel_size", int) or [2, 2]
    if min(merge) < 1:
        keys.refuse(f"merge_kernel_size is {merge!r:.60}", "Write two whole numbers above 0.")
    media = _any_size(patch, merge[0])
    table = keys.count("pos_emb_height init_pos_emb_height", 64) * keys.count("pos_emb_width init_pos_emb_width", 64)
    merged = shape.hidden * prod(merge)
    return Tower(
        shape=shape,
        media=media,
        rows=media.tokens * prod(merge),
        stem=[_patches(keys, shape, patch, True), _positions(shape, table)],
        tail=[norm(shape, "final_norm"), norm(shape, "projector_norm")],
        projector=_two_layers(merged, merged, width_out, True),
    )


def pixtral(keys: Keys, width_out: int, merge: int, bias: bool, patch: int = 16) -> Tower:
    shape = _like_llama(_encoder(keys, "pixtral", "model.vision_tower.transformer.layers", 24, 1024, 16, 4096))
    patch = keys.count("patch_size", patch)
    media = _any_size(patch, merge)
    return Tower(
        shape=shape,
        media=media,
        rows=media.tokens * merge**2,
        stem=[_patches(keys, shape, patch, False), norm(shape, "stem_norm")],
        tail=[norm(shape, "projector_norm")],
        projector=[
            linear("projector_merge", shape.hidden * merge**2, shape.hidden, False),
            *_two_layers(shape.hidden, width_out, width_out, bias),
        ],
    )


def llama4(keys: Keys, width_out: int) -> Tower:
    shape = _encoder(keys, "llama4", "vision_model.model.layers", 34, 768, 16, 5632)
    patch = keys.count("patch_size", 14)
    size = keys.count("image_size", 448, least=patch)
    patches = (size // patch) ** 2
    tokens = max(1, int(patches * keys.share("pixel_shuffle_ratio", 0.5) ** 2))
    adapted = keys.count("projector_output_dim", 4096)
    return Tower(
        shape=shape,
        media=Media("image", size, tokens, "tiled"),
        rows=patches + 1,
        stem=[_patches(keys, shape, patch, False), _positions(shape, patches + 2), norm(shape, "stem_norm")],
        tail=[norm(shape, "final_norm")],
        projector=[
            linear("projector_up", shape.ffn, keys.count("projector_input_dim", 4096), False),
            Op("projector_activation", "gelu", adapted, adapted),
            linear("projector_down", adapted, adapted, False),
            linear("projector_out", keys.count("vision_output_dim", 7680), width_out, False),
        ],
    )


def siglip(keys: Keys, width_out: int, tokens: int) -> Tower:
    """With Gemma 3's projector. Its pooling head, if it has one, takes memory and adds nothing to the tokens."""
    shape = replace(_encoder(keys, "siglip", "model.vision_tower.encoder.layers", 12, 768, 12, 3072), position="none")
    width = shape.hidden
    patch = keys.count("patch_size", 16)
    size = keys.count("image_size", 224, least=patch)
    patches = (size // patch) ** 2
    pooling = 3 * width + 4 * (width + 1) * width + (width + 1) * shape.ffn + (shape.ffn + 1) * width
    return Tower(
        shape=shape,
        media=Media("image", size, min(tokens, patches), "fixed"),
        rows=patches,
        stem=[_patches(keys, shape, patch, True), _positions(shape, patches)],
        tail=[norm(shape, "final_norm"), weights("pooling_head", pooling * keys.flag("vision_use_head", True))],
        projector=[norm(_like_llama(shape), "projector_norm"), linear("projector", width, width_out, False)],
    )


def gemma4_vision(keys: Keys, width_out: int, tokens: int) -> Tower:
    """An image is resized to fill a budget of tokens, each pooled from a square of patches."""
    shape = _like_llama(_encoder(keys, "gemma4", "model.vision_tower.encoder.layers", 16, 768, 12, 3072))
    shape = replace(
        shape,
        kv_heads=keys.count("num_key_value_heads", 12),
        head_dim=keys.count("head_dim", 64),
        norm_placement="sandwich",
        qk_norm="head",
        value_norm=True,
    )
    patch = keys.count("patch_size", 16)
    pooling = keys.count("pooling_kernel_size", 3)
    positions = _positions(shape, 2 * keys.count("position_embedding_size", 10240))
    return Tower(
        shape=shape,
        media=Media("image", round(tokens**0.5 * pooling * patch), tokens, "fixed"),
        rows=tokens * pooling**2,
        stem=[_patches(keys, shape, patch, False), positions],
        projector=[linear("projector", shape.hidden, width_out, False)],
    )


def _conformer_block(keys: Keys, shape: Architecture) -> list[Op]:
    width = shape.hidden
    context = keys.count("attention_chunk_size", 12) + keys.count("attention_context_left", 13) - 1
    heads = Attention(shape.heads, shape.heads, shape.head_dim, shape.head_dim, causal=False, window=context)

    def feed_forward(name: str) -> list[Op]:
        layers = _two_layers(width, 4 * width, width, False, name)
        return [norm(shape, f"{name}_norm"), *layers, norm(shape, f"{name}_out_norm")]

    return [
        *feed_forward("first"),
        norm(shape, "attention_norm"),
        linear("qkv", width, 3 * width, False, parts=3),
        Op("attention", "attention", 3 * width, width, parameters=width**2 + shape.head_dim, attention=heads),
        linear("attention_out", width, width, False),
        norm(shape, "attention_out_norm"),
        norm(shape, "conv_norm"),
        linear("conv_in", width, 2 * width, False),
        Op("conv_glu", "glu", 2 * width, width),
        Op("conv", "causal_conv", width, width, parameters=width * keys.count("conv_kernel_size", 5)),
        norm(shape, "conv_out_norm"),
        linear("conv_out", width, width, False),
        *feed_forward("second"),
        norm(shape, "block_norm"),
    ]


def gemma4_audio(keys: Keys, width_out: int) -> Tower:
    shape = _like_llama(_encoder(keys, "gemma4", "model.audio_tower.layers", 12, 1024, 8, 4096))
    channels = keys.items("subsampling_conv_channels", int) or [128, 32]
    if len(channels) != 2 or min(channels) < 4:
        keys.refuse(f"subsampling_conv_channels is {channels!r:.60}", "Write two whole numbers, of 4 or more.")
    first, second = channels
    projected = keys.count("output_proj_dims", 1536)
    tokens = AUDIO_SECONDS * GEMMA_AUDIO_TOKENS_PER_S
    return Tower(
        shape=shape,
        media=Media("audio", AUDIO_SECONDS, tokens, "native"),
        rows=tokens,
        stem=[
            weights("subsampling", 10 * first + (9 * first + 1) * second),  # two 3 × 3 convolutions, with norms
            linear("frames", first // 4 * second, shape.hidden, False),
        ],
        block_ops=_conformer_block(keys, shape),
        tail=[linear("audio_out", shape.hidden, projected, True)],
        projector=[linear("projector", projected, width_out, False)],
    )
