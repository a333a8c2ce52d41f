"""A Megatron job's layout, from its arguments. Absent flags have Megatron's defaults."""

from __future__ import annotations

import re
import shlex
from itertools import chain

from planner.errors import PlannerError
from planner.model.graph import MAX_LAYERS
from planner.plan.layout import DEFAULT_RANK_ORDER
from planner.targets.importing.reading import Reading, Settings
from planner.targets.importing.shell import unknowns
from planner.targets.launch.parts import gradient_bytes
from planner.targets.megatron.read_model import config_from_flags
from planner.targets.megatron.rules import MEGATRON

_SIZES = {
    "tp": "tensor_model_parallel_size", "pp": "pipeline_model_parallel_size", "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size", "micro_batch": "micro_batch_size",
}  # fmt: skip
# A key, and the flags without whose values it cannot be known.
_NEEDS = {key: (name,) for key, name in _SIZES.items()} | {
    "etp": ("expert_tensor_parallel_size",),
    "global_batch": ("global_batch_size",),
    "seq_len": ("seq_length", "encoder_seq_length"),
    "virtual_stages": ("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank"),
    "split": (
        "pipeline_model_parallel_layout",
        "decoder_first_pipeline_num_layers",
        "decoder_last_pipeline_num_layers",
    ),
    "recompute": ("recompute_granularity", "recompute_method", "recompute_num_layers"),
    "zero": ("data_parallel_sharding_strategy",),
}
# A flag that an export writes, and the ways in which a user's script may say the same.
_SPELLINGS = {
    "pipeline_model_parallel_layout": (
        *_NEEDS["virtual_stages"],
        *_NEEDS["split"],
        "account_for_embedding_in_pipeline_split",
        "account_for_loss_in_pipeline_split",
    ),
    "recompute_granularity": ("recompute_granularity", "recompute_activations", "checkpoint_activations"),
    **{name: (name,) for name in ("recompute_method", "recompute_num_layers", "recompute_modules")},
    "padded_vocab_size": ("padded_vocab_size",),
    "expert_tensor_parallel_size": ("expert_tensor_parallel_size",),
}
_HARMLESS = re.compile(
    r"^(lr|min_lr|adam|weight_decay|clip_grad|init_|seed|train_(iters|samples)|eval_|log_|save|load|no_(save|load)|"
    r"ckpt|dist_ckpt|auto_detect|finetune|exit_|tensorboard|wandb|data_(path|cache|impl)|split$|mock_data|num_workers|"
    r"tokenizer|vocab_|merge_file|make_vocab|use_mcore|distributed_(backend|timeout)|timing_|rotary_|rope_|use_rope|"
    r"mscale|nnodes|nproc|node_rank|master_|rdzv|standalone|program$|no_create_attention_mask|transformer_impl|"
    r"moe_(router|aux|z_loss|grouped_gemm|permute_fusion)|fp8_|glu_linear|activation_func_clamp|softmax_type|"
    r"decoupled_|calculate_per_token|manual_gc|tiktoken|no_mmap|profile|"
    r"use_precision_aware|cross_entropy_fusion_impl|overlap_param_gather$|(initial|min)_loss_scale|loss_scale|hysteresis)"
)
# A log lists every argument. Of those that are not read, these change time or memory when they are switched on.
_WEIGHTY = (
    "grad_reduce_in_bf16", "use_precision_aware_optimizer", "fp8_param_gather", "fine_grained_activation_offloading",
    "moe_shared_expert_overlap", "moe_layer_recompute", "delay_wgrad_compute", "distribute_saved_activations",
    "use_legacy_models", "enable_cuda_graph", "deterministic_mode", "defer_embedding_wgrad_compute", "nccl_ub",
)  # fmt: skip
_MAX_LAYOUT_CHARACTERS = 4 * MAX_LAYERS


def read_megatron(flags: Settings, reading: Reading, *, logged: bool) -> None:
    for key, names in _NEEDS.items():
        for name in filter(flags.is_open, names):
            reading.open_keys[key] = f"{flags.spelt(name)} is {unknowns(flags.values[name])[0]}"
    reading.config = config_from_flags(flags, reading)
    reading.layout |= {key: flags.count(name, 1) for key, name in _SIZES.items()}
    _read_job(flags, reading)
    _read_model_parallelism(flags, reading)
    _read_pipeline(flags, reading)
    _read_sharding(flags, reading)
    _read_memory(flags, reading)
    for name in filter(flags.get, chain(*_SPELLINGS.values())):
        if (value := str(flags.get(name))) != "False":
            reading.own_flags[_flag(name)] = "" if value == "True" else shlex.join(value.split())
    if logged:
        reading.unused += [name for name in _WEIGHTY if flags.values.get(name) == "True"]
    else:
        reading.unused += flags.unused(_HARMLESS)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def as_written(reading: Reading, old: dict[str, str], new: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Two exports' flags, with the user's own spelling of those that differ, so that the difference can be applied."""
    old, new = dict(old), dict(new)
    for name, spellings in _SPELLINGS.items():
        if old.get(flag := _flag(name)) != new.get(flag):
            old.pop(flag, None)
            old |= {each: value for each, value in reading.own_flags.items() if each in map(_flag, spellings)}
    # Where the script leaves these out, Megatron derives them from tp.
    follows = new["--expert-tensor-parallel-size"] == new["--tensor-model-parallel-size"]
    for flag in ("--padded-vocab-size", *["--expert-tensor-parallel-size"] * follows):
        if flag not in old:
            del new[flag]
    return old, new


def _read_job(flags: Settings, reading: Reading) -> None:
    job = reading.job
    job["precision"] = "bf16" if flags.switch("bf16") else "fp16" if flags.switch("fp16") else "fp32"
    if flags.get("fp8"):
        job["precision"] = "fp8"
    job["optimizer"] = flags.choice("optimizer", {"adam": "adamw", "sgd": "sgd", "muon": "muon"}, "adamw")
    sizes = {
        "seq_len": flags.optional("seq_length") or flags.optional("encoder_seq_length"),
        "global_batch": flags.optional("global_batch_size"),
        "mtp_layers": flags.optional("mtp_num_layers", least=0),
    }
    job |= {key: size for key, size in sizes.items() if size}
    reading.accumulation = 1  # without --global-batch-size
    backend = str(flags.get("attention_backend")).rpartition(".")[2]
    kernel = {"flash": "flash2", "fused": "cudnn", "unfused": "unfused", "local": "unfused"}.get(backend)
    if flags.get("transformer_impl") == "local":
        kernel = "flash2" if flags.switch("use_flash_attn") else "unfused"
        reading.notes.append("--transformer-impl local is priced with Transformer Engine's kernels, but for attention.")
    if kernel:
        job["attention"] = kernel


def _read_model_parallelism(flags: Settings, reading: Reading) -> None:
    layout = reading.layout
    split = layout["tp"] != 1 or "tp" in reading.open_keys
    layout["sequence_parallel"] = flags.switch("sequence_parallel") and split
    layout["overlap_tp"] = flags.switch("tp_comm_overlap") and split
    layout["rank_order"] = "tp-cp-pp-dp" if flags.switch("use_tp_pp_dp_mapping") else DEFAULT_RANK_ORDER
    etp = flags.optional("expert_tensor_parallel_size")
    if layout["cp"] != 1:
        layout["cp_kind"] = flags.choice("cp_comm_type", {"p2p": "ring", "a2a": "all-to-all"}, "ring")
    if not flags.get("num_experts") and not flags.is_open("num_experts") and reading.config:
        return
    if etp or "tp" not in reading.open_keys:
        layout["etp"] = etp or layout["tp"]
    layout["overlap_experts"] = flags.switch("overlap_moe_expert_parallel_comm")
    dispatcher = flags.get("moe_token_dispatcher_type") or "allgather"
    layout["dispatcher"] = "deepep" if dispatcher == "flex" else "all-to-all"
    backend = flags.get("moe_flex_dispatcher_backend"), flags.get("moe_enable_deepep")
    if layout["ep"] != 1 and (dispatcher == "allgather" or backend[0] == "hybridep"):
        reading.notes.append(
            f"The {backend[0] if dispatcher == 'flex' else dispatcher} dispatcher is priced as {layout['dispatcher']}."
        )


def _read_pipeline(flags: Settings, reading: Reading) -> None:
    pp, layers = int(reading.layout["pp"]), flags.optional("num_layers")
    if {"pp", "split", "virtual_stages"} & reading.open_keys.keys():
        return
    ends = [flags.optional(f"decoder_{end}_pipeline_num_layers") for end in ("first", "last")]
    taken = [flags.switch(f"account_for_{part}_in_pipeline_split") for part in ("embedding", "loss")]
    per_chunk = flags.optional("num_layers_per_virtual_pipeline_stage")
    virtual = flags.optional("num_virtual_stages_per_pipeline_rank")
    virtual = virtual or flags.count("virtual_pipeline_model_parallel_size", 1)
    blocks = _parse_layout(flags) if flags.get("pipeline_model_parallel_layout") else None
    if per_chunk and not layers:
        reading.open_keys["virtual_stages"] = "it follows from --num-layers, which is unknown"
    if blocks is None and layers and pp > 1:
        virtual = max(1, (layers + sum(taken)) // pp // per_chunk) if per_chunk else virtual
        blocks = _even_split(flags, layers + sum(taken), pp, virtual, ends)
        blocks[0] -= taken[0]
        blocks[-1] -= taken[1]
    if blocks and len(blocks) % pp:
        flags.refuse("pipeline_model_parallel_layout", f"Its {len(blocks)} chunks must be a multiple of pp={pp}.")
    if pp > 1:
        virtual = len(blocks) // pp if blocks else virtual
        reading.layout |= {"virtual_stages": virtual, "schedule": "interleaved" if virtual > 1 else "1f1b"}
        reading.layout |= {"split": "/".join(map(str, blocks))} if blocks else {}


def _even_split(flags: Settings, layers: int, pp: int, virtual: int, ends: list[int | None]) -> list[int]:
    middle, rest = pp - sum(map(bool, ends)), layers - sum(filter(None, ends))
    if pp * virtual <= min(layers, MAX_LAYERS + 2):
        per_rank = [rest // max(middle, 1)] * pp
        per_rank[0], per_rank[-1] = ends[0] or per_rank[0], ends[1] or per_rank[-1]
        blocks = [count // virtual for count in per_rank] * virtual
        if sum(blocks) == layers and min(blocks) > 0:
            return blocks
    raise PlannerError(
        "bad_layout",
        f"{flags.where}: {layers} layers do not divide over {pp * virtual} pipeline chunks, so Megatron would refuse "
        "the job or drop layers.",
        "Give it --pipeline-model-parallel-layout, or change the pipeline size.",
    )


def _parse_layout(flags: Settings) -> list[int]:
    """Blocks per chunk, from a string such as `Et*3|(tt|)*29,m|L`."""
    name = "pipeline_model_parallel_layout"

    def repeated(match: re.Match[str]) -> str:
        if len(match[2]) > 5 or len(match[1]) * int(match[2]) > _MAX_LAYOUT_CHARACTERS:
            flags.refuse(name, f"A model has at most {MAX_LAYERS:,} layers.")
        return match[1] * int(match[2])

    text = str(flags.get(name)).replace(",", "").replace("\\", "").strip("\"'")
    for pattern in (r"\(([^()]+)\)\*(\d+)", r"(.)\*(\d+)"):
        if len(text) > _MAX_LAYOUT_CHARACTERS:
            break
        text = re.sub(pattern, repeated, text)
    if len(text) > _MAX_LAYOUT_CHARACTERS or not re.fullmatch(r"E[t|]*[m|]*L", text):
        flags.refuse(name, "Write it as Et*8|t*8|t*8|t*8L.")
    return [chunk.count("t") for chunk in text.split("|")]


def _read_sharding(flags: Settings, reading: Reading) -> None:
    layout = reading.layout
    zero = int(flags.switch("use_distributed_optimizer"))
    stages = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
    fsdp = flags.switch("use_megatron_fsdp") or flags.switch("use_custom_fsdp")
    if fsdp:
        zero = flags.choice("data_parallel_sharding_strategy", stages, 0)
        flags.get("no_gradient_accumulation_fusion")
    elif flags.switch("use_torch_fsdp2"):
        zero = 3 if flags.flag("torch_fsdp2_reshard_after_forward", True) else 2
        reading.notes.append("--use-torch-fsdp2 is priced as Megatron's own FSDP.")
    layout |= {"zero": zero, "overlap_grads": flags.switch("overlap_grad_reduce") or zero > 1}
    if zero == 1 and layout["overlap_grads"] and not flags.switch("overlap_param_gather"):
        reading.notes.append("It is priced with --overlap-param-gather, which it lacks: add that flag.")
    reading.optimizer_instances = flags.count("num_distributed_optimizer_instances", 1)
    element_bytes = gradient_bytes(precision := str(reading.job["precision"]), MEGATRON.software)
    if precision in ("bf16", "fp8") and zero < 2 and flags.switch("grad_reduce_in_bf16"):
        layout["compression"] = reading.job["allow"] = "bf16"
        element_bytes = 2
    if (elements := flags.optional("ddp_bucket_size")) and layout["overlap_grads"] and zero < 2:
        layout["bucket_mib"] = elements * element_bytes / 2**20
    group = flags.get("sharp_enabled_group")
    if flags.switch("use_sharp"):
        layout["in_network"] = "shards" if zero and group != "dp_replica" else "replicas"


def _read_memory(flags: Settings, reading: Reading) -> None:
    layout = reading.layout
    recompute = flags.choice("recompute_granularity", {"selective": "selective", "full": "full"}, "none")
    recompute = "selective" if flags.switch("recompute_activations") else recompute
    recompute = "full" if flags.switch("checkpoint_activations") else recompute
    method, count = flags.get("recompute_method"), flags.count("recompute_num_layers", 1, least=0)
    modules = set(re.findall(r"\w+", str(flags.get("recompute_modules"))))
    layout["recompute"] = recompute
    if recompute == "full" and method == "block":
        layout |= {"recompute": "mixed" if count else "none", "recompute_layers": count}
    elif recompute == "full" and count > 1:
        reading.notes.append(f"Recomputing {count} blocks at a time is priced as one at a time.")
    elif recompute == "selective" and ("layernorm" not in modules or modules & {"mlp", "moe", "shared_experts"}):
        reading.notes.append(
            "Selective recomputation is priced for --recompute-modules layernorm moe_act mla_up_proj (and core_attn "
            "if attention is unfused), which is not this job's list."
        )
    layout["offload"] = "optimizer" if flags.switch("optimizer_cpu_offload") else "none"
    if layout["offload"] == "optimizer" and flags.number("optimizer_offload_fraction", 1) < 1:
        reading.notes.append("--optimizer-offload-fraction is priced as 1.")
    if count := flags.count("cpu_offloading_num_layers", 0, least=0):
        layout |= {"offload": "activations", "offload_layers": count}
    fused = flags.switch("cross_entropy_loss_fusion") and flags.get("cross_entropy_fusion_impl") == "te"
    layout["loss"] = "fused" if fused else "plain"  # the native fusion still casts the logits to fp32
