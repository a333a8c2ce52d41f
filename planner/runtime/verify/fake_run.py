"""One rank of a plan at full scale, on fake tensors and PyTorch's fake process group: its traffic and its memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import _compute_bucket_assignment_by_size
from torch.distributed.pipelining import schedules
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.nn.parallel import DistributedDataParallel, distributed
from torch.utils._python_dispatch import TorchDispatchMode

from planner.plan.layout import DEFAULT_RANK_ORDER
from planner.runtime.apply.find_modules import blocks_of
from planner.runtime.apply.mesh import Mesh, mesh_of
from planner.runtime.apply.parallel import DTYPES, Parallel, Recipe
from planner.runtime.examples import preload, samples, subject_of
from planner.runtime.trace.fake_tensors import fake_mode, faking, forget_value, gpu_kernels, tensors_in
from planner.runtime.user_module import Inputs, any_loss, call
from planner.runtime.verify.count_collectives import CountingTraffic, Traffic, padding_of
from planner.runtime.verify.launch import run_apart, usable_gpus

CPU = torch.device("cpu")
MANY_CHUNKS = 16


@dataclass(frozen=True)
class FakeRun:
    traffic: Traffic
    padding: float
    peak_bytes: float  # of tensors


class _CountingMemory(TorchDispatchMode):
    """The bytes of all live storages. FSDP frees its gathered weights by resizing theirs."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live_bytes = self.peak_bytes = 0
        self.is_paused = False
        self._sizes: dict[int, int] = {}

    def note(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.live_bytes += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        if func is torch.ops._c10d_functional.wait_tensor.default:  # only its fake form makes a new tensor
            return args[0]
        result = func(*args, **kwargs or {})
        for tensor in () if self.is_paused else tensors_in(result):
            self.note(tensor.untyped_storage())
        return result

    def watching(self, stack: ExitStack) -> None:
        resize, infer = torch.UntypedStorage.resize_, ShardingPropagator._propagate_tensor_meta_non_cached

        def resized(storage: torch.UntypedStorage, size: int) -> Any:
            result = resize(storage, size)
            self.note(storage)
            return result

        def inferred(*args: Any) -> Any:  # DTensor tries each operator on whole fake tensors, to learn the shapes
            with patch.object(self, "is_paused", True):
                return infer(*args)

        stack.enter_context(patch.object(torch.UntypedStorage, "resize_", resized))
        stack.enter_context(patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", inferred))
        stack.enter_context(self)


def rehearse(recipe: Recipe, stage: int, timeout_s: float) -> FakeRun:
    """One step of the stage's first rank, with the optimizer's state already there."""
    layout = recipe.assignment.layout
    rank = stage * layout.tp * layout.cp * (layout.dp if layout.rank_order == DEFAULT_RANK_ORDER else 1)
    return run_apart({rank: partial(_fake_rank, recipe, rank)}, timeout_s, fork=not usable_gpus())[0]


def _fake_rank(recipe: Recipe, rank: int) -> FakeRun:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    preload(recipe.graph)
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=recipe.assignment.layout.devices)
    mesh, memory = mesh_of(recipe.assignment.layout, CPU), _CountingMemory()
    with ExitStack() as stack:
        stack.enter_context(gpu_kernels())
        stack.enter_context(patch.object(schedules._PipelineSchedule, "_warmup_p2p", _no_handshake, create=True))
        stack.enter_context(patch.object(distributed, "_verify_param_shape_across_processes"))  # DDP's, by value
        stack.enter_context(patch.object(dist, "_compute_bucket_assignment_by_size", _settled_buckets(recipe)))
        stack.enter_context(patch.object(torch, "chunk", _quick_chunks))
        stack.enter_context(faking(fake_mode()))
        memory.watching(stack)
        parallel, inputs = _prepared(recipe, mesh)
        trained = [each for _, each in parallel.named_parameters() if each.requires_grad]
        moments = [torch.zeros_like(each) for each in 2 * trained]  # a fused AdamW needs nothing else
        memory.peak_bytes = memory.live_bytes
        with CountingTraffic() as counter:
            parallel.step(inputs)
        del moments
    return FakeRun(counter.traffic, padding_of(trained), memory.peak_bytes)


def _prepared(recipe: Recipe, mesh: Mesh) -> tuple[Parallel, Inputs]:
    layout = recipe.assignment.layout
    module, inputs = subject_of(recipe.graph, recipe.job, (recipe.job.global_batch or 0) // layout.dp)
    for parameter in module.train().parameters():
        forget_value(parameter)
    options = _stage_shapes(module, inputs, recipe) if layout.pp > 1 else lambda chunk: {}
    parallel = Parallel(module, recipe, mesh, any_loss, stage_options=options)
    own = {each for part in parallel.modules for each in part.modules()}
    for _, block in blocks_of(module, recipe.graph):
        for parameter in () if block in own else block.parameters():
            parameter.untyped_storage().resize_(0)  # other stages' blocks never come to the device
    if isinstance(root := parallel._roots[0], DistributedDataParallel):
        root.register_comm_hook(root.process_group, _reduce_bucket)
        root.reducer = _SettledReducer(root.reducer)  # type: ignore[assignment]
        parallel.step(inputs)  # DDP's first step differs from the rest
    return parallel, inputs


class _SettledReducer:
    """After one step DDP's ranks agree on new buckets, by values that fake tensors do not have."""

    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def _rebuild_buckets(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)


def _quick_chunks(tensor: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """FSDP makes a view of each weight for every rank. Without values, one view can stand for all that are alike."""
    if chunks < MANY_CHUNKS or not tensor.shape[dim]:
        return tensor.chunk(chunks, dim)
    length = -(-tensor.shape[dim] // chunks)
    whole, rest = divmod(tensor.shape[dim], length)
    return (tensor.narrow(dim, 0, length),) * whole + (tensor.narrow(dim, 0, rest),) * bool(rest)


def _settled_buckets(recipe: Recipe) -> Callable[..., Any]:
    """DDP's buckets as they will be, in place of the single one that it starts with."""
    layout, assign = recipe.assignment.layout, _compute_bucket_assignment_by_size
    caps_bytes = [round(2**20 * cap) for cap in layout.bucket_caps_mib or [layout.bucket_mib or 25]]

    def from_the_end(tensors: list[Tensor], *_: Any) -> tuple[list[list[int]], list[int]]:
        """A list of caps follows the backward pass."""
        buckets, caps = assign(tensors[::-1], caps_bytes)
        return [[len(tensors) - 1 - index for index in each[::-1]] for each in buckets[::-1]], caps[::-1]

    return from_the_end if layout.buckets else lambda tensors, _, *rest: assign(tensors, caps_bytes, *rest)


def _reduce_bucket(group: Any, bucket: Any) -> Any:
    """DDP waits for a result, which the fake group does not give."""
    dist.all_reduce(bucket.buffer(), group=group)
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


_reduce_bucket.__annotations__ = {}  # DDP compares them with classes, and here they are strings


def _stage_shapes(module: nn.Module, inputs: Inputs, recipe: Recipe) -> Callable[[int], dict[str, Any]]:
    """Real stages learn their inputs' shapes from their neighbours, and fake ones have none."""
    layout, dtype, entering = recipe.assignment.layout, DTYPES[recipe.job.precision or "bf16"], list[Tensor]()
    with ExitStack() as stack, torch.no_grad(), torch.autocast("cpu", dtype, dtype != torch.float32):
        for _, block in blocks_of(module, recipe.graph):
            stack.enter_context(block.register_forward_pre_hook(lambda _, args: entering.append(args[0])))
        call(module, samples(inputs, 0, layout.micro_batch, CPU))
    starts, kinds = [0, *accumulate(recipe.assignment.blocks)], [(each.shape, each.dtype) for each in entering]
    entering.clear()  # or they would count as the step's memory

    def cut(chunk: int) -> tuple[Tensor, ...]:
        if chunk in (0, layout.chunks):
            return (torch.empty(1, requires_grad=True),) if chunk else ()
        (batch, length, *rest), kind = kinds[starts[chunk]]
        kind = dtype if layout.zero else kind
        return (torch.empty(batch, length // layout.cp, *rest, dtype=kind, requires_grad=True),)

    return lambda chunk: {"input_args": cut(chunk), "output_args": cut(chunk + 1)}


def _no_handshake(schedule: Any, stages: list[Any], *_: Any) -> None:
    from torch.distributed.pipelining._utils import InferenceMode

    for stage in stages:
        stage._inference_mode = InferenceMode.STATIC
