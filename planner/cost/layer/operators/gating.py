"""The elementwise kernels of hybrid and gated blocks."""

from __future__ import annotations

from planner.cost.layer.operators.elementwise import Elementwise, Streams
from planner.cost.layer.operators.kind import OpContext, OperatorKind
from planner.model.graph import Op


class Unfusable(Elementwise):
    """Software that runs the model's own norms runs this in elementary operators too."""

    def is_eager(self, op: Op, context: OpContext) -> bool:
        return "rms_norm" in context.software.eager and not context.job.compile


class StreamMix(Unfusable):
    """Hyper-connections: reads the residual streams and writes their weighted sums. Its tensors are the streams."""

    unmeasured = "hyper-connections"

    def tensor_bytes(self, op: Op, context: OpContext) -> float:
        shape = context.shape(op)
        return shape.rows * max(shape.width_in, shape.width_out) * context.kernels.element_bytes


GATING: dict[str, OperatorKind] = {
    "relu2": Unfusable(Streams(2, 3, 1), eager=Streams(4, 9, 1, 2, 4)),
    "gate": Unfusable(Streams(3, 5, 2, working=3), eager=Streams(5, 9, 2, 2, 3, working=3)),
    "gated_norm": Elementwise(Streams(3, 6, 2, 1, 2, working=3)),  # it comes with the scan's kernels
    "causal_conv": Elementwise(Streams(2, 5, 1, 1, 2)),  # causal-conv1d; the backward pass makes its output again
    # Unfused, each of Sinkhorn's 20 rounds is six small kernels, shared here between the read and the write.
    "stream_mix": StreamMix(Streams(2, 4, 0.5, 2, 3), eager=Streams(8, 16, 1.5, 66, 130, working=4)),
}
