"""What is traced or trained: a module with example inputs, from a user's factory."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from traceback import extract_tb
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from planner.errors import PlannerError, suggest
from planner.files import read_text

Inputs = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]
Subject = tuple[nn.Module, Inputs]
Factory = Callable[[], Subject]

_CONTRACT = "It must take no arguments and return (module, inputs), with the inputs as a tensor, a tuple or a dict."


def call(module: Callable[..., Any], inputs: Inputs) -> Any:
    if isinstance(inputs, Mapping):
        return module(**inputs)
    return module(inputs) if isinstance(inputs, Tensor) else module(*inputs)


def batch_of(inputs: Inputs) -> int:
    return next(len(leaf) for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.dim())


def _is_tokens(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() == 2 and leaf.dtype in (torch.int32, torch.int64)


def seq_len_of(inputs: Inputs) -> int | None:
    """The length of the first input that holds token ids: integers, batch × sequence."""
    return next((leaf.shape[1] for leaf in tree_leaves(inputs) if _is_tokens(leaf)), None)


def at_length(inputs: Inputs, seq_len: int) -> Inputs:
    """The inputs with their sequence axis cut, or extended by repeating the last position."""
    old = seq_len_of(inputs)

    def resized(tensor: Tensor) -> Tensor:
        if tensor.dim() not in (2, 3) or tensor.shape[1] != old or (tensor.dim() == 3 and "input_features" in names):
            return tensor
        return tensor.index_select(1, torch.arange(seq_len, device=tensor.device).clamp(max=tensor.shape[1] - 1))

    names = inputs if isinstance(inputs, Mapping) else ()
    result: Inputs = tree_map_only(Tensor, resized, inputs)
    return result


def loss_in(output: Any) -> Tensor | None:
    """The loss, if the model computes one: its output, that output's `loss`, or a scalar in a tuple."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    candidates = [loss, *(output if isinstance(output, tuple | list) else [output])]
    return next((each for each in candidates if isinstance(each, Tensor) and not each.dim()), None)


def any_loss(output: Any, target: Any = None) -> Tensor:
    """The model's own loss, or else the mean square of its first output."""
    if (loss := loss_in(output)) is not None:
        return loss
    first = next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad)
    return first.float().square().mean()


def cause_of(error: BaseException, file: Path | None = None) -> str:
    """The error in one line, with its line in the user's file."""
    frames = [frame for frame in extract_tb(error.__traceback__) if file and Path(frame.filename) == file.absolute()]
    place = f" at line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}: {' '.join(str(error).split())[:300].rstrip('.')}"


@dataclass(frozen=True)
class FactoryFile:
    path: Path
    name: str

    @classmethod
    def named(cls, spec: str) -> FactoryFile:
        file, _, name = spec.strip().rpartition(":") if ".py:" in spec else (spec.strip(), "", "")
        if not name:
            raise PlannerError("bad_factory", f"{file} is given without a factory.", f"Write {file}:NAME. {_CONTRACT}")
        return cls(Path(file).expanduser(), name)

    def __str__(self) -> str:
        return f"{self.path.as_posix()}:{self.name}"

    def load(self) -> Factory:
        """Run the user's file, as Python would run it from its folder. What it prints goes to stderr."""
        read_text(self.path)
        spec = spec_from_file_location(f"_factory_{self.path.stem}", self.path.absolute())
        assert spec and spec.loader
        sys.modules[spec.name] = module = module_from_spec(spec)
        if (folder := str(self.path.absolute().parent)) not in sys.path:
            sys.path.insert(0, folder)
        try:
            with redirect_stdout(sys.stderr):
                spec.loader.exec_module(module)
        except (Exception, SystemExit) as error:
            message = f"Importing {self.path} failed with {cause_of(error, self.path)}."
            raise PlannerError("bad_factory", message, "Make it importable from this environment.") from error
        if not callable(factory := getattr(module, self.name, None)):
            names = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == spec.name]
            remedy = suggest(self.name, names) if names else f"Define it. {_CONTRACT}"
            raise PlannerError("bad_factory", f"{self.path} has no function '{self.name}'.", remedy)
        return lambda: self._build(factory)

    def _build(self, factory: Callable[[], Any]) -> Subject:
        try:
            with redirect_stdout(sys.stderr):
                made = factory()
        except (Exception, SystemExit) as error:
            remedy = f"{_CONTRACT} Build the module on the default device, and load no weights."
            raise PlannerError("bad_factory", f"{self} failed with {cause_of(error, self.path)}.", remedy) from error
        if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], nn.Module)):
            raise PlannerError("bad_factory", f"{self} returned {type(made).__name__}.", _CONTRACT)
        inputs = dict(made[1]) if isinstance(made[1], Mapping) else made[1]
        batches = {len(leaf) for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.dim()}
        if len(batches) != 1 or 0 in batches:
            message = f"The first axes of {self}'s inputs are {sorted(batches)}."
            raise PlannerError("bad_factory", message, "The first axis of each input must be the batch.")
        if not any(True for _ in made[0].parameters()):
            raise PlannerError("bad_factory", f"{self}'s module has no parameters.", "Return the module to train.")
        return made[0], inputs
