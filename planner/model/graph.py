"""The layer graph: a chain of layers, each a list of operators with shapes.

An operator works on *rows* (tokens, patches or pixels), so one graph serves every sequence length and batch.
Everything after `model/` sees only this, and is blind to architecture.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from planner.files import Source

UNUSED = "unused"  # the operator that holds the parameters which a trace never reached
MAX_LAYERS = 10_000

OpKind = Literal[
    "matmul",  # rows × width_in × width_out
    "conv",  # a matmul whose width_in is the input channels (of one group) times the kernel's area
    "attention",
    "sparse_attention",  # over the keys that `Op.sparsity` leaves
    "indexer",  # selects them: width_in is its queries' width
    "ssd",  # Mamba-2's scan
    "linear_attention",  # with a fixed decay, as MiniMax's lightning attention
    "delta_rule",  # gated DeltaNet
    "channel_delta_rule",  # the same with a decay for each channel: Kimi delta attention
    "selective_scan",  # Mamba-1's
    "causal_conv",  # a short convolution of each channel along the sequence, and its activation
    "embedding",  # a lookup: width_in is the table's length
    "layer_norm",
    "rms_norm",
    "batch_norm",
    "gated_norm",  # a norm times an activated gate: width_in is twice width_out
    "relu",
    "relu2",  # its square
    "gelu",  # or any other one-kernel activation that saves its input
    "gelu_composite",  # the tanh form written out in elementary operators, as GPT-2's `gelu_new`
    "glu",  # activation(gate) × up: width_in is twice width_out
    "gate",  # sigmoid(gate) × input, of the same widths
    "stream_mix",  # hyper-connections: from several residual streams to one, or back
    "rope",
    "softcap",
    "dropout",
    "add",
    "pool",
    "dispatch",  # sends each routed row to its expert
    "combine",  # brings it back and weights it
    "loss",  # cross-entropy: width_in is the number of classes
    "other",  # a traced operator that reads width_in and writes width_out
]
SCAN_KINDS = ("ssd", "linear_attention", "delta_rule", "channel_delta_rule", "selective_scan")
Split = Literal[
    "none",  # every tensor rank repeats it, or takes a share of the rows under sequence parallelism
    "column",  # whole input, split output: opens a tensor-parallel region
    "local",  # inside a region: input and output are split
    "row",  # split input, summed output: closes a region (a split embedding table does too)
]


@dataclass(frozen=True)
class Extent:
    """A count per sample: `per_token × seq_len + fixed`."""

    per_token: float = 0
    fixed: float = 0

    def at(self, seq_len: int) -> float:
        return self.per_token * seq_len + self.fixed


TOKENS = Extent(per_token=1)


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int  # of queries and keys
    value_dim: int
    keys: Extent = TOKENS
    causal: bool = True
    window: int | None = None
    dropout: bool = False
    bias: bool = False  # ALiBi or a relative-position table is added to the scores
    softcap: bool = False
    sinks: bool = False
    score_bytes: float | None = None  # saved per score, if traced code writes its scores out whatever the kernel
    chunked: bool = False  # the window does not slide: a token sees only its own chunk of that length


@dataclass(frozen=True)
class Sparsity:
    """The keys that sparse attention reads beside its window, or that an indexer scores."""

    selected: int | None  # the most for one query; None if it reads all that come before it
    compression: int  # tokens that are pooled into one key
    key_dim: int  # of the one key that all heads share in the kernel
    value_dim: int


@dataclass(frozen=True)
class Scan:
    """A recurrence in which each head carries a state of key_dim × value_dim."""

    heads: int
    groups: int  # sets of queries and keys (Mamba's C and B), each shared by several heads
    key_dim: int
    value_dim: int
    chunk: int = 64  # tokens that the kernel takes at once


@dataclass(frozen=True)
class Op:
    name: str
    kind: OpKind
    width_in: int
    width_out: int
    rows: Extent = TOKENS  # of a routed operator, tokens × experts per token
    split: Split = "none"
    parameters: int = 0  # with biases and every expert; a tied weight counts only where it first appears
    tied_parameters: int = 0  # of a weight that an earlier layer owns
    parts: int = 1  # separate matmuls in the model's own code, which other code may fuse: 3 for q, k and v
    shares_input: bool = False  # an earlier operator of the layer has already saved the same input
    experts: int = 0  # set on the routed operators, from dispatch to combine
    reach: float = 1  # of dispatch and combine: the share of the experts that one token's rows can go to
    kernel_area: float = 1  # of a convolution: width_in over the input elements per output row
    attention: Attention | None = None
    saved_bytes: float | None = None  # per row with 16-bit activations, if traced; otherwise the kind decides
    eager_saved: float = 0  # outputs' worth that this family's unfused code saves on top of what the kind decides
    is_frozen: bool = False  # the traced code turned requires_grad off for its weights
    scan: Scan | None = None
    sparsity: Sparsity | None = None


@dataclass(frozen=True)
class Measured:
    """A layer's own times on one device, unsharded, which replace the roofline there."""

    device: str
    precision: str
    seq_len: int | None
    micro_batch: int
    forward_s: float
    backward_s: float


@dataclass(frozen=True)
class Media:
    """What a tower takes. Its operators' rows are those of one item of this size; the job says what a sample has."""

    kind: Literal["image", "audio"]
    size: float  # pixels on a side, or seconds
    tokens: int  # of the decoder's sequence, that such an item becomes
    scaling: Literal["native", "tiled", "fixed"]  # another size has rows to match, is cut into tiles, or is resized
    projects: bool = False  # the layer leads from the tower to the decoder, and is trained even if the tower is frozen


@dataclass(frozen=True)
class Body:
    """What a layer computes. Repeated layers have equal bodies, and are priced once."""

    ops: tuple[Op, ...]
    output: Extent  # elements that cross a cut after the layer, skip connections included
    measured: tuple[Measured, ...] = ()
    media: Media | None = None  # set on a tower's layers

    @cached_property
    def parameters(self) -> int:
        return sum(op.parameters for op in self.ops)


@dataclass(frozen=True)
class Layer:
    """`input` layers come first and stay on the first stage; `head` layers come last and stay on the last.

    Stages are cut between `block` layers. Anything that lies between two blocks belongs to one of them.
    """

    name: str
    role: Literal["input", "block", "head"]
    body: Body
    module: str = ""  # its path in the PyTorch model, where it is one module


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    layers: tuple[Layer, ...]
    default_seq_len: int | None  # a usual training length; None for a model without sequences
    max_seq_len: int | None = None  # a hard limit, as of a learned position table
    fixed_seq_len: bool = False  # a traced graph that holds only at default_seq_len
    config: dict[str, Any] | None = field(default=None, repr=False)  # the Hugging Face config it was built from
    factory: str | None = None  # the `file.py:factory` it was traced from
    source: Source | None = None
    chained: bool = True  # whether each block takes just the one tensor that the block before it returns
    hub_id: str | None = None  # owner/name or owner/name@revision, if the config is that repository's

    @cached_property
    def parameters(self) -> int:
        return sum(layer.body.parameters for layer in self.layers)

    @cached_property
    def blocks(self) -> int:
        return sum(layer.role == "block" for layer in self.layers)

    @cached_property
    def bodies(self) -> tuple[Body, ...]:
        """The distinct bodies, in order of first use."""
        return tuple(dict.fromkeys({id(layer.body): layer.body for layer in self.layers}.values()))

    @cached_property
    def attentions(self) -> tuple[Attention, ...]:
        """Those of the blocks, and not of a tower before them."""
        bodies = {
            id(layer.body): layer.body for layer in self.layers if not (layer.role == "input" and layer.body.media)
        }
        return tuple(dict.fromkeys(op.attention for body in bodies.values() for op in body.ops if op.attention))

    @cached_property
    def entry(self) -> Layer:
        """The layer that the blocks' stream starts in: the last of the inputs, after any tower."""
        return next((layer for layer in reversed(self.layers) if layer.role == "input"), self.layers[0])

    @cached_property
    def media(self) -> tuple[Media, ...]:
        """What each of its towers takes."""
        return tuple({body.media.kind: body.media for body in self.bodies if body.media}.values())

    @cached_property
    def scans(self) -> tuple[Scan, ...]:
        return tuple(dict.fromkeys(op.scan for body in self.bodies for op in body.ops if op.scan))

    @cached_property
    def experts(self) -> int:
        """Routed experts per layer; 0 for a dense model."""
        return max(op.experts for body in self.bodies for op in body.ops)

    @cached_property
    def traced(self) -> bool:
        return self.layers[0].body.ops[0].saved_bytes is not None

    @cached_property
    def idle_parameters(self) -> int:
        return sum(op.parameters for op in self.layers[0].body.ops if op.name == UNUSED)

    @cached_property
    def tied(self) -> bool:
        return any(op.tied_parameters for body in self.bodies for op in body.ops)
