"""A plan as a torchtitan recipe: a Python function that returns the trainer's config."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from planner.model.architecture import architecture_of
from planner.model.dimensions import Architecture
from planner.model.keys import Keys
from planner.plan.layout import Assignment
from planner.targets.launch.parts import LEARNING_RATE, OUTPUT_DIR, TRAIN_STEPS, Export, UserSetting, render
from planner.targets.moe_routing import routing_of
from planner.targets.shared_rules import rope_scaling
from planner.targets.target import Case
from planner.targets.torchtitan.rules import PACKAGES, TORCHTITAN

SCHEDULES = {"gpipe": "GPipe", "1f1b": "1F1B", "interleaved": "Interleaved1F1B", "zero-bubble": "InterleavedZeroBubble"}
ASSETS = UserSetting("HF_ASSETS", "The folder with the model's Hugging Face tokenizer, and its weights if fine-tuning")
DATASET = UserSetting("DATASET", "A data set that torchtitan knows, such as c4")
DATA_PATH = UserSetting("DATA_PATH", "Where that data set lies, if not on the Hub", required=False)


def export(case: Case, assignment: Assignment) -> Export:
    shape, layout, job = architecture_of(case.model), case.layout, case.job
    assert shape and job.global_batch, "the target's rules admit only transformers with a config"
    package = PACKAGES[shape.family]
    recipe = render(
        "torchtitan/recipe.py.j2",
        version=TORCHTITAN.release(job).version,
        package=package,
        shape=shape,
        job=job,
        layout=layout,
        rope=_rope(case, shape),
        mscale=Keys(rope_scaling(case.model), case.model.name).number("mscale", 1),
        routing=routing_of(case.model),
        # Only FlexAttention has context parallelism, and values narrower than the keys.
        attention="flex" if layout.cp > 1 or shape.latent or job.precision == "fp32" else "varlen",
        dispatcher="deepep" if layout.dispatcher == "deepep" else "standard",
        # Under pp the local batch is all that one run of the schedule takes; otherwise it is one micro-batch.
        local_batch=job.global_batch // layout.dp if layout.pp > 1 else layout.micro_batch,
        reshard="never" if layout.zero < 3 else "default" if layout.pp > 1 else "always",
        schedule=SCHEDULES[layout.schedule],
        bounds=list(accumulate(assignment.blocks, initial=0)),
    )
    return Export(
        files={"planned.py": recipe},
        program=("-m", "torchtitan.train"),
        arguments=[
            ("--module", "planned", "--config", "recipe"),
            ("--hf_assets_path", ASSETS),
            ("--dataloader.dataset", DATASET),
            ("--training.steps", TRAIN_STEPS),
            ("--dump_folder", OUTPUT_DIR),
        ],
        settings=(LEARNING_RATE, DATA_PATH),
        environment={"CUDA_DEVICE_MAX_CONNECTIONS": None},
        notes=list(_notes(case)),
    )


def _rope(case: Case, shape: Architecture) -> dict[str, Any]:
    scaling = rope_scaling(case.model)
    keys = Keys(scaling, f"{case.model.name}, rope_scaling")
    rope: dict[str, Any] = {
        "dim": shape.latent.rope_dim if shape.latent else shape.head_dim,
        "max_seq_len": max(shape.max_positions, case.job.seq_len or 0),
        "theta": shape.rope_theta,
    }
    if scaling.get("type") == "llama3":
        rope |= {
            "scaling": "llama",
            "scaling_factor": keys.number("factor", 8),
            "low_freq_factor": keys.number("low_freq_factor", 1),
            "high_freq_factor": keys.number("high_freq_factor", 4),
            "original_max_position_embeddings": keys.count("original_max_position_embeddings", 8192),
        }
    elif scaling.get("type") == "yarn":
        rope |= {
            "scaling": "yarn",
            "rope_factor": keys.number("factor", 1),
            "beta_fast": keys.number("beta_fast", 32),
            "beta_slow": keys.number("beta_slow", 1),
            "original_seq_len": keys.count("original_max_position_embeddings", 4096),
            "truncate": keys.flag("truncate", True),
        }
    return rope


def _notes(case: Case) -> Iterator[str]:
    if (kind := rope_scaling(case.model).get("type", "yarn")) not in ("llama3", "yarn"):
        yield f"torchtitan has no {kind} rope scaling, so it is left out."
    if case.job.precision == "fp8":
        yield "The torchao package must be installed."
    if case.layout.dispatcher == "deepep":
        yield "The deep_ep package must be installed."
