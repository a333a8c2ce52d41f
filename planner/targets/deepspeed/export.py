"""A plan as ds_config.json, with the training code that the JSON cannot express."""

from __future__ import annotations

from typing import Any

from planner.files import to_json
from planner.plan.layout import Assignment
from planner.targets.deepspeed.rules import DEEPSPEED
from planner.targets.huggingface import export as huggingface
from planner.targets.launch.parts import (
    CHECKPOINT_STEPS,
    OPTIMIZER_SETTINGS,
    TRAIN_STEPS,
    Export,
    Requirement,
    gradient_bytes,
    recomputed_blocks,
    render,
)
from planner.targets.target import Case

CONFIG_FILE = "ds_config.json"
PACKAGE = Requirement("deepspeed", "deepspeed")
OPTIMIZERS = {  # planned.py adds the learning rate
    "adamw": {"type": "AdamW", "params": {"torch_adam": True, "fused": True}},
    "sgd": {"type": "SGD", "params": {"momentum": 0.9}},
    "muon": {"type": "Muon", "params": {"torch_adam": True}},  # for the weights that are not matrices
}
SPLIT_PREFIX = "blocks:"  # a partition method of our own, which the exported PipelineModule reads


def export(case: Case, assignment: Assignment) -> Export:
    layout, job = case.layout, case.job
    files = {CONFIG_FILE: to_json(deepspeed_config(case, assignment))}
    environment = {"CUDA_DEVICE_MAX_CONNECTIONS": None}
    if layout.pp > 1:
        recomputed = list(recomputed_blocks(case, assignment))
        files["planned.py"] = render(
            "deepspeed/pipeline.py.j2", layout=layout, job=job, blocks=case.model.blocks, recomputed=recomputed
        )
        notes = ["A DeepSpeed pipeline takes the model as a list of layers: pass yours to planned.engine()."]
        notes.append("It starts from random weights unless your layers load some, and your loop saves the checkpoints.")
        if layout.tp > 1:
            notes.append("DeepSpeed does not split those layers over tp: they must do so, as Megatron-DeepSpeed's do.")
        return Export(
            files,
            settings=(TRAIN_STEPS, CHECKPOINT_STEPS, *OPTIMIZER_SETTINGS),
            environment=environment,
            trainer=PACKAGE,
            requirements=[Requirement("torch", "torch")],
            notes=notes,
        )
    arguments, dtype = huggingface.training_arguments(case), huggingface.DTYPES[job.precision or "bf16"]
    notes = list(huggingface.notes(case))
    if layout.cp > 1:
        notes.append("Under Ulysses, Trainer's second pass over a data set is empty: give it enough for TRAIN_STEPS.")
    return Export(
        files | huggingface.files(case, assignment, DEEPSPEED.software, arguments, engine="deepspeed", dtype=dtype),
        settings=huggingface.settings(case),
        environment=environment,
        trainer=PACKAGE,
        requirements=[*huggingface.requirements(case, DEEPSPEED.software), Requirement("accelerate", "accelerate")],
        differences=list(huggingface.differences(case, DEEPSPEED.software)),
        notes=notes,
    )


def deepspeed_config(case: Case, assignment: Assignment) -> dict[str, Any]:
    layout, job = case.layout, case.job
    config: dict[str, Any] = {
        "train_batch_size": job.global_batch,
        "train_micro_batch_size_per_gpu": layout.micro_batch,
        "gradient_accumulation_steps": layout.micro_batches(job.global_batch or 0),
        "gradient_clipping": 1.0,
        "bf16": {"enabled": job.precision == "bf16"},
        "fp16": {"enabled": job.precision == "fp16"},
        "zero_optimization": _zero(case),
    }
    # Trainer has no Muon, and its optimizer would hold the experts' weights from before AutoEP replaces them.
    if job.optimizer == "muon" or layout.pp * layout.ep > 1:
        config["optimizer"] = OPTIMIZERS[job.optimizer]
    if job.optimizer not in ("adamw", "muon"):
        config["zero_allow_untested_optimizer"] = True
    if layout.pp > 1:
        config["steps_per_print"] = 10  # or the pipeline engine prints no step time
        config["pipeline"] = {
            "stages": layout.pp,
            "partition": SPLIT_PREFIX + "/".join(map(str, assignment.blocks)),
            "activation_checkpoint_interval": int(layout.recompute != "none"),
            "use_reentrant": False,
        }
    elif layout.tp > 1:
        config["tensor_parallel"] = {"autotp_size": layout.tp}
    if layout.cp > 1:
        config["sequence_parallel_size"] = layout.cp
    if layout.ep > 1:
        config["expert_parallel"] = {"enabled": True, "autoep_size": layout.ep}
    return config


def _zero(case: Case) -> dict[str, Any]:
    layout = case.layout
    zero: dict[str, Any] = {"stage": layout.zero}
    if layout.zero:
        zero |= {"overlap_comm": layout.overlap_grads and layout.pp == 1, "contiguous_gradients": True}
    if layout.zero == 3:  # or save_model() leaves shards, and no weights that transformers can load
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    if layout.bucket_mib:
        element_bytes = gradient_bytes(case.job.precision, DEEPSPEED.software)
        zero["reduce_bucket_size"] = max(1, round(layout.bucket_mib * 2**20 / element_bytes))
    if layout.local_weights:
        zero["zero_hpz_partition_size"] = case.cluster.devices_per_node
    if layout.compression == "zero++":
        zero |= {"zero_quantized_weights": True, "zero_quantized_gradients": True}
    if layout.offload in ("optimizer", "parameters"):
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    if layout.offload == "parameters":
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    return zero
