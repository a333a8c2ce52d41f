"""Running a model on fake tensors, which have shapes and no memory, as it would run on a GPU."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

MAX_KNOWN_INTEGERS = 2**22  # token ids, positions and short masks
MAX_KNOWN_FLOATS = 2**12  # schedules and frequencies, but no weight matrix
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_CHOICES = (aten.topk.default, aten.argmax.default, aten.max.dim)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def known_value(tensor: Tensor) -> Tensor | None:
    """The real tensor that a fake one stands for, if it is small and depends on no weight."""
    if not isinstance(tensor, FakeTensor):
        return tensor
    return None if hasattr(tensor.untyped_storage(), "is_unknown") else getattr(tensor, "known_value", None)


def forget_value(tensor: Tensor) -> None:
    setattr(tensor.untyped_storage(), "is_unknown", True)  # noqa: B010 - its views share the storage


def _remember(fake: Tensor, real: Tensor) -> Tensor:
    setattr(fake, "known_value", real)  # noqa: B010
    return fake


def _fake_of(real: Tensor) -> Tensor:
    return _remember(torch.empty_strided(real.shape, real.stride(), dtype=real.dtype), real)


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= (MAX_KNOWN_FLOATS if tensor.is_floating_point() else MAX_KNOWN_INTEGERS)


class KnownValues(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Computes small tensors for real beside their fakes, so that code may branch on token ids and index by masks.

    A router's choice depends on weights, so it is taken to be balanced.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or not torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        is_known = all(known_value(tensor) is not None for tensor in tensors_in((args, kwargs)))
        if is_known and _NEEDS_VALUES & set(func.tags):
            return tree_map_only(Tensor, _fake_of, _for_real(func, args, kwargs))
        if func is aten.index.Tensor:
            args = (args[0], [each for index in args[1] for each in _as_positions(index)])
        if func is aten._grouped_mm.default and args[0].dtype != torch.bfloat16:  # only its fake form insists on that
            return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
        result = func(*args, **kwargs)
        outputs = tensors_in(result)
        if is_known and all(map(_is_small, outputs)):
            with suppress(RuntimeError, IndexError):  # such as an index read from an uninitialised buffer
                for fake, real in zip(outputs, tensors_in(_for_real(func, args, kwargs)), strict=True):
                    _remember(fake, real)
                return result
        if func._schema.is_mutable and outputs:
            forget_value(outputs[0])
        elif func in _CHOICES and _is_small(outputs[-1]):
            _choose_evenly(outputs[-1], args[0].shape[-1])
        return result


def _for_real(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Tensor, known_value, (args, kwargs))
    with unset_fake_temporarily():
        return func(*args, **kwargs)


def _as_positions(index: Tensor | None) -> list[Tensor | None]:
    mask = None if index is None or index.dtype != torch.bool else known_value(index)
    if mask is None:
        return [index]
    with unset_fake_temporarily():
        positions = mask.nonzero(as_tuple=True)
    return [_fake_of(each) for each in positions]


def _choose_evenly(choices: Tensor, options: int) -> None:
    with unset_fake_temporarily():
        _remember(choices, torch.arange(choices.numel()).remainder(options).view(choices.shape))


def _gpu_attention(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(original)  # context parallelism patches it in turn, by its name
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if not is_fake(query) or query.dim() not in (3, 4):
            return original(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        if query.dim() == 3:
            return attention(query[:, None], key[:, None], value[:, None], attn_mask, dropout_p, is_causal)[:, 0]
        operands = [each.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else each
                    for each in (query, key, value)]  # fmt: skip
        if attn_mask is None and query.shape[-1] == value.shape[-1]:
            outputs = aten._scaled_dot_product_flash_attention(*operands, dropout_p, is_causal, scale=scale)
        else:
            outputs = aten._scaled_dot_product_efficient_attention(*operands, attn_mask, True, dropout_p, is_causal)
        output: Tensor = outputs[0]
        return output

    return attention


def _gpu_dropout(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if is_fake(input) and training and p > 0:
            return torch.native_dropout(input, p, True)[0]
        return original(input, p, training, inplace)

    return dropout


def _from_numbers(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`torch.tensor` reads the memory of the tensors in a list, which fakes do not have."""

    def tensor(data: Any, *args: Any, **kwargs: Any) -> Tensor:
        numbers = tree_map_only(FakeTensor, FakeTensor.tolist, data) if isinstance(data, list | tuple) else data
        return original(numbers, *args, **kwargs)

    return tensor


def _copy_of(fake: Tensor, memo: dict[int, Any]) -> Tensor:
    """For `deepcopy`, with which stacks such as `nn.TransformerEncoder` make their layers."""
    copy = fake.detach().clone()
    is_weight = isinstance(fake, torch.nn.Parameter)
    return torch.nn.Parameter(copy, fake.requires_grad) if is_weight else copy.requires_grad_(fake.requires_grad)


def _swap_data(old: Tensor, new: Tensor) -> None:
    old.data = new


@contextmanager
def gpu_kernels() -> Iterator[None]:
    """On fake tensors, use the GPU's attention and dropout. The CPU's save every score, and a wider mask."""
    with (
        patch.object(F, "scaled_dot_product_attention", _gpu_attention(F.scaled_dot_product_attention)),
        patch.object(F, "dropout", _gpu_dropout(F.dropout)),
    ):
        yield


@contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Every tensor made in here is fake."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.nn.init, "_no_grad_trunc_normal_", lambda tensor, *_, **__: tensor))
        stack.enter_context(patch.object(torch.utils, "swap_tensors", _swap_data))  # `Module.to` cannot swap fakes
        stack.enter_context(patch.object(torch, "tensor", _from_numbers(torch.tensor)))
        stack.enter_context(patch.object(FakeTensor, "__deepcopy__", _copy_of))
        if "transformers" in sys.modules:
            from transformers import masking_utils

            # On fake tensors it would build the masks that a real run skips.
            stack.enter_context(patch.object(masking_utils, "is_tracing", lambda *_: False, create=True))
        stack.enter_context(mode)
        stack.enter_context(KnownValues())  # type: ignore[no-untyped-call]
        yield


def fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True)
