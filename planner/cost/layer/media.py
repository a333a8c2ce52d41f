"""A tower's layers for the images and the sound that a job's samples hold."""

from __future__ import annotations

from dataclasses import replace
from math import ceil

from planner.model.graph import Body, Extent, Media, Op
from planner.model.parts import weights
from planner.plan.job import Job


def items_of(media: Media, job: Job) -> float:
    """The passes through the tower for one sample: one for each image, tile or recording."""
    if media.kind == "audio":
        return float(bool(job.audio_seconds))
    tiles = ceil((job.image_size or media.size) / media.size) ** 2 if media.scaling == "tiled" else 1
    return (job.images or 0) * (tiles + (tiles > 1))  # several tiles come with a small copy of the whole


def growth_of(media: Media, job: Job) -> float:
    """An item's rows, over those that the tower's operators are counted for."""
    if media.scaling != "native":
        return 1
    if media.kind == "audio":
        return (job.audio_seconds or media.size) / media.size
    return ((job.image_size or media.size) / media.size) ** 2


def tokens_of(media: Media, job: Job) -> float:
    """The tokens of a sample's sequence that come from the tower."""
    return media.tokens * items_of(media, job) * growth_of(media, job)


def for_job(body: Body, job: Job) -> Body:
    """The body with a sample's rows. With nothing to work on, only its weights are left."""
    if body.media is None:
        return body
    growth = growth_of(body.media, job)
    rows = items_of(body.media, job) * growth
    if not rows:
        return Body((weights("idle", body.parameters),), Extent())

    def scaled(op: Op) -> Op:
        attention = op.attention and replace(op.attention, keys=Extent(fixed=op.attention.keys.fixed * growth))
        return replace(op, rows=Extent(fixed=op.rows.fixed * rows), attention=attention)

    return replace(body, ops=tuple(map(scaled, body.ops)), output=Extent(fixed=body.output.fixed * rows))
