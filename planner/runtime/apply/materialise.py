"""Giving a module that was built on the meta device its memory and first values, one layer at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from planner.errors import PlannerError

Initialise = Callable[[str, nn.Module], None]


def usual_initialiser(model: nn.Module) -> Initialise:
    """transformers' own, or else each module's `reset_parameters`."""
    owners = {path: each for path, each in model.named_modules() if hasattr(each, "_init_weights")}

    def initialise(path: str, module: nn.Module) -> None:
        owner = max((each for each in owners if f"{path}.".startswith(f"{each}.") or not each), key=len, default=None)
        if owner is not None and "transformers" in type(getattr(owners[owner], "config", None)).__module__:
            owners[owner]._init_weights(module)
        elif callable(reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))):
            reset()
        elif any(True for _ in module.parameters(recurse=False)) or any(True for _ in module.buffers(recurse=False)):
            message = f"Module '{path or '(root)'}' is on the meta device and has no reset_parameters()."
            raise PlannerError("uninitialised", message, "Pass `initialise`, or build the model on the CPU.")

    return initialise


def materialise(
    modules: Iterable[tuple[str, nn.Module]], device: torch.device, initialise: Initialise, seed: int
) -> None:
    """Move the modules' own tensors to the device. Tied weights stay tied, and every rank draws the same values."""
    modules = list(modules)
    moved: dict[int, tuple[Tensor, Tensor]] = {}
    for _, module in modules:
        for table in (module._parameters, module._buffers):
            for name, old in table.items():
                if old is not None and old.device != device:
                    if id(old) not in moved:
                        new = torch.zeros_like(old, device=device) if old.is_meta else old.detach().to(device)
                        moved[id(old)] = (
                            old,
                            nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new,
                        )
                    table[name] = moved[id(old)][1]  # type: ignore[assignment]
    if any(old.is_meta for old, _ in moved.values()):
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
            torch.manual_seed(seed)
            for path, module in reversed(modules):  # a parent may adjust what its children drew
                initialise(path, module)
