"""Time each distinct layer of a trace on the local device. Only one layer's weights exist at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from planner.cluster.local import device_for
from planner.errors import PlannerError
from planner.model.graph import Body, Measured, Model
from planner.runtime.devices import local_device, medians, now, product_of, usual_dtype
from planner.runtime.fakes import known_value, tensors_in
from planner.runtime.recorder import Call
from planner.runtime.subjects import any_loss, call, cause_of
from planner.runtime.trace import Trace

WEIGHT_SCALE = 0.02
PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
Times = tuple[float, ...]  # forward and backward


def measure(trace: Trace, progress: Callable[[float], None]) -> Model:
    """A layer that also holds what lies between two blocks is left to the roofline."""
    bench, model = _Bench(trace), trace.model
    blocks = [layer for layer in model.layers if layer.role == "block"]
    starts = [trace.blocks[0].start, *(block.end for block in trace.blocks)]
    alone = zip(blocks, trace.blocks, starts, strict=False)
    examples = {layer.body: block for layer, block, start in alone if block.start == start}
    product, memory_gib = product_of(bench.device)
    _check_memory(model, trace.batch, memory_gib * 2**30, bench.dtype.itemsize)
    times: dict[Body, Times] = {}
    try:
        with redirect_stdout(sys.stderr):
            for body, block in examples.items():
                times[body] = bench.block(block)
                progress(len(times) / (len(examples) + 1))
            if len(blocks) < len(model.layers):
                ends = bench.ends()
                times |= {
                    x.body: ends[:2] if x.role == "input" else ends[2:] for x in model.layers if x.role != "block"
                }
    except Exception as error:
        message = f"{model.name} did not run on {product}: {cause_of(error)}."
        raise PlannerError("unmeasurable", message, "Try a shorter --seq-len, or leave out --measure.") from error
    name, precision = device_for(product, memory_gib) or product, PRECISIONS[bench.dtype]
    measured = {
        body: replace(body, measured=(Measured(name, precision, model.default_seq_len, trace.batch, *pair),))
        for body, pair in times.items()
    }
    return replace(model, layers=tuple(replace(x, body=measured.get(x.body, x.body)) for x in model.layers))


def _check_memory(model: Model, batch: int, memory_bytes: float, element_bytes: int) -> None:
    """Weights and their gradients, and saved tensors with as much again for the backward pass's temporaries."""
    for layer in model.layers:
        saved = sum(op.rows.at(model.default_seq_len or 0) * (op.saved_bytes or 0) for op in layer.body.ops)
        weights = sum(op.parameters + op.tied_parameters for op in layer.body.ops)
        if (needed := (2 * weights + saved * batch) * element_bytes) > 0.8 * memory_bytes:
            message = (
                f"Measuring layer {layer.name} needs {needed / 2**30:.0f} GiB; there are {memory_bytes / 2**30:.0f}."
            )
            raise PlannerError("unmeasurable", message, "Try a shorter --seq-len, or a larger device.")


class _Bench:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.device = trace, local_device()
        self.module = trace.recording.root.module
        self.traced_dtype = max(self.module.parameters(), key=Tensor.numel).dtype
        is_portable = self.traced_dtype == torch.bfloat16  # else its code would not run in 16 bits
        self.dtype = usual_dtype(self.device) if is_portable else self.traced_dtype

    def _real(self, fake: Tensor, scale: float = 1) -> Tensor:
        dtype = self.dtype if fake.dtype == self.traced_dtype else fake.dtype
        if (known := known_value(fake)) is not None and not fake.requires_grad:
            return known.detach().to(self.device, dtype)
        if not fake.is_floating_point():
            return torch.full(fake.shape, fake.dtype == torch.bool, dtype=dtype, device=self.device)
        return torch.randn(fake.shape, dtype=dtype, device=self.device).mul_(scale).requires_grad_(fake.requires_grad)

    @contextmanager
    def _made_real(self, modules: Iterable[nn.Module]) -> Iterator[list[Tensor]]:
        made: dict[int, Tensor] = {}
        with ExitStack() as stack:
            for module in modules:
                for table in (module._parameters, module._buffers, vars(module)):
                    fakes = {name: each for name, each in table.items() if isinstance(each, Tensor)}
                    for fake in fakes.values():
                        if id(fake) not in made:
                            made[id(fake)] = self._real(fake, WEIGHT_SCALE)
                    stack.enter_context(patch.dict(table, {name: made[id(each)] for name, each in fakes.items()}))
            yield list(made.values())

    def block(self, block: Call) -> Times:
        args, kwargs = tree_map_only(Tensor, self._real, (block.args, block.kwargs))
        repeats = (
            4 if self.device.type == "cuda" else 1
        )  # in a step, a layer's launches run under the last one's kernels

        def trial() -> Times:
            start = now(self.device)
            results = [block.module(*args, **kwargs) for _ in range(repeats)]
            middle = now(self.device)
            for result in results:
                outputs = [each for each in tensors_in(result) if each.requires_grad]
                torch.autograd.backward(outputs, [each.detach() for each in outputs])
            return (middle - start) / repeats, (now(self.device) - middle) / repeats

        with self._made_real(block.module.modules()):
            return medians(trial)

    def ends(self) -> Times:
        """The input layer's times, then the head's: the whole model runs, with each block returning a stored result."""
        blocks = self.trace.blocks
        results = [tree_map_only(Tensor, self._real, block.output) for block in blocks]
        inputs = tree_map_only(Tensor, self._real, self.trace.inputs)
        entries: list[tuple[float, list[Tensor]]] = []

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            entries.append((now(self.device), [each for each in tensors_in((args, kwargs)) if each.grad_fn]))
            return results[len(entries) - 1]

        def trial() -> Times:
            entries.clear()
            start = now(self.device)
            output = call(self.module, inputs)
            end, loss = now(self.device), any_loss(output)
            before = now(self.device)
            loss.backward(retain_graph=True)  # type: ignore[no-untyped-call]
            middle, embedded = now(self.device), entries[0][1]
            torch.autograd.backward(embedded, [each.detach() for each in embedded])
            return entries[0][0] - start, now(self.device) - middle, end - entries[-1][0], middle - before

        inside = {each for block in blocks for each in block.module.modules()}
        with ExitStack() as stack:
            stack.enter_context(self._made_real(each for each in self.module.modules() if each not in inside))
            for module in {block.module for block in blocks}:
                stack.enter_context(patch.dict(vars(module), forward=stand_in))
            return medians(trial)
