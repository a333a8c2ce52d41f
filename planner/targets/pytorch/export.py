"""A plan as a short training script around `planner.runtime.parallelize`."""

from __future__ import annotations

from collections.abc import Iterator

from planner.plan.layout import Assignment
from planner.targets.launch.parts import (
    RUN_SETTINGS,
    Beside,
    Export,
    Requirement,
    UserSetting,
    hub_id_of,
    render,
    scan_kernels,
)
from planner.targets.target import Case

SCRIPT_FILE = "train.py"
PLACEHOLDER = UserSetting("PLACEHOLDER_LOSS", "yes: a model without a loss trains on a meaningless one", required=False)


def export(case: Case, assignment: Assignment) -> Export:
    """The script reads the layout from plan.json, which the export's folder also gets."""
    job = case.job
    has_config = bool(case.model.config) and not case.model.factory
    needed = {
        Requirement("planner", "planner"): True,
        Requirement("transformers", "transformers"): has_config,
        Requirement("peft", "peft"): job.adapter != "none",
        Requirement("torchao", "torchao"): job.optimizer == "adamw-8bit",
    }
    saves_pretrained = has_config and job.objective.fine_tunes and case.layout.pp == 1
    script = render(
        "pytorch/train.py.j2", job=job, layout=case.layout, has_config=has_config, saves_pretrained=saves_pretrained
    )
    return Export(
        files={SCRIPT_FILE: script},
        program=(Beside(SCRIPT_FILE),),
        settings=(*_weights(case), *RUN_SETTINGS) if has_config else (PLACEHOLDER, *RUN_SETTINGS),
        environment={"CUDA_DEVICE_MAX_CONNECTIONS": None},
        trainer=Requirement("torch", "torch"),
        requirements=[*filter(needed.get, needed), *scan_kernels(case.model) * has_config],
        notes=list(_notes(case, has_config=has_config)),
    )


def _weights(case: Case) -> tuple[UserSetting, ...]:
    """Only a job that leaves some weights as they are starts from the hub's."""
    repository, revision = hub_id_of(case)
    is_tuned = case.job.objective.fine_tunes or case.job.is_partly_trained
    meaning = f"The weights to start from: a folder, or {repository or 'a Hugging Face id'}; random if empty"
    return (
        UserSetting("MODEL", meaning, required=False, planned=repository if is_tuned else ""),
        UserSetting("MODEL_REVISION", "Their branch, tag or commit", required=False, planned=revision),
    )


def _notes(case: Case, *, has_config: bool) -> Iterator[str]:
    yield f"{SCRIPT_FILE} trains on random data until you change its batches()."
    yield "It resumes from the latest checkpoint in OUTPUT_DIR, and evaluates on its evaluation_batches()."
    if has_config and case.job.objective.fine_tunes:
        yield "It starts from MODEL. Without a pipeline, it saves the result for from_pretrained in OUTPUT_DIR/model."
    elif has_config:
        yield "It starts from random weights while MODEL is empty."
    else:
        yield "If the model returns no loss, write yours in loss_of()."
    if case.job.mean_document_len:
        yield "The plan prices attention within documents: pass position_ids that restart with each document."
