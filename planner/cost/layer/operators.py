"""One operator at its sharded shape: its time on the device, its launches, and the tensors that it saves."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from planner.cost.layer.kinds import Training, adapter_parameters, mean_keys
from planner.cost.layer.roofline import Kernels
from planner.cost.software import Software
from planner.model.graph import Op
from planner.plan.job import Job

LOSS_CHUNKS = 8
NF4_BYTES = 0.516  # four bits and a doubly quantised scale per 64 weights (the QLoRA paper's 4.127 bits)


class Shard(NamedTuple):
    """What a layout does to the shapes of a layer's operators."""

    micro_batch: int = 1
    tp: int = 1
    cp: int = 1
    ring: bool = True
    sequence_parallel: bool = False
    autocast: bool = False  # weights and the residual stream are fp32, and each matmul casts its operands
    loss: str = "plain"
    ep: int = 1
    etp: int = 1


@dataclass(frozen=True)
class Setting:
    """All that an operator's cost depends on."""

    kernels: Kernels
    software: Software
    job: Job
    shard: Shard
    training: Training
    in_block: bool

    def shape(self, op: Op) -> tuple[float, float, float]:
        """Rows, input width and output width on one rank."""
        shard = self.shard
        rows = op.rows.at(self.job.seq_len or 0) * shard.micro_batch / shard.cp
        ways = shard.tp
        if op.experts:  # the busiest expert rank sets the pace; its tensor group works on the same rows
            rows *= (self.job.router_imbalance if shard.ep > 1 else 1) / shard.tp
            rows, ways = rows * (1 if op.split == "none" else shard.etp), shard.etp
        elif op.split == "none" and shard.sequence_parallel:
            rows /= shard.tp
        width_in = op.width_in / ways if op.split in ("local", "row") else op.width_in
        width_out = op.width_out / ways if op.split in ("local", "column") else op.width_out
        if not self.in_block and op.split == "column":
            width_out = ceil(width_out / self.software.vocabulary_multiple) * self.software.vocabulary_multiple
        return rows, width_in, width_out

    def is_eager(self, op: Op) -> bool:
        compiled = self.job.compile and (op.kind != "loss" or self.software.compiles_loss)
        return op.kind in self.software.eager and not compiled

    def is_unfused(self, op: Op) -> bool:
        biased = bool(op.attention and op.attention.bias)
        return self.job.attention == "unfused" or (biased and not self.software.fused_bias)

    def parts(self, op: Op) -> int:
        return 1 if self.software.fused_matmuls or op.experts else op.parts


class OpCost(NamedTuple):
    forward_s: float
    backward_s: float
    forward_launches: float
    backward_launches: float
    saved_bytes: float
    output_bytes: float
    working_bytes: float  # temporaries of its backward pass
    weight_s: float = 0  # the part of the backward pass that computes the weight's gradient


class Passes(NamedTuple):
    """An elementwise operator, in tensors of its output's size at the activations' precision."""

    forward: float  # read and written
    backward: float
    saved: float
    forward_kernels: int = 1
    backward_kernels: int = 1
    working: float = 2


FUSED = {
    "layer_norm": Passes(2, 5, 1, 1, 2),  # the backward pass reads both tensors again for the weight's gradient
    "rms_norm": Passes(2, 5, 1, 1, 2),
    "batch_norm": Passes(3, 5, 1, 2, 2),
    "relu": Passes(2, 3, 0),  # it saves its output, which the next matmul holds anyway
    "gelu": Passes(2, 3, 1),
    "gelu_composite": Passes(2, 3, 1),
    "glu": Passes(3, 5, 2, working=3),
    "rope": Passes(2, 2, 0, 2, 2),
    "softcap": Passes(2, 3, 1),
    "dropout": Passes(0.5, 2.5, 0.5, 0, 1),  # joined to the residual addition; a mask is one byte an element
    "add": Passes(3, 3, 0),  # backward: the two branches' gradients are summed
    "dispatch": Passes(4, 4, 0, 10, 4),  # rows are sorted by rank, and again by expert, after a count on the host
    "combine": Passes(4, 4, 0, 3, 3),
    "embedding": Passes(2, 4, 0, 2, 6),
    "loss": Passes(15, 11, 2, 10, 4, working=1),  # cast to fp32, then max, subtract, exp, sum and divide in place
}
EAGER = {
    "rms_norm": Passes(18, 42, 3, 8, 14, working=8),  # through fp32, whose copy of the input is saved
    "gelu_composite": Passes(18, 30, 4, 8, 13, working=3),
    "glu": Passes(5, 9, 3, 2, 3, working=3),
    "rope": Passes(10, 16, 0, 10, 18),
    "softcap": Passes(6, 7, 1, 3, 3),
    "dropout": Passes(2.5, 2.5, 0.5),
    "dispatch": Passes(2, 4, 0, 12, 6),
    "combine": Passes(6, 10, 1, 6, 8),
    "loss": Passes(7, 11, 2, 4, 4, working=5),  # the peak holds three fp32 copies beside the logits
}
FUSED_LOSS = Passes(3, 2, 1, 3, 1, working=1)


def op_cost(op: Op, setting: Setting) -> OpCost:
    if op.kind in ("matmul", "conv"):
        cost = _matmul(op, setting)
    elif op.kind == "attention":
        cost = _unfused_attention(op, setting) if setting.is_unfused(op) else _attention(op, setting)
    else:
        cost = _elementwise(op, setting)
    if setting.training == "frozen":
        return OpCost(cost.forward_s, 0, cost.forward_launches, 0, 0, cost.output_bytes, cost.working_bytes)
    if op.saved_bytes is not None and op.kind not in ("attention", "loss"):
        rows, width_in, _ = setting.shape(op)
        share = width_in / op.width_in if op.width_in else 1
        return cost._replace(saved_bytes=op.saved_bytes * rows * share * setting.kernels.element_bytes / 2)
    is_norm_in_fp32 = op.kind.endswith("norm") and (setting.shard.autocast or setting.kernels.element_bytes == 4)
    if op.eager_saved and "rms_norm" in setting.software.eager and not (setting.job.compile or is_norm_in_fp32):
        return cost._replace(saved_bytes=cost.saved_bytes + op.eager_saved * cost.output_bytes)
    return cost


def _elementwise(op: Op, setting: Setting) -> OpCost:
    kernels = setting.kernels
    rows, width_in, width_out = setting.shape(op)
    tensor_bytes = rows * (width_in if op.kind == "loss" else width_out) * kernels.element_bytes
    passes = (EAGER if setting.is_eager(op) else FUSED).get(op.kind)
    if passes is None:
        ratio = width_in / width_out if width_out else 0
        passes = Passes(1 + ratio, 1 + ratio, ratio if op.kind == "pool" else 0)
    elif op.kind == "loss":
        passes = _loss_passes(passes, setting)
    elif setting.shard.autocast and op.split == "none" and op.kind in ("layer_norm", "rms_norm", "add"):
        if passes is EAGER["rms_norm"]:
            passes = passes._replace(saved=4)
        else:
            tensor_bytes *= 2
    backward_bytes = passes.backward * tensor_bytes
    if op.kind == "embedding" and setting.training == "trained":  # a dense gradient is zeroed, then accumulated
        backward_bytes += width_in * width_out * 4 * kernels.element_bytes
    return OpCost(
        kernels.stream_s(passes.forward * tensor_bytes, passes.forward_kernels),
        kernels.stream_s(backward_bytes, passes.backward_kernels),
        passes.forward_kernels,
        passes.backward_kernels,
        passes.saved * tensor_bytes,
        0 if op.kind == "loss" else tensor_bytes,
        passes.working * tensor_bytes,
    )


def _loss_passes(passes: Passes, setting: Setting) -> Passes:
    if setting.shard.loss == "fused" or (setting.job.compile and setting.software.compiles_loss):
        passes = FUSED_LOSS
    elif setting.kernels.element_bytes == 4:  # the logits are fp32 already
        passes = passes._replace(forward=passes.forward / 2, backward=passes.backward / 2, saved=1, working=2)
    if setting.shard.loss != "chunked":
        return passes
    return passes._replace(
        saved=0,
        working=(passes.saved + passes.working) / LOSS_CHUNKS,
        forward_kernels=(passes.forward_kernels + 1) * LOSS_CHUNKS,
        backward_kernels=(passes.backward_kernels + 3) * LOSS_CHUNKS,
    )


def _matmul(op: Op, setting: Setting) -> OpCost:
    kernels, software, job, shard = setting.kernels, setting.software, setting.job, setting.shard
    rows, width_in, width_out = setting.shape(op)
    element_bytes, parts = kernels.element_bytes, setting.parts(op)
    count = op.experts / shard.ep if op.experts else 1
    fp8 = job.precision == "fp8" and setting.in_block and op.name != "router"
    scale = parts * (1 / kernels.conv_rate if op.kind == "conv" else 1)
    if op.kind == "matmul" and not op.experts:
        scale *= kernels.alignment_slowdown(width_in, width_out)
    elif op.experts and shard.autocast:  # autocast does not cover grouped matmuls, which stay on the CUDA cores
        scale *= kernels.device.fp16_tflops / kernels.device.fp32_tflops
    m, k, n = rows / count, width_in, width_out / parts
    forward_s = scale * kernels.matmul_s(m, k, n, count, fp8=fp8)
    input_s = scale * kernels.matmul_s(m, n, k, count, fp8=fp8)
    inputs, outputs, weights = rows * k / op.kernel_area, rows * width_out, count * k * width_out
    input_s += kernels.stream_s(3 * inputs * element_bytes * (parts - 1), parts - 1)  # the parts' gradients are summed
    forward_launches, backward_launches = float(parts), 2.0 * parts - 1
    saved_bytes = 0 if op.shares_input else inputs * (1 if fp8 else element_bytes)
    weight_s = 0.0
    if setting.training == "trained":
        gradient_bytes = 4 if job.precision in software.fp32_gradients or shard.autocast else element_bytes
        # A fused matmul reads and writes the buffer under its arithmetic; otherwise a kernel adds the two.
        fused = software.fused_accumulation
        added_bytes = weights * (2 * gradient_bytes + (-element_bytes if fused else element_bytes))
        weight_s = scale * kernels.matmul_s(k, m, n, count, fp8=fp8)
        weight_s += kernels.stream_s(added_bytes * (kernels.constants.matmul_traffic if fused else 1), 0)
        backward_launches += parts * (1 if fused else 2)
        if op.parameters > op.width_in * op.width_out * max(op.experts, 1):  # a bias, whose gradient is a sum
            weight_s += kernels.stream_s(outputs * element_bytes, parts)
            backward_launches += parts
    elif setting.training == "adapted" and adapter_parameters(op, job.adapter_rank):
        thin_s = parts * (kernels.matmul_s(m, k, job.adapter_rank) + kernels.matmul_s(m, job.adapter_rank, n))
        forward_s += thin_s + kernels.stream_s(5 * outputs * element_bytes, 2 * parts)  # scaled, then added
        input_s += 2 * thin_s + kernels.stream_s((2 * outputs + 3 * inputs * parts) * element_bytes, 2 * parts)
        forward_launches, backward_launches = forward_launches + 6 * parts, backward_launches + 8 * parts
    else:
        saved_bytes = 0
    if job.adapter == "qlora" and setting.in_block:  # the weight is unpacked for each use
        unpack_s = kernels.stream_s(weights * (NF4_BYTES + element_bytes), 2 * parts)
        forward_s, input_s = forward_s + unpack_s, input_s + unpack_s
        forward_launches, backward_launches = forward_launches + 2 * parts, backward_launches + 2 * parts
    if fp8:  # a cast reads 16 bits and writes 8, plain and transposed; Transformer Engine keeps the weight's
        recast = 0 if software.transformer_engine else weights
        forward_s += kernels.stream_s(4 * (inputs + recast), parts)
        input_s += kernels.stream_s(4 * (outputs + recast), parts)
        forward_launches, backward_launches = forward_launches + parts, backward_launches + parts
    elif shard.autocast and setting.training == "trained":
        cast = weights + (inputs * parts if op.split != "row" else 0)
        forward_s += kernels.stream_s(6 * cast, 2 * parts)
        input_s += kernels.stream_s(6 * cast, 2 * parts)
        forward_launches, backward_launches = forward_launches + 2 * parts, backward_launches + 2 * parts
        saved_bytes = (weights + inputs * parts) * element_bytes
    if op.experts and software.transformer_engine:  # its grouped matmul is a loop, with a cast for each expert in fp8
        looped = count * kernels.constants.launch_s / kernels.constants.wrapped_launch_s
        forward_launches += looped + count * fp8
        backward_launches += 2 * looped + count * fp8
    if op.split == "column" and shard.sequence_parallel and software.regather_inputs and not op.experts:
        saved_bytes /= shard.tp
    is_logits = not setting.in_block and op.split == "column"  # the loss counts those
    working_bytes = (inputs + (0 if is_logits else outputs)) * element_bytes
    return OpCost(
        forward_s,
        input_s + weight_s,
        forward_launches,
        backward_launches,
        saved_bytes,
        outputs * element_bytes,
        working_bytes,
        weight_s,
    )


def _attention(op: Op, setting: Setting) -> OpCost:
    """A fused kernel. Its backward pass has five matmuls to the forward's two, as it computes the scores again."""
    kernels, heads, shard = setting.kernels, op.attention, setting.shard
    assert heads and setting.job.attention
    rows, width_in, width_out = setting.shape(op)
    steps = shard.cp if shard.ring else 1  # a ring runs the kernel once per block of keys, and merges the outputs
    keys = mean_keys(op, setting.job) + kernels.constants.edge_keys * steps
    score_flops = 2 * (heads.head_dim + heads.value_dim) + kernels.constants.score_flops * (1 + heads.dropout)
    math_s = rows * keys * heads.heads / shard.tp * score_flops / kernels.attention_flops_per_s(setting.job.attention)
    input_bytes, output_bytes = rows * width_in * kernels.element_bytes, rows * width_out * kernels.element_bytes
    reordered_bytes = 0.0 if shard.cp == 1 else 3 * output_bytes * steps if shard.ring else 4 * input_bytes
    launches = 2 * steps + 4 * (shard.cp > 1) * steps
    return OpCost(
        math_s + kernels.stream_s(reordered_bytes, launches),
        2.5 * math_s + kernels.stream_s(reordered_bytes + 2 * (input_bytes + output_bytes), 2 * launches),
        launches,
        2 * launches,
        # The output is saved by the next matmul, unless that keeps another precision or another order.
        input_bytes + output_bytes * (setting.job.precision == "fp8" or not shard.ring),
        output_bytes,
        input_bytes + 3 * output_bytes,
    )


def _unfused_attention(op: Op, setting: Setting) -> OpCost:
    """Two batched matmuls around a softmax, on every score whatever the mask."""
    kernels, heads, shard = setting.kernels, op.attention, setting.shard
    assert heads
    rows, width_in, width_out = setting.shape(op)
    count, keys = shard.micro_batch * heads.heads / shard.tp, heads.keys.at(setting.job.seq_len or 0)
    queries, element_bytes = rows / shard.micro_batch, kernels.element_bytes
    slowdown = kernels.alignment_slowdown(heads.head_dim)
    scores_s = slowdown * kernels.matmul_s(queries, heads.head_dim, keys, count)
    values_s = slowdown * kernels.matmul_s(queries, keys, heads.value_dim, count)
    if setting.software.fused_softmax and count % 4 == 0:  # Megatron's kernel takes four heads at a time
        softmax = Passes(1.5 if heads.causal else 2, 2 if heads.causal else 3, 1)
    elif element_bytes == 4:
        softmax = Passes(6, 7, 1, 3, 3)  # scale, mask, softmax
    else:
        softmax = Passes(14, 16, 3, 5, 5, working=4)  # the same through fp32, whose result is saved too
    dropout = Passes(2.5, 2.5, 1.5) if heads.dropout else Passes(0, 0, 0, 0, 0)
    score_bytes = count * queries * keys * element_bytes
    pass_s = score_bytes / (kernels.bytes_per_s * kernels.constants.softmax_streaming)
    input_bytes, output_bytes = rows * width_in * element_bytes, rows * width_out * element_bytes
    forward_launches = 4 + softmax.forward_kernels + dropout.forward_kernels
    backward_launches = 8 + softmax.backward_kernels + dropout.backward_kernels
    forward_s = scores_s + values_s + (softmax.forward + dropout.forward) * pass_s
    backward_s = scores_s + 3 * values_s + (softmax.backward + dropout.backward) * pass_s
    return OpCost(  # heads are copied into and out of the batch's order
        forward_s + kernels.stream_s(2 * output_bytes, forward_launches - 2),
        backward_s + kernels.stream_s(2 * (input_bytes + output_bytes), backward_launches - 4),
        forward_launches,
        backward_launches,
        3 * output_bytes + (softmax.saved + dropout.saved) * score_bytes,
        output_bytes,
        softmax.working * score_bytes,
    )
