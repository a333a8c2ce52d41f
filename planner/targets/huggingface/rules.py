"""Rules of Hugging Face Trainer, through which the accelerate and deepspeed targets train."""

from __future__ import annotations

from planner.cluster.spec import Cluster
from planner.model.graph import Model
from planner.plan.job import Job
from planner.targets.frontends.registry import FRONTENDS
from planner.targets.shared_rules import is_decoder, model_type
from planner.targets.target import Case, reads

# The families that have a `base_model_tp_plan` in transformers 5.27.1 and whose attention it splits by heads.
SPLITTABLE = frozenset({
    "cohere", "cohere2", "gemma", "gemma2", "gemma3", "gemma3_text", "glm4", "glm4_moe", "granite", "llama",
    "ministral", "mistral", "mixtral", "nemotron", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "starcoder2",
})  # fmt: skip
# The families for which Liger Kernel 0.8.7 computes the LM head and the loss in chunks.
CHUNKABLE = frozenset({
    "gemma", "gemma2", "gemma3", "gemma3_text", "glm4", "gpt_oss", "llama", "ministral", "mistral", "mixtral", "olmo2",
    "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
})  # fmt: skip


def adapters_suit_the_model(model: Model, cluster: Cluster, job: Job) -> str | None:
    is_asked_for = job.target in FRONTENDS  # then the experts are priced as they stay, in 16 bits
    if job.has_quantised_base and ((model.experts and not is_asked_for) or not model.config):
        return "QLoRA needs a dense Hugging Face model: bitsandbytes leaves fused experts as they are. Use lora."
    return None


def liger_knows_the_model(model: Model, cluster: Cluster, job: Job) -> str | None:
    if job.liger and not has_liger_kernels(model):
        return f"planner knows no Liger kernels for {model.name}. Use job.liger=false."
    return None


def has_liger_kernels(model: Model) -> bool:
    return model_type(model) in CHUNKABLE and is_decoder(model)


def needs_trl(case: Case) -> bool:
    """Whether the loss is TRL's, which is always chunked: for DPO, on request, or for a chunked loss beside cp."""
    job, layout = case.job, case.layout
    return job.target == "trl" or job.objective.name == "dpo" or (layout.loss == "chunked" and layout.cp > 1)


@reads("tp")
def tp_has_a_plan(case: Case) -> str | None:
    if case.layout.tp > 1 and model_type(case.model) not in SPLITTABLE:
        return f"transformers has no plan that splits {case.model.name} by attention heads. Use tp=1."
    return None


@reads("tp", "pp", "ep")
def adapters_need_whole_matmuls(case: Case) -> str | None:
    layout = case.layout
    if case.job.adapter != "none" and layout.tp * layout.pp * layout.ep > 1:
        return "PEFT adapts a model whose layers are whole and in one place. Use tp=1, pp=1 and ep=1."
    job = case.job
    if layout.pp > 1 and (job.is_partly_trained or job.objective.fine_tunes or job.liger):
        return "Fine-tuning and frozen layers go through Hugging Face Trainer, which has no pipeline. Use pp=1."
    if layout.ep > 1 and job.objective.fine_tunes:
        return "AutoEP replaces the experts' modules, so from_pretrained could not open the result. Use ep=1."
    if layout.tp > 1 and job.liger:
        return "Liger's kernels take whole tensors. Use tp=1."
    return None


@reads("tp", "pp", "cp", "cp_kind", "loss")
def loss_has_a_kernel(case: Case) -> str | None:
    layout, job = case.layout, case.job
    if job.target in ("axolotl", "llamafactory"):  # they have rules of their own
        return None
    if layout.loss != "chunked":
        return "TRL never makes the whole logits. Use loss=chunked." if needs_trl(case) else None
    if job.objective.companion == "teacher":
        return "The exported distillation loss compares whole logits. Use loss=plain."
    if layout.tp * layout.pp > 1:
        return "A chunked loss needs tp=1 and pp=1. Use loss=plain."
    if layout.cp > 1 and (job.objective.name != "sft" or layout.cp_kind != "ring" or job.mean_document_len):
        return "Beside cp the chunked loss is TRL's, for --task sft over a ring, without packing. Use loss=plain."
    if not needs_trl(case) and not has_liger_kernels(case.model):
        return f"Liger Kernel has no chunked loss for {case.model.name}. Use loss=plain."
    return None


@reads("tp", "cp")
def companion_needs_whole_samples(case: Case) -> str | None:
    if case.job.objective.companion and case.layout.tp * case.layout.cp > 1:
        return f"{case.job.objective.name} is exported with data parallelism alone. Use tp=1 and cp=1."
    return None


@reads("offload")
def checkpoints_belong_to_transformers(case: Case) -> str | None:
    if case.layout.offload == "checkpoints" and not can_checkpoint_itself(case.model):
        return f"It is transformers that offloads checkpoints, and {case.model.name} has no switch. Use offload=none."
    return None


def can_checkpoint_itself(model: Model) -> bool:
    return bool(model.config and model.attentions)
