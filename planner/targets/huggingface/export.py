"""What Hugging Face Trainer needs under Accelerate and DeepSpeed alike: its arguments, PEFT's config and a loader."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from planner.files import to_json
from planner.model.architecture import architecture_of
from planner.plan.lossy import POWERSGD_RANK, POWERSGD_WARMUP_STEPS
from planner.targets.launch.parts import LEARNING_RATE, OUTPUT_DIR, TRAIN_STEPS, UserSetting, attention_kernel, render
from planner.targets.target import Case

ARGUMENTS_FILE, PEFT_FILE = "training_arguments.json", "peft_config.json"
OPTIMIZERS = {"adamw": "adamw_torch_fused", "adamw-8bit": "adamw_bnb_8bit", "adafactor": "adafactor", "sgd": "sgd"}
# By the model's head: transformers' class, and PEFT's task.
HEADS = {
    "lm": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "masked": ("AutoModelForMaskedLM", None),
    "seq2seq": ("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
    "pretraining": ("AutoModelForPreTraining", None),
    "sequence": ("AutoModelForSequenceClassification", "SEQ_CLS"),
    "token": ("AutoModelForTokenClassification", "TOKEN_CLS"),
    "span": ("AutoModelForQuestionAnswering", "QUESTION_ANS"),
    "image": ("AutoModelForImageClassification", None),
}
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def settings(case: Case) -> tuple[UserSetting, ...]:
    weights = UserSetting("MODEL", "The model to start from: its folder or its Hugging Face id", required=False)
    return (*[weights] * bool(case.model.config), LEARNING_RATE, TRAIN_STEPS, OUTPUT_DIR)


def training_arguments(case: Case) -> dict[str, Any]:
    layout, job = case.layout, case.job
    arguments: dict[str, Any] = {
        "per_device_train_batch_size": layout.micro_batch,
        "gradient_accumulation_steps": layout.micro_batches(job.global_batch or 0),
        "bf16": job.precision == "bf16",
        "fp16": job.precision == "fp16",
        "gradient_checkpointing": layout.recompute == "full",
        "torch_compile": job.compile,
        "dataloader_drop_last": True,
        "ddp_find_unused_parameters": False,
    }
    if job.optimizer in OPTIMIZERS:
        arguments["optim"] = OPTIMIZERS[job.optimizer]
    if job.optimizer == "sgd":
        arguments["optim_args"] = "momentum=0.9"
    if layout.loss == "chunked":  # only the loss: the plan prices the blocks as transformers' own code
        mlp = "geglu" if (shape := architecture_of(case.model)) and shape.family.startswith("gemma") else "swiglu"
        kernels = {"fused_linear_cross_entropy": True, "rope": False, "rms_norm": False, mlp: False}
        arguments |= {"use_liger_kernel": True, "liger_kernel_config": kernels}
    return arguments


def _head(case: Case) -> tuple[str, str | None]:
    shape = architecture_of(case.model)
    if shape is None:
        return HEADS["image" if case.job.seq_len is None else "lm"]
    head = (
        {"encoder": "masked", "encoder-decoder": "seq2seq"}.get(shape.kind, "lm") if shape.head == "lm" else shape.head
    )
    return HEADS.get(head, ("AutoModel", None))


def attention_implementation(case: Case, software: str) -> str | None:
    """transformers' name for the kernel that the plan priced; None where a model has only one."""
    attentions, kernel = case.model.attentions, attention_kernel(case, software)
    if not attentions or (kernel != "unfused" and any(each.bias for each in attentions)):
        return None
    if kernel in ("unfused", "flash3"):
        return "eager" if kernel == "unfused" else "flash_attention_3"
    if any(each.sinks for each in attentions):
        return "flex_attention"
    seq_len = case.job.seq_len or 0
    # PyTorch's own kernel takes a window only as a full mask, and has no soft cap.
    special = any(each.softcap or (each.window or seq_len) < seq_len for each in attentions)
    return "flash_attention_2" if special and kernel != "flash1" and case.job.precision != "fp32" else "sdpa"


def files(case: Case, software: str, arguments: dict[str, Any], **values: object) -> dict[str, str]:
    """`values` are for the template: which engine runs the model, and the type in which it is loaded."""
    job, (auto_class, task) = case.job, _head(case)
    blocks = [layer.module for layer in case.model.layers if layer.role == "block"]
    code = render(
        "huggingface/planned.py.j2",
        job=job,
        layout=case.layout,
        powersgd={"matrix_approximation_rank": POWERSGD_RANK, "start_powerSGD_iter": POWERSGD_WARMUP_STEPS},
        auto_class=auto_class if case.model.config else None,
        attention=attention_implementation(case, software),
        compute_dtype=DTYPES[job.precision or "bf16"],
        last_frozen=blocks[min(job.frozen_layers, len(blocks)) - 1] if job.frozen_layers else None,
        **values,
    )
    written = {ARGUMENTS_FILE: to_json(arguments), "planned.py": code}
    if job.adapter != "none":
        peft = {"peft_type": "LORA", "task_type": task, "r": job.adapter_rank, "lora_alpha": 2 * job.adapter_rank}
        written[PEFT_FILE] = to_json(peft | {"lora_dropout": 0.0, "target_modules": "all-linear"})
    return written


def notes(case: Case, software: str) -> Iterator[str]:
    job, attention = case.job, attention_implementation(case, software) or ""
    yield "Your script gets its Trainer from planned.trainer(); the top of planned.py shows how."
    packages = {
        "peft": job.adapter != "none",
        "bitsandbytes": job.adapter == "qlora" or job.optimizer == "adamw-8bit",
        "liger-kernel": case.layout.loss == "chunked",
        "flash-attn": attention.startswith("flash_attention"),
    }
    if needed := [name for name, used in packages.items() if used]:
        yield f"Also install {', '.join(needed)}."
    if job.adapter != "none" and case.model.experts:
        yield "PEFT's all-linear leaves fused experts without adapters; name them in target_parameters to adapt them."
    if job.mean_document_len:
        yield "The plan prices attention within documents: pack your batches with DataCollatorWithFlattening."
