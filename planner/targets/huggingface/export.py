"""What Hugging Face Trainer needs under Accelerate and DeepSpeed alike: its arguments, PEFT's config and a loader."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import resources
from typing import Any

from planner.files import to_json
from planner.model.architecture import architecture_of
from planner.model.modules import pattern_of
from planner.plan.layout import TWO_LEVEL, Assignment
from planner.plan.lossy import POWERSGD_RANK, POWERSGD_WARMUP_STEPS
from planner.plan.towers import frozen_towers
from planner.targets.frontends.registry import FRONTENDS
from planner.targets.frontends.trl.rules import TRL
from planner.targets.huggingface.adapters import adapts_more_than_priced, lora_config
from planner.targets.huggingface.rules import can_checkpoint_itself, needs_trl
from planner.targets.launch import parts
from planner.targets.launch.parts import Requirement, UserSetting, attention_kernel, render
from planner.targets.shared_rules import model_type
from planner.targets.target import Case

ARGUMENTS_FILE, PEFT_FILE = "training_arguments.json", "peft_config.json"
HOOK_FILE = "two_level.py"
OPTIMIZERS = {
    "adamw": "adamw_torch_fused", "adamw-foreach": "adamw_torch", "adamw-8bit": "adamw_bnb_8bit",
    "adamw-4bit": "adamw_torch_4bit", "paged-adamw": "paged_adamw_32bit", "paged-adamw-8bit": "paged_adamw_8bit",
    "adafactor": "adafactor", "sgd": "sgd",
}  # fmt: skip
# By the model's head: transformers' class, and PEFT's task.
HEADS = {
    "lm": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "masked": ("AutoModelForMaskedLM", None),
    "seq2seq": ("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
    "speech": ("AutoModelForSpeechSeq2Seq", None),
    "multimodal": ("AutoModelForImageTextToText", "CAUSAL_LM"),
    "pretraining": ("AutoModelForPreTraining", None),
    "sequence": ("AutoModelForSequenceClassification", "SEQ_CLS"),
    "token": ("AutoModelForTokenClassification", "TOKEN_CLS"),
    "span": ("AutoModelForQuestionAnswering", "QUESTION_ANS"),
    "image": ("AutoModelForImageClassification", None),
}
# Families that AutoModelForCausalLM does not know.
OWN_CLASSES = {"kimi_k2": "DeepseekV3ForCausalLM", "mistral4": "Mistral4ForCausalLM"}
MAX_FLASH_HEAD_DIM = 256
EXPERTS_NOTE = "The routed experts get no adapters, as in the plan."
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def settings(case: Case) -> tuple[UserSetting, ...]:
    repository, revision = parts.hub_id_of(case)
    weights: tuple[UserSetting, ...] = (
        UserSetting(
            "MODEL", "The model to start from: its folder or Hugging Face id", required=False, planned=repository
        ),
        UserSetting("MODEL_REVISION", "Its branch, tag or commit", required=False, planned=revision),
    )
    if teacher := case.job.teacher_model:
        planned = (teacher.hub_id or "").partition("@")[0]
        weights += (UserSetting("TEACHER", "The teacher: its folder or Hugging Face id", planned=planned),)
    return (*weights, *parts.RUN_SETTINGS) if case.model.config else parts.RUN_SETTINGS


def recomputes_in_code(case: Case) -> bool:
    """Whether planned.py checkpoints the blocks, and not a switch of Trainer's or Accelerate's.

    Those take all blocks, and Trainer's has the embedding's output ask for a gradient, which the frozen blocks would
    then compute.
    """
    recompute = case.layout.recompute
    if case.job.target in FRONTENDS or case.layout.offload == "checkpoints":
        return False
    is_partly_frozen = bool(case.job.frozen_layers) and can_checkpoint_itself(case.model)
    return recompute == "mixed" or (recompute == "full" and is_partly_frozen)


def training_arguments(case: Case, *, under_fsdp: bool = False) -> dict[str, Any]:
    layout, job = case.layout, case.job
    arguments: dict[str, Any] = {
        "per_device_train_batch_size": layout.micro_batch,
        "gradient_accumulation_steps": layout.micro_batches(job.global_batch or 0),
        "bf16": job.precision == "bf16" and not job.is_pure_bf16,  # mixed precision makes FSDP2 keep fp32 shards
        "fp16": job.precision == "fp16",
        "gradient_checkpointing": layout.recompute == "full" and not recomputes_in_code(case),
        "torch_compile": job.compile,
        "dataloader_drop_last": True,
        "ddp_find_unused_parameters": False,
    }
    if layout.offload == "checkpoints":
        arguments["gradient_checkpointing_kwargs"] = {"offload": True, "use_reentrant": False}
    if job.optimizer in OPTIMIZERS:
        arguments["optim"] = OPTIMIZERS[job.optimizer]
    if job.optimizer == "sgd":
        arguments["optim_args"] = "momentum=0.9"
    if under_fsdp and job.sync_each_batch:  # or FSDP2 keeps whole gradients between micro-batches
        arguments["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    if under_fsdp and job.optimizer == "adamw-8bit":
        arguments["optim"] = "adamw_torch_8bit"  # torchao's, since that of bitsandbytes cannot update a DTensor
    if has_ligers_loss(case) or job.liger:  # only the kernels that the plan priced
        mlp = "geglu" if (shape := architecture_of(case.model)) and shape.family.startswith("gemma") else "swiglu"
        kernels = {"rope": "rope" in job.liger, "rms_norm": "rms_norm" in job.liger, mlp: "glu" in job.liger}
        kernels = {"fused_linear_cross_entropy": has_ligers_loss(case)} | kernels
        arguments |= {"use_liger_kernel": True, "liger_kernel_config": kernels}
    return arguments


def has_ligers_loss(case: Case) -> bool:
    return case.layout.loss == "chunked" and not needs_trl(case)


def loaded_dtype(case: Case, *, is_cast: bool) -> str:
    """The type to load the model in. `is_cast` is whether the engine makes its own fp32 copy of what it trains."""
    job = case.job
    is_narrow = is_cast or job.adapter != "none" or job.is_pure_bf16
    return DTYPES[job.precision or "bf16"] if is_narrow and job.frozen_dtype != "fp32" else "float32"


def _head(case: Case) -> tuple[str, str | None]:
    """The class that was planned, and PEFT's task."""
    shape = architecture_of(case.model)
    traced = ((case.model.config or {}).get("architectures") or [""])[0] if case.model.traced else ""
    if isinstance(traced, str) and traced.isascii() and traced.isidentifier():
        return traced, "CAUSAL_LM" if traced.endswith(("ForCausalLM", "LMHeadModel")) else None
    if shape and shape.head == "lm" and case.model.media:
        return HEADS["speech" if shape.speech else "multimodal"]
    if shape and shape.head == "lm" and (own := OWN_CLASSES.get(model_type(case.model))):
        return own, "CAUSAL_LM"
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
    if kernel == "unfused" or any(each.score_bytes is not None for each in attentions):
        return "eager"
    if any(op.sparsity for body in case.model.bodies for op in body.ops):
        return None
    # FlashAttention has no chunks, no heads as wide as Gemma 4's, and no mask that lets an image's tokens see ahead.
    has_flash = not any(each.chunked or each.head_dim > MAX_FLASH_HEAD_DIM for each in attentions)
    has_flash &= not (case.model.media and model_type(case.model).startswith("gemma"))
    if kernel == "flash3" and has_flash:
        return "flash_attention_3"
    if any(each.sinks for each in attentions):
        return "flex_attention"
    seq_len = case.job.seq_len or 0
    # PyTorch's own kernel takes a window only as a full mask, and has no soft cap.
    special = any(each.softcap or (each.window or seq_len) < seq_len for each in attentions)
    if special and not has_flash:
        return "flex_attention"
    return "flash_attention_2" if special and kernel != "flash1" and case.job.precision != "fp32" else "sdpa"


def files(
    case: Case, assignment: Assignment, software: str, arguments: dict[str, Any], **values: object
) -> dict[str, str]:
    """`values` are for the template: which engine runs the model, and the type in which it is loaded."""
    job, (auto_class, task) = case.job, _head(case)
    blocks = [layer.module for layer in case.model.layers if layer.role == "block"]
    recomputed = parts.recomputed_blocks(case, assignment) if recomputes_in_code(case) else {}
    attention = attention_implementation(case, software)
    has_sound = any(media.kind == "audio" for media in case.model.media)  # such a tower has only its own attention
    code = render(
        "huggingface/planned.py.j2",
        job=job,
        layout=case.layout,
        ranks_per_node=case.cluster.devices_per_node,
        powersgd={"matrix_approximation_rank": POWERSGD_RANK, "start_powerSGD_iter": POWERSGD_WARMUP_STEPS},
        auto_class=auto_class if case.model.config else None,
        attention={"text_config": attention} if attention == "flex_attention" and has_sound else attention,
        compute_dtype=DTYPES[job.precision or "bf16"],
        uses_trl=needs_trl(case),
        frozen=pattern_of(job.frozen) if job.frozen else None,
        trained=pattern_of(job.trained) if job.trained and job.adapter == "none" else None,
        last_frozen=blocks[min(job.frozen_layers, len(blocks)) - 1] if job.frozen_layers else None,
        frozen_towers=frozen_towers(case.model, job),
        recomputed=[blocks[block] for block in recomputed],
        **values,
    )
    written = {ARGUMENTS_FILE: to_json(arguments), "planned.py": code}
    if case.layout.all_reduce == TWO_LEVEL:
        written[HOOK_FILE] = resources.files("planner").joinpath("runtime", "apply", HOOK_FILE).read_text("utf-8")
    if job.adapter != "none":
        written[PEFT_FILE] = to_json({"peft_type": "LORA", "task_type": task} | lora_config(case.model, job))
    return written


def requirements(case: Case, software: str, optimizer: str | None = None) -> Iterator[Requirement]:
    job = case.job
    attention = attention_implementation(case, software)
    offloads = case.layout.offload == "checkpoints" and job.target not in ("axolotl", "llamafactory")
    optimizer_package = "torchao" if optimizer == "adamw_torch_8bit" else job.updater.package
    needed = {
        Requirement("torch", "torch"): True,
        # From 4.56, from_pretrained takes `dtype`. Offloaded checkpoints are in the later release that was read.
        Requirement("transformers", "transformers", "5.27" if offloads else "4.56"): True,
        Requirement("trl", "trl", TRL.release.version): needs_trl(case) or (job.teacher and case.layout.zero == 3),
        Requirement("peft", "peft"): job.adapter != "none",
        Requirement("bitsandbytes", "bitsandbytes"): job.has_quantised_base or optimizer_package == "bitsandbytes",
        Requirement("torchao", "torchao"): optimizer_package == "torchao",
        Requirement("liger-kernel", "liger_kernel"): has_ligers_loss(case) or job.liger,
        Requirement("flash-attn", "flash_attn"): attention == "flash_attention_2",
        Requirement("flash-attn-3", "flash_attn_interface"): attention == "flash_attention_3",
    }
    yield from filter(needed.get, needed)
    yield from parts.scan_kernels(case.model)


def differences(case: Case, software: str) -> Iterator[str]:
    """Where the model that Trainer trains computes something else than the config's."""
    if adapts_more_than_priced(case.model, case.job):
        yield "PEFT's all-linear adapts other modules than the plan priced: any experts and towers. Name the targets."
    if attention_implementation(case, software) == "sdpa" and any(each.softcap for each in case.model.attentions):
        yield "PyTorch's attention kernel leaves out the soft cap on the scores. job.attention=unfused keeps it."


def notes(case: Case) -> Iterator[str]:
    job = case.job
    yield "Your script gets its Trainer from planned.trainer(); the top of planned.py shows how."
    if case.model.config:
        yield "It starts from the weights that MODEL names, or from what your build_model gives planned.trainer()."
    if job.teacher:
        yield "The loss is the KL divergence from the teacher's distribution, on the tokens that have labels."
    if job.adapter != "none" and case.model.experts:
        yield EXPERTS_NOTE
    if case.model.experts and not (case.model.config or {}).get("output_router_logits"):
        yield "Nothing balances the experts: transformers adds their auxiliary loss only under output_router_logits."
    if job.images:
        yield f"The plan is for samples with job.images={job.images} of {job.image_size} pixels on a side."
    if job.mean_document_len:
        yield "The plan prices attention within documents: pack your batches with DataCollatorWithFlattening."
