"""A module's parameters and buffers, and what a network must know of each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import ConfigError, DataError
from ..support.extras import require
from .program import Kind, Weight

COUNTER = "num_batches_tracked"


def package() -> Any:
    return require("torch", "torch", "Working with a PyTorch module")


def require_module(module: Any, caller: str) -> None:
    if not isinstance(module, package().nn.Module):
        what = f"the class {module.__name__}" if isinstance(module, type) else f"a {type(module).__name__}"
        raise ConfigError(f"{caller} needs a torch.nn.Module, not {what}.")


def kind_of(tensor: Any) -> Kind:
    return Kind(tuple(tensor.shape), "float32" if tensor.is_floating_point() else str(tensor.dtype).partition(".")[2])


def as_array(tensor: Any) -> np.ndarray:
    return (tensor.detach().float() if tensor.is_floating_point() else tensor).cpu().numpy()


@dataclass(frozen=True)
class Held:
    """One tensor. A tied one has several keys. It is `listed` if a network's `state_dict` has it."""

    tensor: Any
    keys: list[str]
    listed: bool

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, package().nn.Parameter) and self.tensor.is_floating_point()

    @property
    def weight(self) -> Weight:
        return Weight(self.keys[0], kind_of(self.tensor))


def _named(module: Any) -> Iterator[tuple[str, Any, bool]]:
    torch = package()
    if any(map(torch.nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        raise DataError("it has lazy layers that are not built yet. Call it once on the example first.")
    listed = {key: x for key, x in module.state_dict(keep_vars=True).items() if isinstance(x, torch.Tensor)}
    known = set(map(id, listed.values()))
    yield from ((key, x, key.rpartition(".")[2] != COUNTER) for key, x in listed.items())
    yield from (
        (key, x, False) for key, x in [*module.named_parameters(), *module.named_buffers()] if id(x) not in known
    )


def inventory(module: Any) -> dict[str, Held]:
    """By first key."""
    found: dict[int, Held] = {}
    for key, tensor, listed in _named(module):
        if tensor.is_meta:
            raise DataError(f"its {key!r} is on the device 'meta', which holds no numbers.")
        if tensor.is_complex() or tensor.is_quantized or tensor.layout != package().strided:
            raise DataError(f"its {key!r} is complex, quantised or sparse, but a network holds dense, real numbers.")
        found.setdefault(id(tensor), Held(tensor, [], listed)).keys.append(key)
    return {held.keys[0]: held for held in found.values()}
