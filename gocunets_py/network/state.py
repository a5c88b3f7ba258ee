"""A network's parameters and states under the keys `<layer>.<name>`."""

from ..errors import ConfigError
from ..tensor.volume import Volume
from .graph import Graph


def named_volumes(graph: Graph) -> dict[str, Volume]:
    result: dict[str, Volume] = {}
    for layer, name in graph.names.items():
        for variable, volume in layer._variables.items():
            if result.setdefault(f"{name}.{variable}", volume) is not volume:
                raise ConfigError(f"Two layers of the network would be saved as '{name}.{variable}'. Rename one.")
    return result


def listed_volumes(graph: Graph, *, unlisted: bool = False) -> dict[str, Volume]:
    """As a `state_dict` has them. The keys differ from the saved ones only for an imported module's own."""
    return {
        key: volume
        for layer, name in graph.names.items()
        for variable, volume in layer._variables.items()
        for key in layer._keys(name, variable, unlisted=unlisted)
    }
