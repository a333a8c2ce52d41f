"""The parameters of a model's towers that a job does not train."""

from __future__ import annotations

from planner.model.graph import Model
from planner.plan.job import Job

# Among transformers' names of parameters: those of a tower, and of the projector that leads from it to the decoder.
_TOWERS = {
    "image": r"visual\.(?!merger|deepstack)|vision_model\.(?!vision_adapter)|vision_tower\.",
    "audio": r"audio_tower\.|model\.encoder\.",
}
_PROJECTORS = {
    "image": r"visual\.|vision_model\.|multi_modal_projector\.|mm_projector\.|embed_vision\.",
    "audio": r"embed_audio\.",
}


def frozen_towers(model: Model, job: Job) -> str:
    """A regular expression that finds their names; empty if there are none. A tower without inputs is among them."""
    patterns = []
    for media in model.media:
        is_idle = not (job.images if media.kind == "image" else job.audio_seconds)
        if is_idle or job.frozen_tower:
            patterns.append(_TOWERS[media.kind])
        if is_idle:
            patterns.append(_PROJECTORS[media.kind])
    return rf"\b({'|'.join(patterns)})" if patterns else ""
