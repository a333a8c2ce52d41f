"""Where each trainer can switch on a lossy gradient exchange, a two-level one, or a list of buckets."""

from __future__ import annotations

from planner.plan.layout import TWO_LEVEL, Layout
from planner.targets.target import Case, reads


def _is_ddp(layout: Layout) -> bool:
    return not layout.zero and layout.dp == layout.devices > 1


@reads("dp", "tp", "pp", "cp", "zero", "compression")
def hooks_belong_to_ddp(case: Case) -> str | None:
    layout = case.layout
    if layout.compression != "none" and not _is_ddp(layout):
        return f"compression={layout.compression} is a DDP hook. Use zero=0 on several devices, with dp alone."
    if layout.compression == "bf16" and not all(device.bf16 for device in case.cluster.device_kinds):
        return "Not every device can sum bf16. Use compression=fp16."
    if layout.compression == "powersgd" and case.job.precision == "fp16":
        return "One overflow under fp16's loss scaling would spoil PowerSGD's residual. Use bf16 or fp32."
    return None


@reads("dp", "tp", "pp", "cp", "zero", "bucket_mib", "buckets", "compression")
def listed_buckets_belong_to_ddp(case: Case) -> str | None:
    layout = case.layout
    if layout.buckets and (not _is_ddp(layout) or layout.bucket_mib or layout.compression != "none"):
        return "A list of buckets is for DDP without compression or bucket_mib. Use zero=0, with dp alone and above 1."
    return None


@reads("dp", "tp", "pp", "cp", "zero", "all_reduce", "in_network", "buckets", "compression", "sync")
def two_levels_are_a_ddp_hook(case: Case) -> str | None:
    layout, cluster = case.layout, case.cluster
    if layout.all_reduce != TWO_LEVEL:
        return None
    if not _is_ddp(layout) or cluster.nodes == 1 or cluster.devices_per_node == 1:
        return "all_reduce=two-level is a DDP hook. Use zero=0 with dp alone, on several nodes of several devices."
    if layout.buckets or (layout.compression, layout.sync, layout.in_network) != ("none", "synchronous", "none"):
        return "The two-level hook sums whole gradients in equal buckets, on the hosts. Use all_reduce=default."
    return None


@reads("buckets")
def no_listed_buckets(case: Case) -> str | None:
    return "This trainer takes no list of buckets. Use the pytorch target." if case.layout.buckets else None


@reads("dp", "tp", "pp", "cp", "shard_size", "bucket_mib", "buckets", "compression", "sync")
def copies_train_apart(case: Case) -> str | None:
    layout = case.layout
    if layout.sync == "synchronous":
        return None
    if layout.dp < layout.devices or layout.shard_size == layout.dp:
        return f"{layout.sync} averages whole copies of the model. Use dp alone, with a shard_size below it."
    if layout.compression != "none" or layout.buckets or layout.bucket_mib:
        return f"{layout.sync} sends weights, and no gradients. Use compression=none, without bucket sizes."
    return None


@reads("dp", "tp", "pp", "cp", "ep", "zero", "compression")
def zeropp_needs_zero_3(case: Case) -> str | None:
    layout, job = case.layout, case.job
    if layout.compression != "zero++":
        return None
    if layout.zero < 3 or layout.dp < layout.devices or layout.ep > 1:
        return "ZeRO++ needs zero=3, with dp alone. Use those, or compression=none."
    if job.precision == "fp32" or job.is_partly_trained:
        return "ZeRO++'s kernels quantise 16-bit weights that are all trained. Use bf16 or fp16, without adapters."
    return None


@reads("zero", "compression")
def megatron_narrows_fp32_gradients(case: Case) -> str | None:
    layout = case.layout
    if layout.compression != "none" and (
        case.job.arithmetic.base != "bf16" or case.job.gradient_dtype or layout.zero > 1
    ):
        return "Megatron compresses only its default gradients in bf16 training, at zero 0 or 1. Use compression=none."
    return None
