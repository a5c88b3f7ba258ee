"""From a Network's weights back to a PyTorch module."""

from typing import Any

import numpy as np

from ..errors import ConfigError, DataError, Error
from ..network.network import Network
from ..network.state import listed_volumes
from ..tracing.fitting import fitting
from .inventory import as_array, inventory, package, require_module


def store(net: Network, module: Any) -> None:
    """Copies the weights and running statistics of `net` into `module`, in place: all of them, or on an error none.

    Tensors keep their devices and types. Any network whose `state_dict` has the module's keys will do.

    >>> gn.torch.store(net, module)  # doctest: +SKIP
    """
    if not isinstance(net, Network):
        raise ConfigError(f"gn.torch.store takes a Network and then a module, but first got a {type(net).__name__}.")
    require_module(module, "gn.torch.store")
    torch = package()
    try:
        with net.handler._turn():
            state = {key: x.to_numpy() for key, x in listed_volumes(net._graph, unlisted=True).items()}
        held, listed = inventory(module).values(), listed_volumes(net._graph)
        shapes = {key: tuple(x.tensor.shape) for x in held for key in x.keys if x.listed or key in state}
        given = {key: x for key, x in state.items() if key in listed or key in shapes}
        arrays = fitting(shapes, given, strict=True, owner="module")
        new = []
        for x in held:
            if copies := [arrays[key] for key in x.keys if key in arrays]:
                if not all(np.array_equal(copies[0], other, equal_nan=True) for other in copies[1:]):
                    raise DataError(f"the module ties {' to '.join(map(repr, x.keys))}, which differ in the network.")
                # Equal numbers are left alone, since the module may hold them more exactly than float32 does.
                if not np.array_equal(copies[0], as_array(x.tensor).astype(np.float32)):
                    array = copies[0] if x.tensor.is_floating_point() else np.rint(copies[0])
                    new.append((x.tensor, torch.as_tensor(array).to(x.tensor.dtype)))
    except Error as error:
        raise type(error)(f"Cannot store the weights in {type(module).__name__}: {error}") from None
    with torch.inference_mode():
        for tensor, numbers in new:
            tensor.copy_(numbers)
