"""Time each distinct layer of a trace on the local device. Only one layer's weights exist at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from operator import add
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from planner.cluster.local import device_for
from planner.errors import PlannerError
from planner.model.graph import Body, Measured, Model
from planner.runtime.devices import local_device, medians, now, product_of, usual_dtype
from planner.runtime.trace.fake_tensors import known_value, tensors_in
from planner.runtime.trace.recorder import Call
from planner.runtime.trace.trace import Trace
from planner.runtime.user_module import any_loss, call, cause_of

WEIGHT_SCALE = 0.02
PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
Times = tuple[float, ...]  # forward and backward


def measure(trace: Trace, progress: Callable[[float], None]) -> Model:
    """A block's layer also holds whatever the model computes between the block before and it."""
    bench, model = _Bench(trace), trace.model
    blocks = [layer for layer in model.layers if layer.role == "block"]
    numbers = {layer.body: number for number, layer in enumerate(blocks)}
    product, memory_gib = product_of(bench.device)
    _check_memory(model, trace.batch, memory_gib * 2**30, bench.dtype.itemsize)
    times: dict[Body, Times] = {}
    try:
        with redirect_stdout(sys.stderr):
            gaps = bench.gaps() if len(model.layers) > 1 else [(0.0, 0.0)]
            for body, number in numbers.items():
                progress((len(times) + 1) / (len(numbers) + 1))
                block = trace.blocks[number]
                is_apart = number and block.start > trace.blocks[number - 1].end
                times[body] = tuple(map(add, bench.block(block), gaps[number] if is_apart else (0, 0)))
            times |= {x.body: gaps[0 if x.role == "input" else -1] for x in model.layers if x.role != "block"}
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

    def _reals(self, tree: Any) -> Any:
        return tree_map_only(Tensor, self._real, tree)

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
        args, kwargs = self._reals((block.args, block.kwargs))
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

    def gaps(self) -> list[Times]:
        """Before each block and after the last: the whole model runs, with each block returning a stored result."""
        blocks = self.trace.blocks
        results = [self._reals(block.output) for block in blocks]
        inputs = self._reals(self.trace.inputs)
        entries: list[tuple[float, list[Tensor]]] = []

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            entries.append((now(self.device), tensors_in((args, kwargs))))
            return results[len(entries) - 1]

        def trial() -> Times:
            entries.clear()
            start = now(self.device)
            loss = any_loss(call(self.module, inputs))
            entries.append((now(self.device), [loss]))
            times, seen = [], set[int]()
            for reached, tensors in entries:
                new = [each for each in tensors if each.grad_fn and id(each) not in seen]
                seen.update(map(id, new))
                before = now(self.device)
                torch.autograd.backward(new, [each.detach() for each in new], retain_graph=True)
                times += [reached - start, now(self.device) - before]
                start = reached
            return tuple(times)

        inside = {each for block in blocks for each in block.module.modules()}
        with ExitStack() as stack:
            stack.enter_context(self._made_real(each for each in self.module.modules() if each not in inside))
            for module in {block.module for block in blocks}:
                stack.enter_context(patch.dict(vars(module), forward=stand_in))
            times = medians(trial)
        return list(zip(times[::2], times[1::2], strict=True))
