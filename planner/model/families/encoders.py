"""Encoders and encoder-decoders."""

from __future__ import annotations

from dataclasses import replace

from planner.model.dimensions import COMPOSITE_ACTIVATIONS, Architecture, Image, Speech
from planner.model.families.common import ACTIVATIONS, activation, head_size, refuse_cross_attention
from planner.model.families.gpt import classic
from planner.model.keys import Keys


def _encoder(keys: Keys, family: str, vocab: int, dropout: float) -> Architecture:
    layers, hidden = keys.layers("num_hidden_layers", 12), keys.count("hidden_size", 768)
    return replace(
        classic(keys, family, layers, hidden, keys.count("num_attention_heads", 12), vocab, tied=True),
        kind="encoder",
        causal=False,
        ffn=keys.count("intermediate_size", 3072),
        activation=activation(keys, "hidden_act", "gelu"),
        fused_qkv=False,
        embedding_dropout=keys.share("hidden_dropout_prob", dropout),
        attention_dropout=keys.share("attention_probs_dropout_prob", dropout),
        residual_dropout=keys.share("hidden_dropout_prob", dropout),
    )


def _bert(keys: Keys, family: str = "bert", vocab: int = 30522) -> Architecture:
    refuse_cross_attention(keys)
    keys.choice("position_embedding_type", "absolute", ("absolute",))
    offset = 0 if family == "bert" else 2  # RoBERTa's positions start after its padding token
    return replace(
        _encoder(keys, family, vocab, dropout=0.1),
        causal=keys.flag("is_decoder"),
        max_positions=keys.count("max_position_embeddings", 512, least=offset + 1) - offset,
        position_offset=offset,
        token_types=keys.count("type_vocab_size", 2),
        norm_placement="post",
        embedding_norm=True,
        final_norm=False,
        head_bias=True,
        block_path=f"{'bert' if family == 'bert' else 'roberta'}.encoder.layer",
    )


def _vit(keys: Keys) -> Architecture:
    patch = keys.count("patch_size", 16)
    image = Image(size=keys.count("image_size", 224, least=patch), patch=patch, channels=keys.count("num_channels", 3))
    return replace(
        _encoder(keys, "vit", vocab=1, dropout=0),
        head="image",
        tied=False,
        image=image,
        max_positions=image.patches + 1,
        qkv_bias=keys.flag("qkv_bias", True),
        block_path="vit.layers",
    )


def _t5(keys: Keys, multilingual: bool = False) -> Architecture:
    vocab, ffn, layers, heads, mlp = (250112, 1024, 8, 6, "gated-gelu") if multilingual else (32128, 2048, 6, 8, "relu")
    known = ACTIVATIONS + COMPOSITE_ACTIVATIONS
    mlp = keys.choice("feed_forward_proj", mlp, known + tuple(f"gated-{name}" for name in known))
    layers, heads = (
        keys.layers("num_hidden_layers num_layers", layers),
        keys.count("num_attention_heads num_heads", heads),
    )
    decoder_layers, dropout = keys.optional("num_decoder_layers") or layers, keys.share("dropout_rate", 0.1)
    keys.within_limit(layers + decoder_layers)
    return Architecture(
        family="mt5" if multilingual else "t5",
        kind="encoder-decoder",
        layers=layers,
        decoder_layers=decoder_layers,
        hidden=keys.count("hidden_size d_model", 512),
        heads=heads,
        kv_heads=heads,
        head_dim=keys.count("d_kv", 64),
        ffn=keys.count("d_ff", ffn),
        vocab=keys.count("vocab_size", vocab),
        max_positions=512,
        tied=keys.flag("tie_word_embeddings", not multilingual),
        activation="gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-"),
        gated=mlp.startswith("gated-"),
        norm_eps=keys.number("layer_norm_epsilon", 1e-6),
        position="relative",
        relative_buckets=keys.count("relative_attention_num_buckets", 32),
        causal=False,
        embedding_dropout=dropout,
        attention_dropout=dropout,
        residual_dropout=dropout,
        mlp_dropout=dropout,
        block_path="encoder.block",
    )


def _whisper(keys: Keys) -> Architecture:
    hidden = keys.count("d_model", 384)
    shape = classic(
        keys,
        "whisper",
        keys.layers("encoder_layers", 4),
        hidden,
        keys.count("decoder_attention_heads", 6),
        51865,
        tied=True,
    )
    speech = Speech(
        mel_bins=keys.count("num_mel_bins", 80),
        frames=keys.count("max_source_positions", 1500),
        heads=keys.count("encoder_attention_heads", 6),
        ffn=keys.count("encoder_ffn_dim", 1536),
    )
    head_size(keys, hidden, speech.heads)
    return replace(
        shape,
        kind="encoder-decoder",
        decoder_layers=keys.layers("decoder_layers", 4),
        ffn=keys.count("decoder_ffn_dim", 1536),
        max_positions=keys.count("max_target_positions", 448),
        activation=activation(keys, "activation_function", "gelu"),
        fused_qkv=False,
        key_bias=False,
        embedding_dropout=keys.share("dropout"),
        residual_dropout=keys.share("dropout"),
        attention_dropout=keys.share("attention_dropout"),
        mlp_dropout=keys.share("activation_dropout"),
        speech=speech,
        block_path="model.encoder.layers",
    )


READERS = {
    "whisper": _whisper,
    "bert": _bert,
    "roberta": lambda keys: _bert(keys, "roberta", 50265),
    "xlm-roberta": lambda keys: _bert(keys, "xlm-roberta"),
    "vit": _vit,
    "t5": _t5,
    "mt5": lambda keys: _t5(keys, multilingual=True),
}
