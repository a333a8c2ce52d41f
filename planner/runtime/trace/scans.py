"""Scans as single operators. Without their kernels transformers writes them out as loops, which no trainer runs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from planner.model.graph import OpKind, Scan
from planner.runtime.trace.fake_tensors import tensors_in

OPERATOR = "fused_scan"  # its arguments are the tensors, the kind, and the fields of `Scan`

_library = torch.library.Library("planner", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(f"{OPERATOR}(Tensor[] inputs, str kind, int[] sizes) -> Tensor")  # type: ignore[no-untyped-call]
_library.impl(OPERATOR, lambda inputs, *_: inputs[0].new_empty(inputs[0].shape), "Meta")  # type: ignore[no-untyped-call]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kind: OpKind, sizes: list[int], *inputs: Tensor) -> Tensor:
        context.save_for_backward(*inputs)
        output: Tensor = getattr(torch.ops.planner, OPERATOR)(inputs, kind, sizes)
        return output


def _fused(kind: OpKind, scan: Scan | None, values: Tensor, *others: Any) -> Tensor:
    """The output has the shape of `values`, whose features come last."""
    sizes = list(astuple(scan)) if scan else []
    output: Tensor = _Fused.apply(kind, sizes, values, *tensors_in(others))  # type: ignore[no-untyped-call]
    return output


def _convolution(hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    return _fused("causal_conv", None, hidden_states.mT, weight, bias).mT


def _mamba2(
    values: Tensor, step: Tensor, decay: Tensor, keys: Tensor, queries: Tensor, chunk_size: int, **more: Any
) -> Tensor:
    scan = Scan(values.shape[2], keys.shape[2], keys.shape[3], values.shape[3], chunk_size)
    return _fused("ssd", scan, values, step, decay, keys, queries, more.get("D"), more.get("dt_bias"))


def _mamba1(values: Tensor, step: Tensor, decay: Tensor, *others: Any, **more: Any) -> Tensor:
    scan = Scan(values.shape[1], 1, decay.shape[-1], 1)
    weights = [more.get(name) for name in ("D", "z", "delta_bias")]
    return _fused("selective_scan", scan, values.mT, step, decay, others, weights).mT


def _delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any) -> tuple[Tensor, None]:
    kind: OpKind = "channel_delta_rule" if g.dim() == key.dim() else "delta_rule"
    scan = Scan(value.shape[2], key.shape[2], key.shape[3], value.shape[3])
    return _fused(kind, scan, value, query, key, g, beta), None


def _channelwise(values: Tensor, *others: Tensor) -> Tensor:
    """A state of one number for each channel."""
    return _fused("selective_scan", Scan(values.shape[-1], 1, 1, 1), values, others)


def _rwkv(decay: Tensor, first: Tensor, key: Tensor, value: Tensor, **_: Any) -> tuple[Tensor, None]:
    return _channelwise(value, key, decay, first), None


def _griffin(hidden_states: Tensor, recurrent_gate: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    return _channelwise(hidden_states, recurrent_gate), None


def _mlstm(
    query: Tensor, key: Tensor, value: Tensor, igate: Tensor, fgate: Tensor, **states: Any
) -> tuple[Tensor, Any]:
    scan = Scan(value.shape[1], key.shape[1], key.shape[3], value.shape[3])
    output = _fused("linear_attention", scan, value.transpose(1, 2), query, key, igate, fgate).transpose(1, 2)
    return output, tuple(states.values())


# By the name of the function in a model's file, or of the module's attribute, that each stands for.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba1,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "rwkv_linear_attention": _rwkv,
}
_ATTRIBUTES: dict[str, Callable[..., Any]] = {"_rnn_scan": _griffin, "mlstm_backend": _mlstm}


@contextmanager
def fused_scans(model: nn.Module) -> Iterator[None]:
    """In here, the scans of transformers' modules in the model are each one operator."""
    modules = [each for each in model.modules() if type(each).__module__.startswith("transformers.")]
    with ExitStack() as stack:
        for file in {sys.modules[type(each).__module__] for each in modules}:
            for name in _FUNCTIONS.keys() & vars(file).keys():
                stack.enter_context(patch.object(file, name, _FUNCTIONS[name]))
        for module in modules:
            if own := {name: function for name, function in _ATTRIBUTES.items() if hasattr(module, name)}:
                stack.enter_context(patch.dict(vars(module), own))
        yield
