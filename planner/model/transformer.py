"""A transformer's layers: the embedding, the blocks and the head."""

from __future__ import annotations

from dataclasses import replace

from planner.model.blocks import block, stream_reader
from planner.model.dimensions import Architecture, Image
from planner.model.graph import TOKENS, Body, Extent, Layer, Op
from planner.model.parts import ONCE, activation_kind, dropout, linear, norm, over, weights
from planner.model.whisper import speech_layers


def transformer_layers(shape: Architecture) -> tuple[Layer, ...]:
    if shape.image:
        return _vision_layers(shape, shape.image)
    stream = Extent(per_token=shape.streams * shape.hidden)
    head = _encoder_head(shape) if shape.kind == "encoder" else _decoder_head(shape)
    last = Layer("head", "head", Body(tuple(head), Extent()))
    if shape.speech:
        return (*speech_layers(shape, shape.speech, _embedding(shape)), last)
    blocks = _encoder_decoder_blocks(shape) if shape.kind == "encoder-decoder" else _blocks(shape, stream)
    return (*shape.towers, Layer("embedding", "input", Body(tuple(_embedding(shape)), stream)), *blocks, last)


def _table(name: str, length: int, width: int) -> Op:
    return Op(name, "embedding", length, width, parameters=length * width)


def _tokens(shape: Architecture) -> Op:
    return replace(_table("tokens", shape.vocab, shape.embedding_width or shape.hidden), split="row")


def _embedding(shape: Architecture) -> list[Op]:
    hidden, ops = shape.hidden, [_tokens(shape)]
    if shape.embedding_width:
        ops.append(linear("project_in", shape.embedding_width, hidden, False))
    if shape.token_types:
        ops += [_table("token_types", shape.token_types, hidden), Op("token_types_add", "add", hidden, hidden)]
    if shape.position == "learned":
        positions = _table("positions", shape.max_positions + shape.position_offset, hidden)
        ops += [positions, Op("positions_add", "add", hidden, hidden)]
    if shape.position == "relative":
        ops.append(
            weights("relative_positions", (1 + bool(shape.decoder_layers)) * shape.relative_buckets * shape.heads)
        )
    if shape.embedding_norm:
        ops.append(norm(shape, "embedding_norm"))
    if shape.layer_embedding:
        width = shape.layers * shape.layer_embedding
        ops += [
            _table("layer_tokens", shape.layer_vocab, width),
            linear("layer_projection", hidden, width, False),
            replace(norm(shape, "layer_projection_norm", width), parameters=shape.layer_embedding),
        ]
    return ops + dropout("embedding_dropout", shape.embedding_dropout, hidden)


def _blocks(shape: Architecture, stream: Extent) -> list[Layer]:
    windows = shape.windows or (None,) * shape.layers
    routed = shape.experts.layers if shape.experts else (False,) * shape.layers
    kinds = list(zip(shape.variants or (shape,) * shape.layers, windows, routed, strict=True))
    bodies: dict[tuple[int, int | None, bool], Body] = {}  # by the variant's identity: its hash reads every block
    layers = []
    for index, (variant, window, has_experts) in enumerate(kinds):
        key = (id(variant), window, has_experts)
        if key not in bodies:
            bodies[key] = Body(tuple(block(variant, window, has_experts)), stream)
        layers.append(Layer(f"block.{index}", "block", bodies[key], f"{shape.block_path}.{index}"))
    return layers


def _encoder_decoder_blocks(shape: Architecture) -> list[Layer]:
    """Both stacks see `seq_len` tokens. The encoder's output travels beside the decoder's stream."""
    one, two = Extent(per_token=shape.hidden), Extent(per_token=2 * shape.hidden)
    dropped = dropout("stack_dropout", shape.embedding_dropout, shape.hidden)
    encoder = [Body(tuple(block(shape)), one)] * shape.layers
    decoder = [Body(tuple(block(replace(shape, causal=True), cross=True)), two)] * shape.decoder_layers
    if decoder:
        encoder[-1] = Body((*encoder[-1].ops, norm(shape, "encoder_norm"), *dropped), one)
        first = (replace(op, shares_input=False) for op in decoder[0].ops)
        decoder[0] = Body((_tied(_tokens(shape), shape.vocab * shape.hidden), *dropped, *first), two)
        decoder[-1] = replace(decoder[-1], output=one)
    stacks = {"encoder": encoder, "decoder": decoder}
    return [
        Layer(f"{name}.{index}", "block", body, f"{name}.block.{index}")
        for name, stack in stacks.items()
        for index, body in enumerate(stack)
    ]


def _tied(op: Op, parameters: int) -> Op:
    return replace(op, parameters=op.parameters - parameters, tied_parameters=parameters)


def _language_head(shape: Architecture) -> list[Op]:
    width, vocab = shape.embedding_width or shape.hidden, shape.vocab
    logits = linear("lm_head", width, vocab, shape.head_bias, "column")
    capped = [Op("logit_softcap", "softcap", vocab, vocab, split="local")] if shape.logit_softcap else []
    return [
        _tied(logits, width * vocab) if shape.tied else logits,
        *capped,
        Op("loss", "loss", vocab, 1, split="local"),
    ]


def _classifier(name: str, width: int, labels: int, rows: Extent, bias: bool = True) -> list[Op]:
    return [replace(linear(name, width, labels, bias), rows=rows), Op(f"{name}_loss", "loss", labels, 1, rows)]


def _decoder_head(shape: Architecture) -> list[Op]:
    ops = stream_reader(shape, "final", shape.streams, 1) if shape.streams > 1 else []
    ops += [norm(shape, "final_norm")] * shape.final_norm
    if shape.kind == "encoder-decoder":
        ops += dropout("final_dropout", shape.embedding_dropout, shape.hidden)
    if shape.embedding_width:
        ops.append(linear("project_out", shape.hidden, shape.embedding_width, False))
    if shape.head == "lm":
        return ops + _language_head(shape)
    if shape.head in ("none", "encoder"):
        return ops or [weights("output", 0)]
    width = shape.embedding_width or shape.hidden
    return ops + _classifier("classifier", width, shape.labels, TOKENS, bias=shape.head != "sequence")


def _pooler(shape: Architecture) -> Op:
    return replace(linear("pooler", shape.hidden, shape.hidden, True), rows=ONCE)


def _encoder_head(shape: Architecture) -> list[Op]:
    hidden = shape.hidden
    if shape.head == "none":
        return [_pooler(shape)]
    if shape.head == "sequence":
        return [_pooler(shape), *_classifier("classifier", hidden, shape.labels, ONCE)]
    if shape.head in ("token", "span"):
        return _classifier("classifier", hidden, shape.labels, TOKENS)
    sentence = [_pooler(shape), *_classifier("next_sentence", hidden, 2, ONCE)] if shape.head == "pretraining" else []
    return [
        *sentence,
        linear("transform", hidden, hidden, True),
        Op("transform_activation", activation_kind(shape.activation), hidden, hidden),
        norm(shape, "transform_norm"),
        *_language_head(shape),
    ]


def _vision_layers(shape: Architecture, image: Image) -> tuple[Layer, ...]:
    hidden, rows = shape.hidden, Extent(fixed=shape.max_positions)
    stream = Extent(fixed=rows.fixed * hidden)
    patches = linear("patches", image.channels * image.patch**2, hidden, True)
    positions = Op("positions", "add", hidden, hidden, parameters=(shape.max_positions + 1) * hidden)  # and class token
    stem = over(rows, [positions, *dropout("embedding_dropout", shape.embedding_dropout, hidden)])
    body = Body(over(rows, block(shape)), stream)
    head = [_pooler(shape)] if shape.head == "none" else _classifier("classifier", hidden, shape.labels, ONCE)
    return (
        Layer(
            "embedding", "input", Body((replace(patches, kind="conv", rows=Extent(fixed=image.patches)), *stem), stream)
        ),
        *(Layer(f"block.{index}", "block", body, f"{shape.block_path}.{index}") for index in range(shape.layers)),
        Layer("head", "head", Body((*over(rows, [norm(shape, "final_norm")]), *head), Extent())),
    )
