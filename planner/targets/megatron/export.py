"""A plan as the whole argument list of Megatron-LM's pretrain scripts."""

from __future__ import annotations

from collections.abc import Iterator

from planner.model.architecture import architecture_of
from planner.model.dimensions import Architecture
from planner.plan.layout import DEFAULT_RANK_ORDER, Assignment
from planner.targets.launch.parts import (
    LEARNING_RATE,
    OUTPUT_DIR,
    SCRIPT,
    TRAIN_STEPS,
    Export,
    UserSetting,
    attention_kernel,
    gradient_bytes,
)
from planner.targets.megatron.model_flags import Flag, model_flags, model_notes
from planner.targets.megatron.rules import MEGATRON, has_grouped_matmuls, shares_one_queue
from planner.targets.target import Case

SHARDING = {2: "optim_grads", 3: "optim_grads_params"}
CP_KINDS = {"ring": "p2p", "all-to-all": "a2a"}
OPTIMIZERS = {"adamw": "adam", "sgd": "sgd", "muon": "muon"}
DATA_PATH = UserSetting("DATA_PATH", "The prefix of the .bin and .idx files that tools/preprocess_data.py wrote")
TOKENIZER = UserSetting("TOKENIZER", "A Hugging Face tokenizer: its folder or its id")


def export(case: Case, assignment: Assignment) -> Export:
    shape, job = architecture_of(case.model), case.job
    assert shape and job.seq_len, "the target's rules admit only transformers with a config"
    flags = [
        *model_flags(case.model, shape, job.seq_len, case.layout.tp),
        *_parallel_flags(case, assignment),
        *_sharding_flags(case),
        *_memory_flags(case, shape),
        *_kernel_flags(case, shape),
        ("--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", TOKENIZER),
        ("--data-path", DATA_PATH, "--split", "990,10,0"),
        ("--lr", LEARNING_RATE, "--train-iters", TRAIN_STEPS),
        ("--save", OUTPUT_DIR, "--load", OUTPUT_DIR, "--save-interval", 1000),
        ("--eval-interval", 1000, "--eval-iters", 10, "--log-interval", 10, "--log-throughput"),
    ]
    script = {"decoder": "gpt", "encoder": "bert", "encoder-decoder": "t5"}[shape.kind]
    return Export(
        program=(
            UserSetting(
                SCRIPT.name, f"The path of pretrain_{script}.py in Megatron-LM {MEGATRON.release(job).version}"
            ),
        ),
        arguments=[[word if isinstance(word, UserSetting) else str(word) for word in flag] for flag in flags],
        environment={"CUDA_DEVICE_MAX_CONNECTIONS": _cuda_queues(case)},
        notes=[*model_notes(case.model, shape), *_notes(case)],
    )


def _cuda_queues(case: Case) -> str | None:
    if shares_one_queue(case):
        return "1"
    return "32" if case.layout.overlap_experts else None


def pipeline_layout(blocks: tuple[int, ...], mtp_layers: int) -> str:
    """The embedding, each chunk's blocks, the multi-token prediction layers and the loss."""
    return "E" + "|".join(f"t*{count}" if count else "" for count in blocks) + "m" * mtp_layers + "L"


def _parallel_flags(case: Case, assignment: Assignment) -> Iterator[Flag]:
    layout, job = case.layout, case.job
    yield "--micro-batch-size", layout.micro_batch
    yield "--global-batch-size", job.global_batch
    yield "--tensor-model-parallel-size", layout.tp
    yield "--pipeline-model-parallel-size", layout.pp
    yield "--context-parallel-size", layout.cp
    yield "--expert-model-parallel-size", layout.ep
    yield "--expert-tensor-parallel-size", layout.etp if case.model.experts else layout.tp
    if layout.pp > 1:  # always explicit: left to itself, Megatron has dropped layers that do not divide
        yield "--pipeline-model-parallel-layout", pipeline_layout(assignment.blocks, job.mtp_layers)
    if job.mtp_layers:
        yield "--mtp-num-layers", job.mtp_layers
    if layout.cp > 1:
        yield "--cp-comm-type", CP_KINDS[layout.cp_kind]
    if layout.sequence_parallel:
        yield ("--sequence-parallel",)
    if layout.overlap_tp:
        yield ("--tp-comm-overlap",)
    if layout.rank_order != DEFAULT_RANK_ORDER:
        yield ("--use-tp-pp-dp-mapping",)
    if layout.dispatcher == "deepep":
        yield "--moe-token-dispatcher-type", "flex", "--moe-flex-dispatcher-backend", "deepep"
    elif case.model.experts:
        yield "--moe-token-dispatcher-type", "alltoall"
    if layout.overlap_experts:
        yield ("--overlap-moe-expert-parallel-comm",)


def _sharding_flags(case: Case) -> Iterator[Flag]:
    layout = case.layout
    yield "--optimizer", OPTIMIZERS[case.job.optimizer]
    if layout.zero:
        yield ("--use-distributed-optimizer",)
    if layout.zero > 1:
        yield "--use-megatron-fsdp", "--data-parallel-sharding-strategy", SHARDING[layout.zero]
        yield "--ckpt-format", "fsdp_dtensor", "--init-model-with-meta-device", "--no-gradient-accumulation-fusion"
    instances = layout.replicas // layout.shard_size if layout.zero else 1
    if instances > 1:
        yield "--num-distributed-optimizer-instances", instances
    if layout.overlap_grads:
        yield ("--overlap-grad-reduce", "--overlap-param-gather") if layout.zero else ("--overlap-grad-reduce",)
    if narrowed := layout.compression == "bf16":
        yield ("--grad-reduce-in-bf16",)
    if layout.bucket_mib:
        element_bytes = 2 if narrowed else gradient_bytes(case.job.precision, MEGATRON.software)
        yield "--ddp-bucket-size", max(1, round(layout.bucket_mib * 2**20 / element_bytes))
    if layout.in_network != "none":
        yield "--use-sharp", "--sharp-enabled-group", "dp_replica" if instances > 1 else "dp"


def _memory_flags(case: Case, shape: Architecture) -> Iterator[Flag]:
    layout = case.layout
    if layout.recompute_layers or layout.recompute == "full":
        method, count = ("block", layout.recompute_layers) if layout.recompute_layers else ("uniform", 1)
        yield "--recompute-granularity", "full", "--recompute-method", method, "--recompute-num-layers", count
    elif layout.recompute == "selective":
        modules = {
            "core_attn": attention_kernel(case, MEGATRON.software) == "unfused",
            "layernorm": True,
            "moe_act": shape.experts and has_grouped_matmuls(case.cluster),
            "mla_up_proj": shape.latent,
        }
        yield "--recompute-granularity", "selective", "--recompute-modules", *filter(modules.get, modules)
    if layout.offload == "optimizer":
        yield "--optimizer-cpu-offload", "--optimizer-offload-fraction", 1.0, "--use-precision-aware-optimizer"
    if layout.offload_layers:
        yield "--cpu-offloading-num-layers", layout.offload_layers
    if layout.loss == "fused":
        yield "--cross-entropy-loss-fusion", "--cross-entropy-fusion-impl", "te"


def _kernel_flags(case: Case, shape: Architecture) -> Iterator[Flag]:
    precision, kernel = case.job.precision, attention_kernel(case, MEGATRON.software)
    if precision != "fp32":
        yield ("--fp16" if precision == "fp16" else "--bf16",)
    if precision == "fp8":  # delayed scaling, the default, excludes selective recomputation
        yield "--fp8-format", "hybrid", "--fp8-recipe", "tensorwise"
    backend = {"unfused": "unfused", "cudnn": "fused"}.get(kernel, "flash")
    if precision == "fp32":
        backend = "unfused"
    elif backend == "flash" and (shape.latent or shape.sinks or shape.kind != "decoder"):
        backend = "fused"  # FlashAttention has no sinks, added bias, or values narrower than the keys
    yield "--transformer-impl", "transformer_engine", "--attention-backend", backend
    if shape.kind == "decoder":
        yield ("--no-create-attention-mask-in-dataloader",)
    if shape.experts:
        yield ("--moe-grouped-gemm",) * has_grouped_matmuls(case.cluster) + ("--moe-permute-fusion",)


def _notes(case: Case) -> Iterator[str]:
    if case.job.mean_document_len:
        yield (
            "The plan prices attention within documents. pretrain_gpt.py attends over the whole sequence unless its "
            "data loader passes the documents' boundaries, as it does under --sft."
        )
    if case.layout.dispatcher == "deepep":
        yield "The deep_ep package must be installed."
    if case.job.optimizer == "muon":
        yield "The emerging-optimizers package must be installed."
