"""One forward pass as data: the modules called, the operators run, and the tensors that pass between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from planner.errors import PlannerError
from planner.runtime.trace.fake_tensors import forget_value, tensors_in
from planner.runtime.trace.repeats import TRACED_OF_A_KIND, kind_of_call, kinds_of_blocks
from planner.runtime.user_module import Inputs, call, cause_of

REPEAT = "repeat_of_block"  # the one event of a block that was not run


class Origin(Flag):
    NONE = 0
    WEIGHT = auto()
    INPUT = auto()
    FLOAT_INPUT = auto()


@dataclass(eq=False)
class Value:
    """The contents of a storage between two writes. Sizes are as they would be with 16-bit weights."""

    origin: Origin
    size_bytes: float
    parameter: str = ""  # its name, if it is one
    writer: Event | None = None
    readers: list[Event] = field(default_factory=list)

    @property
    def is_activation(self) -> bool:
        """Masks and position tables are not: they are made once, and serve every layer."""
        return bool(self.origin & (Origin.WEIGHT | Origin.FLOAT_INPUT)) and not self.parameter


class View(NamedTuple):
    value: Value
    tensor: Tensor
    size_bytes: float


@dataclass(eq=False)
class Call:
    """One call of a module. It covers `events[start:end]`."""

    path: str
    module: nn.Module
    parent: Call | None
    start: int
    end: int = 0
    children: list[Call] = field(default_factory=list)
    args: Any = ()
    kwargs: Any = None
    output: Any = None
    taken: Value | None = None  # its first argument
    given: Value | None = None  # the first tensor of its output
    twin: Call | None = None  # an earlier call that computes alike: this one did not run, and is a single event

    def lineage(self) -> Iterator[Call]:
        yield self
        if self.parent:
            yield from self.parent.lineage()


@dataclass(eq=False)
class Event:
    """An operator that computes on activations or weights. Views are not events."""

    index: int
    name: str
    call: Call
    args: Any
    reads: list[View]
    writes: list[View]


@dataclass(frozen=True)
class Recording:
    root: Call
    events: list[Event]
    saved: dict[Value, Event]  # for the backward pass, with the first operator that saves it
    parameters: dict[str, int]


class _Recorder(TorchDispatchMode):
    def __init__(self, module: nn.Module, inputs: Inputs) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.events: list[Event] = []
        self.packed: list[tuple[Value, int]] = []
        self.current = Call("", module, None, 0)
        self.operator = ""
        self._alike: dict[Hashable, list[Call]] = defaultdict(list)
        self._values: dict[torch.UntypedStorage, Value] = {}
        self._dtype = max(module.parameters(), key=Tensor.numel).dtype
        for name, parameter in module.named_parameters():
            forget_value(parameter)
            self._values[parameter.untyped_storage()] = Value(Origin.WEIGHT, self._bytes(parameter), name)
        for tensor in tensors_in(inputs):
            origin = Origin.INPUT | Origin.FLOAT_INPUT if tensor.is_floating_point() else Origin.INPUT
            self._values[tensor.untyped_storage()] = Value(origin, self._bytes(tensor))

    def _bytes(self, tensor: Tensor) -> float:
        return tensor.numel() * (2 if tensor.dtype == self._dtype else tensor.element_size())

    def _view(self, tensor: Tensor) -> View:
        value = self._values.setdefault(tensor.untyped_storage(), Value(Origin.NONE, self._bytes(tensor)))
        return View(value, tensor, min(self._bytes(tensor), value.size_bytes))

    def _first_value(self, tree: Any) -> Value | None:
        return next((self._view(tensor).value for tensor in tensors_in(tree)), None)

    def enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        entered = Call(path, module, self.current, len(self.events), args=args, kwargs=kwargs)
        entered.taken = self._first_value(args[:1])
        self.current.children.append(entered)
        self.current = entered

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.current.end, self.current.output = len(self.events), output
        self.current.given = self._first_value(output)
        self.current = self.current.parent or self.current

    def run_or_repeat(self, forward: Callable[..., Any], kind: Hashable, *args: Any, **kwargs: Any) -> Any:
        """A block's output. Once enough of its kind have run, it is made in the image of the last one's."""
        earlier = self._alike[kind, kind_of_call(args, kwargs)]
        if len(earlier) < TRACED_OF_A_KIND:
            earlier.append(self.current)
            return forward(*args, **kwargs)
        twin = self.current.twin = earlier[-1]
        given = tensors_in((args, kwargs))
        twins_given = tensors_in((twin.args, twin.kwargs))
        passed_on = dict(zip(map(id, twins_given), given, strict=True))
        made = {
            id(each): torch.empty_like(each).requires_grad_(each.requires_grad).clone()
            for each in tensors_in(twin.output)
            if id(each) not in passed_on
        }
        for each in made.values():
            forget_value(each)
        self._note(REPEAT, (), list(map(self._view, given)), list(made.values()))
        return tree_map_only(Tensor, lambda each: (passed_on | made)[id(each)], twin.output)

    def pack(self, tensor: Tensor) -> Tensor:
        self.packed.append((self._view(tensor).value, len(self.events)))
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":
            return func(*args, **kwargs or {})
        self.operator = str(func)
        result = func(*args, **kwargs or {})
        self.operator = ""
        name = func.overloadpacket.__name__
        is_in_place = func._schema.is_mutable
        outputs = [each for each in tensors_in(result) if is_in_place or each.untyped_storage() not in self._values]
        if outputs and not name.startswith("new_") and not name.endswith("_like"):
            self._note(name.rstrip("_"), args, [self._view(each) for each in tensors_in((args, kwargs))], outputs)
        return result

    def _note(self, name: str, args: Any, reads: list[View], outputs: list[Tensor]) -> None:
        origin, writes = Origin.NONE, []
        for read in reads:
            origin |= read.value.origin
        for tensor in outputs:
            old = self._values.get(tensor.untyped_storage())
            value = Value(origin, old.size_bytes if old else self._bytes(tensor))
            if not (old and old.parameter):
                self._values[tensor.untyped_storage()] = value
            writes.append(View(value, tensor, self._bytes(tensor)))
        if writes[0].value.is_activation:
            self.events.append(event := Event(len(self.events), name, self.current, args, reads, writes))
            for read in reads:
                read.value.readers.append(event)
            for write in writes:
                write.value.writer = event


def record(module: nn.Module, inputs: Inputs, *, skip_repeats: bool = False) -> Recording:
    """Call it under `faking`, with a module that was built there."""
    recorder = _Recorder(module, inputs)
    with ExitStack() as stack:
        for block, kind in kinds_of_blocks(module).items() if skip_repeats else ():
            stack.enter_context(patch.object(block, "forward", partial(recorder.run_or_repeat, block.forward, kind)))
        for path, each in module.named_modules():
            stack.enter_context(each.register_forward_pre_hook(partial(recorder.enter, path), with_kwargs=True))
            stack.enter_context(each.register_forward_hook(recorder.leave))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(recorder.pack, lambda tensor: tensor))
        stack.enter_context(recorder)
        try:
            call(module, inputs)
        except Exception as error:
            raise _untraceable(recorder, error) from error
    saved: dict[Value, Event] = {}
    for value, position in recorder.packed:  # an input is saved just before its operator runs, an output just after
        saver = next((event for event in value.readers if event.index == position), value.writer)
        if value.is_activation and saver:
            saved.setdefault(value, saver)
    parameters = {name: parameter.numel() for name, parameter in module.named_parameters()}
    return Recording(recorder.current.children[0], recorder.events, saved, parameters)


def _untraceable(recorder: _Recorder, error: Exception) -> PlannerError:
    place = f"module '{recorder.current.path or '(root)'}' ({type(recorder.current.module).__name__})"
    place += f" at operator {recorder.operator}" if recorder.operator else ""
    if type(error).__name__ in ("DataDependentOutputException", "DynamicOutputShapeException"):
        message = f"Cannot trace {place}: it needs the values of a tensor, and a trace has only shapes."
        return PlannerError("untraceable", message, "Make that code's path and shapes independent of the values.")
    remedy = "Check that the module runs on the example inputs, on the CPU, without reading a tensor's values."
    return PlannerError("untraceable", f"Cannot trace {place}: {cause_of(error)}.", remedy)
