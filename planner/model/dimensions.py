"""A transformer's hyper-parameters under one set of names, whatever its family calls them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

NormPlacement = Literal[
    "pre",  # before attention and before the MLP
    "post",  # after each residual sum, as in BERT
    "output",  # on each branch's output, as in OLMo 2
    "sandwich",  # on each branch's input and output, as in Gemma 2
    "parallel",  # attention and MLP both read the block's input, each through its own norm
    "parallel-shared",  # the same through one norm
]
Head = Literal["lm", "pretraining", "sequence", "token", "span", "image", "encoder", "none"]


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    top_k: int
    ffn: int
    layers: tuple[bool, ...]  # per block, whether it has experts in place of the dense MLP
    shared_ffn: int = 0  # of all shared experts together
    shared_gate: bool = False
    bias: bool = False  # on the router and the experts
    reach: float = 1  # the share of the experts, in whole groups, among which one token's are chosen


@dataclass(frozen=True, kw_only=True)
class Latent:
    """Multi-head latent attention. Queries and keys have `Architecture.head_dim`, of which `rope_dim` rotates."""

    q_rank: int | None
    kv_rank: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True, kw_only=True)
class Image:
    size: int
    patch: int
    channels: int

    @property
    def patches(self) -> int:
        return (self.size // self.patch) ** 2


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str  # the config's model_type
    kind: Literal["decoder", "encoder", "encoder-decoder"] = "decoder"
    layers: int  # of an encoder-decoder, the encoder's
    decoder_layers: int = 0
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    max_positions: int
    tied: bool

    head: Head = "lm"
    labels: int = 0  # classes of a classifying head
    activation: str = "silu"  # by transformers' name
    gated: bool = True
    norm: Literal["layer_norm", "rms_norm"] = "rms_norm"
    norm_vectors: int = 1  # 2 with weight and bias, 0 with neither
    norm_eps: float = 1e-5
    norm_placement: NormPlacement = "pre"
    qk_norm: Literal["none", "head", "full"] = "none"  # over each head, or over all of them
    embedding_norm: bool = False
    final_norm: bool = True

    position: Literal["rope", "learned", "alibi", "relative"] = "rope"
    position_offset: int = 0  # rows of a learned table beyond max_positions
    rope_theta: float = 10_000.0
    rotary_fraction: float = 1.0
    relative_buckets: int = 0
    token_types: int = 0
    embedding_width: int | None = None  # if the embedding is projected to `hidden` and back

    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    fused_qkv: bool = False  # whether transformers' own code has one matmul for them
    fused_gate_up: bool = False

    causal: bool = True
    windows: tuple[int | None, ...] = ()  # per block; empty if no block has one
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    sinks: bool = False
    embedding_dropout: float = 0
    attention_dropout: float = 0
    residual_dropout: float = 0
    mlp_dropout: float = 0  # after the activation

    experts: Experts | None = None
    latent: Latent | None = None
    image: Image | None = None  # the input is an image's patches, not tokens
    idle_parameters: int = 0  # of a vision tower that text batches never run
    block_path: str = "model.layers"  # of the list of blocks in transformers' model
