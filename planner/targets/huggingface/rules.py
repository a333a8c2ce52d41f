"""Rules of Hugging Face Trainer, through which the accelerate and deepspeed targets train."""

from __future__ import annotations

from planner.cluster.spec import Cluster
from planner.model.graph import Model
from planner.plan.job import Job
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
    if job.adapter == "qlora" and (model.experts or not model.config):
        return "QLoRA needs a dense Hugging Face model: bitsandbytes leaves fused experts as they are. Use lora."
    return None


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
    if case.job.frozen_layers and layout.pp > 1:
        return "Frozen layers are exported through Hugging Face Trainer, which has no pipeline. Use pp=1."
    return None


@reads("tp", "pp", "cp", "loss")
def chunked_loss_needs_liger(case: Case) -> str | None:
    layout = case.layout
    if layout.loss != "chunked":
        return None
    if model_type(case.model) not in CHUNKABLE or not is_decoder(case.model):
        return f"Liger Kernel has no chunked loss for {case.model.name}. Use loss=plain."
    if layout.tp * layout.pp * layout.cp > 1:
        return "Liger Kernel's chunked loss needs tp=1, pp=1 and cp=1. Use loss=plain."
    return None


def can_checkpoint_itself(model: Model) -> bool:
    return bool(model.config and model.attentions)
