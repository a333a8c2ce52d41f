"""Measure matmuls, attention and whole transformers steps on one GPU. Needs only torch, transformers and peft.

    python benchmarks/measure_gpu.py DEVICE_NAME FOLDER

Writes `kernels.jsonl`, and `steps.jsonl` in the format of `planner estimate --runs`.
"""

from __future__ import annotations

import gc
import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

Row = dict[str, Any]
GIB = 2**30


def decoder(family: str, width: int, mlp: int, layers: int, heads: int, kv_heads: int, vocab: int, **more: Any) -> Row:
    keys = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    shape = dict(zip(keys, (family, width, mlp, layers, heads), strict=True))
    return shape | {"num_key_value_heads": kv_heads, "vocab_size": vocab, "max_position_embeddings": 32768} | more


# Each model, with the sequence lengths and micro-batches to try. The large ones are cut to a few layers.
MODELS: dict[str, tuple[Row, list[tuple[int, int]]]] = {
    "llama-1b": (decoder("llama", 2048, 8192, 16, 32, 8, 128256, tie_word_embeddings=True), [(512, 1), (4096, 2)]),
    "llama-8b-cut": (decoder("llama", 4096, 14336, 6, 32, 8, 128256), [(2048, 1), (8192, 1)]),
    "llama-70b-cut": (decoder("llama", 8192, 28672, 2, 64, 8, 32000), [(4096, 2)]),
    "qwen2-0.5b": (decoder("qwen2", 896, 4864, 24, 14, 2, 151936, tie_word_embeddings=True), [(2048, 4)]),
    "qwen3-cut": (decoder("qwen3", 2560, 9728, 8, 32, 8, 151936, head_dim=128), [(4096, 2)]),
    "gemma2-cut": (decoder("gemma2", 3584, 14336, 4, 16, 8, 256000, head_dim=256), [(4096, 1)]),
    "mixtral-cut": (decoder("mixtral", 4096, 14336, 1, 32, 8, 32000, num_local_experts=8), [(4096, 2)]),
    "qwen3-moe-cut": (decoder("qwen3_moe", 2048, 6144, 3, 32, 4, 151936, head_dim=128, num_experts=128), [(4096, 1)]),
    "gpt2": ({"model_type": "gpt2"}, [(1024, 1), (1024, 16)]),
    "neox-1.4b": (decoder("gpt_neox", 2048, 8192, 24, 16, 16, 50304), [(2048, 4)]),
    "bert-base": ({"model_type": "bert"}, [(128, 8), (512, 64)]),
    "t5-base": ({"model_type": "t5", "d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}, [(512, 16)]),
}
# zero 0 is fp32 weights under autocast; zero 3 is FSDP2 on one rank, which computes in bf16.
VARIANTS = [(0, "none", "none"), (3, "none", "none"), (3, "full", "none")]
ADAPTED = ("llama-1b", "llama-8b-cut")


def device_time_s(call: Callable[[], object], duration_s: float = 0.05) -> float:
    """Replays a CUDA graph of the call, so that the host's launch cost is left out."""
    call()
    graph, repeats = torch.cuda.CUDAGraph(), 5
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    times_s: list[float] = []
    while sum(times_s) < duration_s or len(times_s) < 3:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times_s.append(start.elapsed_time(end) / 1e3)
    return median(times_s) / repeats


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def matmuls() -> Iterator[Row]:
    widths = [(768, 768), (768, 3072), (2048, 256), (256, 2048), (4096, 512), (512, 4096), (4096, 4096), (4096, 14336)]
    widths += [(1792, 4096), (8192, 1280), (8192, 7168), (12288, 12288), (7168, 2048), (768, 50257), (2050, 2050)]
    for rows, (depth, columns) in product((128, 512, 2048, 8192, 32768), widths):
        x, weight, gradient = random(rows, depth), random(columns, depth), random(rows, columns)
        operands = ((x, weight.T), (gradient, weight), (gradient.T, x))
        time_s = sum(device_time_s(partial(torch.mm, *pair)) for pair in operands)
        yield {"kind": "matmul", "rows": rows, "depth": depth, "columns": columns, "time_s": time_s}


def attentions() -> Iterator[Row]:
    backends = {"flash2": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
    shapes = ((512, 16), (2048, 4), (8192, 1), (32768, 1))
    for kernel, (seq_len, batch), heads, head_dim, causal in product(backends, shapes, (8, 32), (64, 128), (1, 0)):
        qkv = [random(batch, heads, seq_len, head_dim).requires_grad_() for _ in range(3)]

        def both_passes(qkv: list[torch.Tensor] = qkv, causal: int = causal) -> None:
            output = scaled_dot_product_attention(*qkv, is_causal=bool(causal))
            torch.autograd.grad(output, qkv, output)

        with sdpa_kernel(backends[kernel]):
            time_s = device_time_s(both_passes)
        shape = {"seq_len": seq_len, "batch": batch, "heads": heads, "head_dim": head_dim, "causal": bool(causal)}
        yield {"kind": "attention", "kernel": kernel, **shape, "time_s": time_s}


def build(config: Row, zero: int, recompute: str, adapter: str) -> Any:
    heads = {"bert": transformers.AutoModelForMaskedLM, "t5": transformers.AutoModelForSeq2SeqLM}
    settings = transformers.AutoConfig.for_model(**config, use_cache=False)
    settings.decoder_start_token_id = settings.pad_token_id = 0
    with torch.device("cuda"):
        dtype = torch.float32 if adapter == "none" else torch.bfloat16
        model = heads.get(config["model_type"], transformers.AutoModelForCausalLM).from_config(settings, dtype=dtype)
    if recompute == "full":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if adapter == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    if zero:
        policy = MixedPrecisionPolicy(torch.bfloat16)
        blocks = [each for each in model.modules() if isinstance(each, transformers.GradientCheckpointingLayer)]
        for module in (*blocks, model):
            fully_shard(module, mp_policy=policy)
    return model.train()


def measure_step(config: Row, seq_len: int, micro_batch: int, zero: int, recompute: str, adapter: str) -> Row:
    """Steps of two micro-batches with clipping and fused AdamW: the median of three, after two more."""
    model = build(config, zero, recompute, adapter)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-6, fused=True)
    tokens = torch.randint(1, model.config.vocab_size, (micro_batch, seq_len), device="cuda")
    times_s = []
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(5):
        start_s = time.perf_counter()
        for _ in range(2):
            with torch.autocast("cuda", torch.bfloat16, enabled=not zero):
                loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        times_s.append(time.perf_counter() - start_s)
    free, total = torch.cuda.mem_get_info()
    return {
        "step_time_s": round(median(times_s[2:]), 5),
        "oom": False,
        "peak_memory_gib": round(torch.cuda.max_memory_allocated() / GIB, 3),
        "memory_kind": "allocated",
        "peak_reserved_gib": round(torch.cuda.max_memory_reserved() / GIB, 3),
        "context_gib": round((total - free - torch.cuda.memory_reserved()) / GIB, 3),
    }


def steps(device: str) -> Iterator[Row]:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    probe = random(1, 8, 2048, 128).requires_grad_()
    is_cudnn = torch._fused_sdp_choice(probe, probe, probe, is_causal=True) == SDPBackend.CUDNN_ATTENTION.value
    for name, (config, shapes) in MODELS.items():
        variants = VARIANTS + [(0, "none", "lora")] * (name in ADAPTED)
        for (seq_len, micro_batch), (zero, recompute, adapter) in product(shapes, variants):
            try:
                measured = measure_step(config, seq_len, micro_batch, zero, recompute, adapter)
            except torch.OutOfMemoryError:
                measured = {"oom": True}
            except (RuntimeError, ValueError, TypeError) as error:
                print(f"{name} did not run: {error}", file=sys.stderr)
                continue
            finally:
                gc.collect()
            job = {"seq_len": seq_len, "global_batch": 2 * micro_batch, "precision": "bf16", "adapter": adapter}
            yield {
                "id": f"{name}-{seq_len}x{micro_batch}-zero{zero}-{recompute}-{adapter}",
                "source": {"name": "transformers-one-gpu"},
                "model": config,
                "cluster": {"device": device, "nodes": 1, "devices_per_node": 1},
                "job": job | {"framework": "transformers", "attention": "cudnn" if is_cudnn else "flash2"},
                "layout": {"micro_batch": micro_batch, "zero": zero, "recompute": recompute},
                "measured": measured,
                "assumed": [],
            }
    dist.destroy_process_group()


def main() -> None:
    device, folder = sys.argv[1], Path(sys.argv[2])
    print(torch.cuda.get_device_name(), torch.__version__, transformers.__version__)
    kernel_rows = ({"device": device, **row} for rows in (matmuls(), attentions()) for row in rows)
    for name, rows in (("steps.jsonl", steps(device)), ("kernels.jsonl", kernel_rows)):
        with (folder / name).open("w") as file:
            for row in rows:
                print(json.dumps(row), file=file, flush=True)


if __name__ == "__main__":
    main()
