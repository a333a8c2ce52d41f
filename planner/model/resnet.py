"""A ResNet's layers, from transformers' keys for it."""

from __future__ import annotations

from dataclasses import replace

from planner.model.graph import Body, Extent, Layer, Op
from planner.model.keys import Keys

BOTTLENECK_REDUCTION = 4


def _strided(side: int, stride: int) -> int:
    return -(-side // stride)


def _conv(name: str, side: int, channels: tuple[int, int], kernel: int, stride: int, relu: bool = True) -> list[Op]:
    """A convolution of a `side` × `side` map, with its batch norm."""
    (before, after), rows = channels, Extent(fixed=_strided(side, stride) ** 2)
    width, area = before * kernel**2, kernel**2 * rows.fixed / side**2
    return [
        Op(name, "conv", width, after, rows, parameters=width * after, kernel_area=area),
        Op(f"{name}_norm", "batch_norm", after, after, rows, parameters=2 * after),
        *([Op(f"{name}_relu", "relu", after, after, rows)] if relu else []),
    ]


def _block(side: int, before: int, after: int, stride: int, bottleneck: bool, stride_first: bool) -> Body:
    inner, out = after // BOTTLENECK_REDUCTION, _strided(side, stride)
    if bottleneck:
        first, second = (stride, 1) if stride_first else (1, stride)
        ops = _conv("reduce", side, (before, inner), 1, first)
        ops += _conv("conv", _strided(side, first), (inner, inner), 3, second)
        ops += _conv("expand", out, (inner, after), 1, 1, relu=False)
    else:
        ops = _conv("first", side, (before, after), 3, stride) + _conv("second", out, (after, after), 3, 1, relu=False)
    if before != after or stride > 1:
        shortcut, norm = _conv("shortcut", side, (before, after), 1, stride, relu=False)
        ops += [replace(shortcut, shares_input=True), norm]
    rows = Extent(fixed=out**2)
    ops += [Op("add", "add", after, after, rows), Op("relu", "relu", after, after, rows)]
    return Body(tuple(ops), Extent(fixed=out**2 * after))


def resnet_layers(keys: Keys, labels: int) -> tuple[Layer, ...]:
    """With no `labels` there is no classifier."""
    widths, depths = keys.items("hidden_sizes", int, [256, 512, 1024, 2048]), keys.items("depths", int, [3, 4, 6, 3])
    if not depths or len(widths) != len(depths) or min(depths) < 1 or min(widths) < BOTTLENECK_REDUCTION:
        keys.refuse(f"depths is {depths!r:.60} and hidden_sizes {widths!r:.60}", "Give each stage a depth and a width.")
    keys.within_limit(sum(depths))
    bottleneck = keys.choice("layer_type", "bottleneck", ("basic", "bottleneck")) == "bottleneck"
    stride_first, first_stride = keys.flag("downsample_in_bottleneck"), 1 + keys.flag("downsample_in_first_stage")
    image, width = keys.count("image_size", 224), keys.count("embedding_size", 64)

    side = _strided(image, 4)
    pool = Op("pool", "pool", 4 * width, width, Extent(fixed=side**2))
    stem = (*_conv("stem", image, (keys.count("num_channels", 3), width), 7, 2), pool)
    layers = [Layer("stem", "input", Body(stem, Extent(fixed=side**2 * width)), "resnet.embedder")]
    bodies: dict[Body, Body] = {}
    for stage, (after, depth) in enumerate(zip(widths, depths, strict=True)):
        for index in range(depth):
            stride = 1 if index else 2 if stage else first_stride
            body = _block(side, width, after, stride, bottleneck, stride_first)
            module = f"resnet.encoder.stages.{stage}.layers.{index}"
            layers.append(Layer(f"stage{stage + 1}.{index}", "block", bodies.setdefault(body, body), module))
            side, width = _strided(side, stride), after
    once = Extent(fixed=1)
    head = [Op("pool", "pool", side**2 * width, width, once)]
    if labels:
        head.append(Op("classifier", "matmul", width, labels, once, parameters=(width + 1) * labels))
        head.append(Op("loss", "loss", labels, 1, once))
    return (*layers, Layer("head", "head", Body(tuple(head), Extent())))
