"""Megatron's flags for what a block has in place of plain attention: Mamba-2, DeltaNet and sparse attention."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, pairwise

from planner.model.dimensions import Architecture, Indexer, Recurrent
from planner.model.keys import Keys
from planner.targets.launch.parts import Requirement

Flag = tuple[object, ...]  # a flag and its values
INDEXER_LOSS = 0.001  # the weight of the indexer's own loss, which no config states; at 0 Megatron freezes the indexer
INDEXER_EPSILON = 1e-6  # of the norm on its keys
_COMPRESSED_SYMBOLS = {0: "W", 4: "C", 128: "H"}


def bit_pattern(values: Iterable[object]) -> str:
    """One 0 or 1 per block, in the list notation that Megatron evaluates."""
    bits = [int(bool(value)) for value in values]
    for period in range(2, len(bits) // 2 + 1):
        if len(set(bits)) > 1 and bits == bits[:period] * (len(bits) // period):
            return f"([{','.join(map(str, bits[:period]))}]*{len(bits) // period})"
    return "(" + "+".join(f"[{bit}]*{len(list(run))}" for bit, run in groupby(bits)) + ")"


def _recurrent(shape: Architecture) -> Recurrent | None:
    return next((block.recurrent for block in (shape, *shape.variants) if block.recurrent), None)


def block_symbols(shape: Architecture) -> list[str]:
    """Each block in the letters of --hybrid-layer-pattern; empty for a model that GPT's stack builds."""
    blocks = shape.variants or (shape,) * shape.layers
    if all(block.has_attention and block.has_mlp and not block.compressed for block in blocks):
        return []
    routed = shape.experts.layers if shape.experts else (False,) * shape.layers
    return [
        _mixer_symbol(block) * block.has_attention + ("E" if has_experts else "-") * block.has_mlp
        for block, has_experts in zip(blocks, routed, strict=True)
    ]


def _mixer_symbol(block: Architecture) -> str:
    if block.compressed:
        return _COMPRESSED_SYMBOLS.get(block.compressed.rate, "")
    return "M" if block.recurrent else "*"


def hybrid_pattern(shape: Architecture, blocks: tuple[int, ...], mtp_layers: int) -> str:
    """The letters of each chunk's blocks, with a bar between two chunks, and of each prediction layer after a slash."""
    symbols = block_symbols(shape)
    chunks = ("".join(symbols[start:stop]) for start, stop in pairwise(accumulate(blocks, initial=0)))
    return "|".join(chunks) + ("/*E" if shape.experts else "/*-") * mtp_layers


def indexer_sharing(shape: Architecture) -> tuple[int, int] | None:
    """How many leading blocks have an indexer, and how often one follows; None if they follow at no one interval."""
    own = [not (block.indexer and block.indexer.borrowed) for block in shape.variants]
    if all(own):
        return 1, 1
    leading = own.index(False)
    period = [*own, True].index(True, leading) - leading + 1
    is_regular = own == [max(index + 1 - leading, 0) % period == 0 for index in range(len(own))]
    return (leading, period) if leading and is_regular else None


def mixer_flags(shape: Architecture, keys: Keys) -> Iterator[Flag]:
    """`keys` are the decoder's."""
    if recurrent := _recurrent(shape):
        yield from _mamba_flags(recurrent) if recurrent.kind == "ssd" else _delta_net_flags(shape, recurrent)
    if shape.indexer:
        yield from _indexer_flags(shape.indexer)
        yield from _compressed_flags(shape, keys) if shape.compressed else _sparse_flags(shape)


def _mamba_flags(mamba: Recurrent) -> Iterator[Flag]:
    scan = mamba.scan
    yield "--mamba-num-heads", scan.heads, "--mamba-head-dim", scan.value_dim
    yield "--mamba-num-groups", scan.groups, "--mamba-state-dim", scan.key_dim


def _delta_net_flags(shape: Architecture, layer: Recurrent) -> Iterator[Flag]:
    scan = layer.scan
    yield "--experimental-attention-variant", "gdn"
    yield "--linear-attention-freq", bit_pattern(block.recurrent for block in shape.variants)
    yield "--linear-num-key-heads", scan.groups, "--linear-key-head-dim", scan.key_dim
    yield "--linear-num-value-heads", scan.heads, "--linear-value-head-dim", scan.value_dim
    yield "--linear-conv-kernel-dim", layer.conv_kernel


def _indexer_flags(indexer: Indexer) -> Iterator[Flag]:
    yield "--dsa-indexer-n-heads", indexer.heads, "--dsa-indexer-head-dim", indexer.head_dim
    yield "--dsa-indexer-topk", indexer.top_k
    yield "--dsa-indexer-loss-coeff", INDEXER_LOSS, "--dsa-indexer-use-sparse-loss"


def _sparse_flags(shape: Architecture) -> Iterator[Flag]:
    yield "--experimental-attention-variant", "dsa", "--dsa-kernel-backend", "tilelang"
    yield "--dsa-indexer-k-norm-epsilon", INDEXER_EPSILON
    if shape.family == "glm_moe_dsa":
        yield ("--dsa-indexer-rope-interleaved",)
    leading, period = indexer_sharing(shape) or (1, 1)
    if period > 1:
        yield "--dsa-indexer-skip-topk-offset", leading, "--dsa-indexer-topk-freq", period


def _compressed_flags(shape: Architecture, keys: Keys) -> Iterator[Flag]:
    assert shape.compressed
    yield "--experimental-attention-variant", "dsv4_hybrid", "--dsa-kernel-backend", "cudnn"
    yield "--multi-latent-attention", "--qk-layernorm", "--q-lora-rank", shape.compressed.q_rank
    yield "--v-head-dim", shape.head_dim, "--qk-pos-emb-head-dim", round(shape.head_dim * shape.rotary_fraction)
    yield "--output-projection-groups", shape.compressed.out_groups
    yield "--output-projection-lora-rank", shape.compressed.out_rank
    yield "--csa-window-size", shape.windows[0]
    yield "--csa-compress-rotary-base", keys.number("compress_rope_theta", 160_000)
    yield "--enable-mhc-connections", "--use-fused-mhc", "--mhc-num-residual-streams", shape.streams
    yield "--mhc-sinkhorn-iterations", keys.count("hc_sinkhorn_iters", 20)


def sparse_kernels(shape: Architecture) -> Iterator[Requirement]:
    if shape.indexer:
        yield Requirement("fast-hadamard-transform", "fast_hadamard_transform")
    if shape.compressed:
        yield Requirement("flash-mla", "flash_mla")
        yield Requirement("nvidia-cudnn-frontend", "cudnn")
    elif shape.indexer:
        yield Requirement("tilelang", "tilelang")


def mixer_differences(shape: Architecture) -> Iterator[str]:
    if (recurrent := _recurrent(shape)) and recurrent.kind == "ssd" and recurrent.conv_kernel != 4:
        yield f"Mamba's convolution is 4 tokens wide, and not {recurrent.conv_kernel}."
