"""The layers of a tower, which turns an image or a sound into tokens for a decoder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from planner.model.blocks import block
from planner.model.dimensions import Architecture
from planner.model.graph import Body, Extent, Layer, Media, Op
from planner.model.parts import over


@dataclass(frozen=True, kw_only=True)
class Tower:
    """Its operators count rows in tokens, as a decoder's do. `layers` gives them the rows of one item."""

    shape: Architecture
    media: Media
    rows: int  # patches or frames
    stem: Sequence[Op]
    tail: Sequence[Op] = ()  # on the same rows, after the blocks
    projector: Sequence[Op]  # on the item's tokens
    block_ops: Sequence[Op] = ()  # if its blocks are not a transformer's

    def layers(self) -> tuple[Layer, ...]:
        shape = self.shape
        name = "vision" if self.media.kind == "image" else "audio"
        rows = Extent(fixed=self.rows)
        stream = Extent(fixed=self.rows * shape.hidden)
        windows = shape.windows or (None,) * shape.layers
        bodies = {
            window: Body(over(rows, self.block_ops or block(shape, window)), stream, media=self.media)
            for window in set(windows)
        }
        projector = Body(
            ops=over(rows, self.tail) + over(Extent(fixed=self.media.tokens), self.projector),
            output=Extent(fixed=self.media.tokens * self.projector[-1].width_out),
            media=replace(self.media, projects=True),
        )
        blocks = (
            Layer(f"{name}.{index}", "input", bodies[window], f"{shape.block_path}.{index}")
            for index, window in enumerate(windows)
        )
        return (
            Layer(f"{name}.stem", "input", Body(over(rows, self.stem), stream, media=self.media)),
            *blocks,
            Layer(f"{name}.projector", "input", projector),
        )
