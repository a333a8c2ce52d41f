"""A plan as a short training script around `planner.runtime.parallelize`."""

from __future__ import annotations

from collections.abc import Iterator

from planner.plan.layout import Assignment
from planner.targets.launch.parts import LEARNING_RATE, OUTPUT_DIR, TRAIN_STEPS, Beside, Export, UserSetting, render
from planner.targets.target import Case

SCRIPT_FILE = "train.py"
WEIGHTS = UserSetting(
    "MODEL", "The weights to start from: a folder or a Hugging Face id; random if empty", required=False
)


def export(case: Case, assignment: Assignment) -> Export:
    """The script reads the layout from plan.json, which the export's folder also gets."""
    has_config = bool(case.model.config) and not case.model.factory
    return Export(
        files={SCRIPT_FILE: render("pytorch/train.py.j2", job=case.job, layout=case.layout, has_config=has_config)},
        program=(Beside(SCRIPT_FILE),),
        settings=(*[WEIGHTS] * has_config, LEARNING_RATE, TRAIN_STEPS, OUTPUT_DIR),
        environment={"CUDA_DEVICE_MAX_CONNECTIONS": None},
        notes=list(_notes(case)),
    )


def _notes(case: Case) -> Iterator[str]:
    job = case.job
    yield f"{SCRIPT_FILE} trains on random data until you change its batches(). A second export replaces the file."
    packages = {"planner's torch extra": True, "peft": job.adapter != "none", "torchao": job.optimizer == "adamw-8bit"}
    yield f"Every node needs {', '.join(name for name, used in packages.items() if used)}."
    if job.mean_document_len:
        yield "The plan prices attention within documents: pass position_ids that restart with each document."
