"""Applying a plan to a module, with PyTorch's own DeviceMesh, DDP, FSDP2, tensor parallelism and pipelining."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import HashStore
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from planner.errors import PlannerError
from planner.model.graph import Model
from planner.model.record import model_of
from planner.plan.document import Plan
from planner.plan.job import Job
from planner.plan.layout import TWO_LEVEL, Assignment
from planner.plan.store import assignment_of, load_plan
from planner.plan.towers import frozen_towers
from planner.runtime.apply import block as strategies
from planner.runtime.apply import ddp, two_level
from planner.runtime.apply.context_parallel import ring_attention
from planner.runtime.apply.find_modules import blocks_of, end_parameters
from planner.runtime.apply.materialise import Initialise, materialise, usual_initialiser
from planner.runtime.apply.mesh import Mesh, end_stages, mesh_of
from planner.runtime.apply.pipeline import ChunkModule, schedule_of
from planner.runtime.devices import local_device
from planner.runtime.user_module import Inputs, batch_of, call, loss_in
from planner.targets.registry import assignment_objections, objections, target_named
from planner.targets.target import Case

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_BUFFER_SYNC = "forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers"
Loss = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Recipe:
    """The part of a plan that a rank needs."""

    graph: Model
    job: Job
    assignment: Assignment
    ranks_per_node: int


def parallelize(
    model: nn.Module,
    plan: Plan | str | os.PathLike[str],
    *,
    loss: Loss | None = None,
    initialise: Initialise | None = None,
) -> Parallel:
    """Apply a plan to `model`, on every rank that torchrun started. Use the result in place of `model`.

    Every rank must pass the same fp32 weights. A model on the meta device gets its memory one layer at a time, and
    `initialise(path, module)` then fills each module's own tensors; by default its `reset_parameters` does.
    `loss(output, target)` is needed unless the model returns its own loss.
    """
    plan = plan if isinstance(plan, Plan) else load_plan(Path(plan))
    recipe = recipe_of(plan)
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if ranks != plan.layout.devices:
        message = f"The plan is for {plan.layout.devices} ranks, but {ranks} were started."
        raise PlannerError("wrong_ranks", message, "Start that many with torchrun, or plan again for these.")
    device = local_device()
    if not dist.is_initialized():
        alone = {} if "WORLD_SIZE" in os.environ else {"store": HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **alone)  # type: ignore[arg-type]
    mesh = mesh_of(plan.layout, torch.device("cpu") if dist.get_backend() == "gloo" else device)
    return Parallel(model, recipe, mesh, loss, initialise)


def recipe_of(plan: Plan) -> Recipe:
    """Another trainer's plan will do, if its layout is one that PyTorch can run."""
    graph, assignment, target = model_of(plan.model), assignment_of(plan), target_named("pytorch")
    case = Case(graph, plan.cluster, plan.job, plan.layout)
    if reasons := [*objections(target, case), *assignment_objections(target, case, assignment)]:
        message = f"Plain PyTorch cannot run this {plan.trainer} plan. {reasons[0]}"
        raise PlannerError("illegal_layout", message, "Plan again with --target pytorch.")
    return Recipe(graph, plan.job, assignment, plan.cluster.devices_per_node)


def _own_loss(output: Any, target: Any) -> Tensor:
    if (loss := loss_in(output)) is None:
        raise PlannerError("no_loss", "The model returns no loss.", "Give it labels, or pass `loss` to parallelize.")
    return loss


class Parallel:
    """This rank's part of the model.

    `modules` holds it, under the model's own names: one module, or one for each chunk of a pipeline.
    Each step takes `local_batch` samples, the same on all ranks with the same `data_rank`.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        mesh: Mesh,
        loss: Loss | None = None,
        initialise: Initialise | None = None,
        stage_options: Callable[[int], dict[str, Any]] = lambda chunk: {},
    ) -> None:
        self.device, self._recipe, self._loss = mesh.device, recipe, loss or _own_loss
        self._layout = layout = recipe.assignment.layout
        self._mesh = mesh
        self.mesh, self.data_rank = self._mesh.whole, self._mesh.data_rank
        self.local_batch = (recipe.job.global_batch or 0) // layout.dp
        self._dtype = DTYPES[recipe.job.precision or "bf16"]
        self._gathered_dtype = self._dtype if layout.zero else None  # without FSDP's casts, autocast does them
        self._uses_ddp = not layout.zero and layout.tp == layout.pp == 1
        self._uses_fsdp = bool(layout.zero) or (layout.dp > 1 and not self._uses_ddp)
        self._tied: list[tuple[nn.Module, str]] = []
        self._buckets: list[tuple[nn.Parameter, Tensor]] = []  # each gradient's place in DDP's buckets
        self._structure: Any = None
        self._loss_scale = 1.0
        if hasattr(settings := getattr(model, "config", None), "get_text_config"):
            settings.use_cache = settings.get_text_config().use_cache = False  # type: ignore[union-attr]

        self._roots = self._divide(model, initialise or usual_initialiser(model))
        self.modules: list[nn.Module] = [root.model if isinstance(root, ChunkModule) else root for root in self._roots]
        for root in self._roots if self._uses_fsdp else ():
            strategies.shard(root, self._mesh.weights, self._gathered_dtype, reshard=False, is_root=True)
        self._averager = None
        if layout.sync != "synchronous":
            self._averager = ddp.Averager(model.parameters(), layout, self.mesh.get_group("copies"))
        elif self._uses_ddp and layout.dp > 1:
            self._roots = [self._replicated(model)]
        if layout.pp > 1:
            numbers, group = range(self._mesh.stage, layout.chunks, layout.pp), self.mesh.get_group("pp")
            stages = [
                PipelineStage(root, number, layout.chunks, self.device, group=group, **stage_options(number))
                for number, root in zip(numbers, self._roots, strict=True)
            ]
            self._schedule = schedule_of(layout.schedule, stages, self.local_batch // layout.micro_batch)

    def _divide(self, model: nn.Module, initialise: Initialise) -> list[nn.Module]:
        """Prepare this rank's blocks one by one, so that no more than one is ever whole on the device."""
        graph, assignment, layout = self._recipe.graph, self._recipe.assignment, self._layout
        paths, blocks = map(list, zip(*blocks_of(model, graph), strict=True))
        starts = [sum(assignment.blocks[:chunk]) for chunk in range(layout.chunks + 1)]
        owned = {
            chunk: range(starts[chunk], starts[chunk + 1])
            for chunk in range(self._mesh.stage, layout.chunks, layout.pp)
        }
        inside, seed = {each for block in blocks for each in block.modules()}, torch.initial_seed() % 2**32
        materialise((each for each in model.named_modules() if each[1] not in inside), self.device, initialise, seed)
        if towers := frozen_towers(graph, self._recipe.job):
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(parameter.requires_grad and not re.search(towers, name))
        first, last = end_parameters(model, graph, blocks)
        for parameter in first if self._recipe.job.frozen_layers else ():
            parameter.requires_grad_(any(parameter is each for each in last) and parameter.requires_grad)
        for index in (index for span in owned.values() for index in span if blocks.index(blocks[index]) == index):
            materialise(blocks[index].named_modules(prefix=paths[index]), self.device, initialise, seed + 1 + index)
            self._prepare(blocks[index], index)
        if layout.pp == 1:
            return [model]

        zero, chunks = torch.zeros((), device=self.device, dtype=self._gathered_dtype), list[nn.Module]()
        tied = {id(each) for each in first if each.requires_grad} & {id(each) for each in last}
        for chunk, span in owned.items():
            weights = first if chunk == 0 else last if chunk == layout.chunks - 1 else []
            chunks.append(made := ChunkModule(model, blocks, span, weights, zero, self._staged_loss))
            self._tied += [(made, name) for name, each in made.named_parameters() if id(each) in tied]
        self._ends = end_stages(self._mesh) if tied else None
        return chunks

    def _prepare(self, block: nn.Module, index: int) -> None:
        graph, job = self._recipe.graph, self._recipe.job
        position = index + sum(layer.role == "input" for layer in graph.layers)
        strategy = self._recipe.assignment.strategies[position]
        if index < job.frozen_layers:
            block.requires_grad_(False)
        if self._layout.tp > 1:
            strategies.split(block, graph.layers[position], self.mesh["tp"])
        strategies.recompute(block, strategy.recompute)
        if job.compile:
            block.compile()
        if self._uses_fsdp:
            reshard = (strategy.reshard or not self._layout.zero) and self._layout.pp == 1  # at zero 0, just a copy
            strategies.shard(block, self._mesh.weights, self._gathered_dtype, reshard=reshard, is_root=False)
            if index == job.frozen_layers > 0:  # or FSDP would gather the frozen block before it, for nothing
                block.set_modules_to_backward_prefetch([block])  # type: ignore[operator]

    def _replicated(self, model: nn.Module) -> nn.Module:
        graph = self._recipe.graph
        idle = bool(graph.media or graph.idle_parameters)
        replicated = DistributedDataParallel(
            model,
            process_group=self.mesh.get_group("copies"),
            **{_BUFFER_SYNC: False},  # type: ignore[arg-type]
            gradient_as_bucket_view=True,
            find_unused_parameters=idle,
            **ddp.bucket_options(self._layout),
        )
        ddp.compress(replicated, self._layout.compression)
        if self._layout.all_reduce == TWO_LEVEL:
            two_level.register(replicated, self._recipe.ranks_per_node)
        return replicated

    def synchronise(self) -> None:
        """Under local SGD or DiLoCo, bring the copies together now, as before saving. `step` does so once a period."""
        if self._averager:
            self._averager.synchronise()

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return (each for module in self.modules for each in module.named_parameters())

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The trained parameters, for an optimizer. A fused update needs each group to lie on one mesh."""
        groups: dict[object, list[nn.Parameter]] = {}
        for _, parameter in self.named_parameters():
            if parameter.requires_grad:
                groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        return [{"params": group} for group in groups.values()] or [{"params": []}]

    def step(self, inputs: Inputs, target: Any = None, *, loss_scale: float = 1) -> Tensor | None:
        """Forward and backward passes over this rank's samples, which leave the global batch's mean gradient.

        Returns this rank's mean loss, or None if it is not on the last stage. Clear the gradients between steps.
        """
        if self._averager:
            self._averager.before_step()
        self._loss_scale = loss_scale
        losses = self._run(inputs, target, self._pipelined if self._layout.pp > 1 else self._accumulated)
        self._finish_gradients()
        return torch.stack([each.detach() for each in losses]).mean() / loss_scale if losses else None

    def evaluate(self, inputs: Inputs, target: Any = None) -> Tensor:
        """The mean loss of all ranks' samples, on every rank, in evaluation mode and without gradients."""
        modes = {module: module.training for root in self._roots for module in root.modules()}
        self._loss_scale = 1
        for root in self._roots:
            root.eval()
        try:
            with torch.no_grad():
                losses = self._run(inputs, target, self._forward_only)
        finally:
            for module, is_training in modes.items():
                module.training = is_training
        for root in self._roots if self._uses_fsdp else ():  # only a backward pass would free the gathered weights
            for module in root.modules():
                getattr(module, "reshard", lambda: None)()
        total = torch.tensor([sum(map(float, losses)), len(losses)], dtype=torch.float32, device=self.device)
        dist.all_reduce(total)
        return total[0] / total[1]

    def _run(self, inputs: Inputs, target: Any, passes: Callable[[dict[str, Any]], list[Tensor]]) -> list[Tensor]:
        """The loss of each micro-batch, from `passes` over this rank's part of the samples."""
        if batch_of(inputs) != self.local_batch:
            message = f"The plan gives each rank {self.local_batch} samples a step, not {batch_of(inputs)}."
            raise PlannerError("bad_inputs", message, "Pass `local_batch` samples.")
        inputs, target = tree_map_only(Tensor, lambda tensor: tensor.to(self.device), (inputs, target))
        if dtype := self._gathered_dtype:
            inputs = tree_map_only(Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, inputs)
        layout = self._layout
        with (
            ring_attention(self.mesh["cp"], inputs, layout.micro_batch) if layout.cp > 1 else nullcontext(inputs) as own
        ):
            leaves, self._structure = tree_flatten((own, target))
            return passes({f"input{index}": leaf for index, leaf in enumerate(leaves)})

    def _forward_only(self, flat: dict[str, Any]) -> list[Tensor]:
        if self._layout.pp > 1:
            return self._pipelined(flat, self._schedule.eval)
        starts = range(0, self.local_batch, self._layout.micro_batch)
        return [self._staged_loss(self._roots[0], self._micro_batch(flat, start)) for start in starts]

    def _micro_batch(self, flat: dict[str, Any], start: int) -> dict[str, Any]:
        stop = start + self._layout.micro_batch
        return {key: x[start:stop] if isinstance(x, Tensor) and x.dim() else x for key, x in flat.items()}

    def _staged_loss(self, model: nn.Module, flat: dict[str, Any]) -> Tensor:
        inputs, target = tree_unflatten(list(flat.values()), self._structure)
        if self._layout.cp > 1:
            inputs["num_items_in_batch"] = inputs["num_items_in_batch"][0]
        casts = not self._layout.zero and self._dtype != torch.float32
        # Its cache would keep a 16-bit copy of each recomputed block's weights until the forward pass ends.
        with torch.autocast(self.device.type, self._dtype, cache_enabled=False) if casts else nullcontext():
            return self._loss(call(model, inputs), target) * self._loss_scale

    def _accumulated(self, flat: dict[str, Any]) -> list[Tensor]:
        """Sharded gradients are reduced after every micro-batch, which frees them; whole ones after the last."""
        root: Any = self._roots[0]
        size, losses = self._layout.micro_batch, []
        for parameter, bucket in self._buckets:
            if parameter.grad is None:  # or it would accumulate in a second copy, beside DDP's bucket
                parameter.grad = bucket.zero_()
        for start in range(0, self.local_batch, size):
            waits = not self._layout.zero and self._layout.dp > 1 and start + size < self.local_batch
            is_ddp = isinstance(root, DistributedDataParallel)
            waits = waits and bool(self._buckets or start or not is_ddp)  # its first reduction puts them in the buckets
            if self._uses_fsdp and not self._layout.zero:
                root.set_requires_gradient_sync(not waits)
            with root.no_sync() if waits and is_ddp else nullcontext():
                loss = self._staged_loss(root, self._micro_batch(flat, start))
                (loss * size / self.local_batch).backward()  # type: ignore[no-untyped-call]
            losses.append(loss.detach())
        if isinstance(root, DistributedDataParallel):
            self._buckets = [(each, each.grad) for each in root.parameters() if each.grad is not None]
        return losses

    def _pipelined(self, flat: dict[str, Any], run: Callable[..., Any] | None = None) -> list[Tensor]:
        losses: list[Tensor] = []
        unused = torch.zeros(self.local_batch, device=self.device)  # the last chunk computes the loss itself
        (run or self._schedule.step)(target=unused, losses=losses, return_outputs=False, **flat)
        return losses

    def _finish_gradients(self) -> None:
        for root, name in self._tied:
            gradient = root.get_parameter(name).grad
            dist.all_reduce(gradient.to_local() if isinstance(gradient, DTensor) else gradient, group=self._ends)
        for _, parameter in self.named_parameters():  # a norm over split heads
            placements = parameter.placements if isinstance(parameter, DTensor) else None
            if isinstance(gradient := parameter.grad, DTensor) and gradient.placements != placements:
                parameter.grad = gradient.redistribute(placements=placements)

    def clip_gradients(self, max_norm: float, *, loss_scale: float = 1) -> Tensor:
        """Undo the loss's scale and clip by the whole model's gradient norm, which it returns on every rank."""
        tied = {id(root.get_parameter(name)) for root, name in self._tied}
        together = self._layout.shard_size if self._averager else self._layout.devices  # ranks with one gradient
        squares, pieces = torch.zeros((), device=self.device), []
        for _, parameter in self.named_parameters():
            if (gradient := parameter.grad) is not None:
                copies = together // self._layout.pp * (2 if id(parameter) in tied else 1)
                if isinstance(gradient, DTensor):
                    axes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
                    copies //= prod(size for size, placement in axes if not placement.is_replicate())
                    gradient = gradient.to_local()
                squares += torch.linalg.vector_norm(gradient).square() / copies
                pieces.append(gradient)
        dist.all_reduce(squares, group=self.mesh.get_group("dp_shards") if self._averager else None)
        norm = squares.sqrt() / loss_scale
        if pieces:
            torch._foreach_mul_(pieces, (max_norm / (norm + 1e-6)).clamp(max=1) / loss_scale)
        return norm
