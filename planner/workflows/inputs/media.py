"""The images and the sound in a sample: what is assumed, and what a model cannot take."""

from __future__ import annotations

from math import isqrt

from planner.cost.layer.media import tokens_of
from planner.errors import PlannerError
from planner.model.graph import Media, Model
from planner.plan.job import Job
from planner.targets.registry import TARGETS

_KEYS = {"image": ("images", "image_size"), "audio": ("audio_seconds",)}


def usual_media(model: Model, job: Job, seq_len: int | None) -> dict[str, float]:
    """One image, or a recogniser's window of sound. A trainer that builds only the decoder gets text alone."""
    usual: dict[str, float] = {}
    has_towers = job.target not in TARGETS or TARGETS[job.target].builds_towers
    for media in model.media:
        if media.kind == "audio":
            usual["audio_seconds"] = 0 if media.tokens else media.size
            continue
        size = _usual_size(media, (seq_len or 0) // 2 // max(1, job.images or 1))
        fits = media.scaling == "native" or media.tokens < (seq_len or 0)
        usual["images"] = int(has_towers and fits)
        if usual["images"] if job.images is None else job.images:
            usual["image_size"] = size
    return usual


def _usual_size(media: Media, most_tokens: int) -> int:
    """The tower's own, or less if it takes any size and that would leave too little of the sequence for text."""
    if media.scaling != "native" or media.tokens <= most_tokens:
        return round(media.size)
    return round(media.size * max(1, isqrt(most_tokens)) / isqrt(media.tokens))


def check_media(model: Model, job: Job) -> None:
    taken = {media.kind: media for media in model.media}
    for kind, names in _KEYS.items():
        for name in names:
            if getattr(job, name) and kind not in taken:
                raise PlannerError("bad_value", f"{model.name} has no {kind} tower.", f"Leave out job.{name}.")
    if job.frozen_tower and not taken:
        raise PlannerError("bad_value", f"{model.name} has no tower.", "Leave out job.frozen_tower.")
    window = taken.get("audio")
    if window and window.scaling == "fixed" and not 0 < (job.audio_seconds or 0) <= window.size:
        message = f"{model.name} hears up to {window.size:g} s at a time, and pads what is shorter."
        raise PlannerError(
            "bad_value", message, f"Use job.audio_seconds={window.size:g}, with a sample for each window."
        )
    tokens = round(sum(tokens_of(media, job) for media in model.media))
    if tokens > (job.seq_len or 0):
        message = f"A sample's images and sound make {tokens:,} tokens, and its sequence has {job.seq_len:,}."
        raise PlannerError("bad_value", message, "Use a longer --seq-len, or less of job.images or job.image_size.")
