"""A transformer's hyper-parameters under one set of names, whatever its family calls them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from planner.model.graph import Layer, OpKind, Scan

COMPOSITE_ACTIVATIONS = ("gelu_new", "gelu_fast", "gelu_python", "gelu_accurate", "gelu_python_tanh")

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
    latent: int | None = None  # the width that tokens are projected to, before they go to the routed experts
    own_norms: bool = False  # the router, the routed experts and the shared one each have norms, as in Gemma 4


@dataclass(frozen=True, kw_only=True)
class Latent:
    """Multi-head latent attention. Queries and keys have `Architecture.head_dim`, of which `rope_dim` rotates."""

    q_rank: int | None
    kv_rank: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Selects the keys that each query attends to."""

    heads: int
    head_dim: int
    top_k: int
    borrowed: bool = False  # the block has none of its own, and takes an earlier block's choice


@dataclass(frozen=True, kw_only=True)
class Compressed:
    """DeepSeek-V4's attention, with low-rank queries and outputs."""

    rate: int  # tokens that are pooled into one key; 0 if the block sees only its window
    q_rank: int
    out_groups: int
    out_rank: int


@dataclass(frozen=True, kw_only=True)
class Recurrent:
    """A layer that carries a state along the sequence, in place of attention."""

    kind: OpKind
    scan: Scan
    conv_kernel: int = 0
    conv_bias: bool = False
    bias: bool = False  # on its projections
    parts: int = 1  # the matmuls that transformers' code projects the input with

    @property
    def keys(self) -> int:
        return self.scan.groups * self.scan.key_dim

    @property
    def values(self) -> int:
        return self.scan.heads * self.scan.value_dim


@dataclass(frozen=True, kw_only=True)
class Image:
    size: int
    patch: int
    channels: int

    @property
    def patches(self) -> int:
        return (self.size // self.patch) ** 2


@dataclass(frozen=True, kw_only=True)
class Speech:
    """The encoder of a speech recogniser."""

    mel_bins: int
    frames: int
    heads: int
    ffn: int


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str  # the config's model_type
    decoder_family: str = ""  # of a multimodal model, that of its decoder alone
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
    qk_norm: Literal["none", "head", "full", "unscaled"] = "none"  # over each head, all of them, or each with no weight
    value_norm: bool = False
    embedding_norm: bool = False
    final_norm: bool = True

    position: Literal["rope", "learned", "alibi", "relative", "none"] = "rope"
    position_offset: int = 0  # rows of a learned table beyond max_positions
    rope_theta: float = 10_000.0
    rotary_fraction: float = 1.0
    relative_buckets: int = 0
    token_types: int = 0
    embedding_width: int | None = None  # if the embedding is projected to `hidden` and back

    qkv_bias: bool = False
    key_bias: bool = True  # false if only queries and values have the `qkv_bias`
    out_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    fused_qkv: bool = False  # whether transformers' own code has one matmul for them
    fused_gate_up: bool = False

    causal: bool = True
    windows: tuple[int | None, ...] = ()  # per block; empty if no block has one
    chunked: bool = False  # the windows are fixed chunks
    attention_gate: bool = False  # the queries' matmul also makes a gate for the output
    kv_projections: int = 2  # 1 if the values are the keys; 0 if both are an earlier block's
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    sinks: bool = False
    embedding_dropout: float = 0
    attention_dropout: float = 0
    residual_dropout: float = 0
    mlp_dropout: float = 0  # after the activation

    experts: Experts | None = None
    latent: Latent | None = None
    indexer: Indexer | None = None
    compressed: Compressed | None = None
    recurrent: Recurrent | None = None
    has_attention: bool = True
    has_mlp: bool = True
    streams: int = 1  # residual streams, which hyper-connections mix
    layer_embedding: int = 0  # the width of a token's further embedding for each block
    layer_vocab: int = 0  # the length of that table
    # Per block, the shape that it is built from, with `windows` and `experts.layers`; empty if all have this one.
    variants: tuple[Architecture, ...] = ()
    image: Image | None = None  # the input is an image's patches, not tokens
    speech: Speech | None = None
    towers: tuple[Layer, ...] = ()  # that turn images and sound into tokens
    block_path: str = "model.layers"  # of the list of blocks in transformers' model
