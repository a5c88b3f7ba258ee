"""A step of the user's own, as `Trainer.from_step` runs it."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..augment.batch import Role
from ..data.columns import Column
from ..data.dataset import Dataset
from ..errors import ConfigError, DataError, ShapeError, labelled
from ..ir.elementwise import as_value
from ..ir.graph import Value
from ..metrics.catalogue import ratios
from ..network.inputs import check_batches, check_scale, scaled
from ..network.meaning import InputMeaning
from ..network.network import Network
from ..tensor.dtypes import BOOL
from ..tracing.arguments import Argument, as_argument
from ..tracing.step import Step
from .meaning import from_unit, settle_inputs, to_unit
from .recipe import Recipe
from .tracer import TrainingTracer

HIGHER_IS_BETTER = ("accuracy", "auc", "dice", "f1", "iou", "precision", "psnr", "recall", "score", "ssim")
_FILE_STEM = re.compile(r"(?!best|samples$|checkpoint-)\w[\w.-]{0,99}", re.IGNORECASE)


def as_networks(given: Any) -> dict[str, Network]:
    if not isinstance(given, Mapping) or not given or not all(isinstance(x, Network) for x in given.values()):
        raise ConfigError(f"from_step takes its networks by name, as in {{'critic': critic}}, not {given!r}.")
    for name, net in given.items():
        if not isinstance(name, str) or not _FILE_STEM.fullmatch(name):
            raise ConfigError(
                f"A network's name is that of its file: letters, digits, '_', '.' and '-', neither 'samples' nor "
                f"beginning with 'best' or 'checkpoint-'. {name!r} will not do."
            )
        if net.handler is not next(iter(given.values())).handler:
            raise ConfigError(f"The network {name!r} is on another handler. Make them all with one handler=h.")
    if len(set(given.values())) < len(given) or len({name.lower() for name in given}) < len(given):
        raise ConfigError(f"from_step needs each network once, under a name of its own, but got {list(given)}.")
    return dict(given)


@dataclasses.dataclass(frozen=True, eq=False)
class OwnStep(Recipe):
    function: Callable[..., Any]

    def step(self, s: Step, x: Any, y: Any) -> dict[str, Value]:
        tracer: Any = s._tracer
        with labelled(f"The step {getattr(self.function, '__name__', '')!r}"):
            figures = _as_figures(self.function(s, x, y))
            if s.training and not tracer.uses and not tracer.assigned:
                raise ConfigError("updates nothing. Add s.update(optimizer, s.grad(loss, network)).")
        for name, figure in figures.items():
            mean = tracer.mean_of(figure)
            tracer.tally({f"total/{name}": mean.total, f"weight/{name}": mean.weight})
        return figures

    def arguments(
        self, tracer: TrainingTracer, batch: list[Value], inputs: int, epoch: Value, indices: Value
    ) -> tuple[Any, Any]:
        xs, ys = batch[:inputs], batch[inputs:]
        readers = [next(iter(self._readers(x)), None) for x in xs]
        xs = [to_unit(net, 0, x) if net else _as_pixels(x) for net, x in zip(readers, xs)]
        if self.augment:
            sizes = [(net._graph.inputs[0].shape if net else x.shape[1:])[1:] for net, x in zip(readers, xs)]
            xs, ys = self.augment(
                tracer, xs, ys, [Role(classes=self._classes(xs[0], y)) for y in ys], sizes, epoch, indices
            )
        xs = [from_unit(net, 0, x) if net else x for net, x in zip(readers, xs)]
        tracer.sources = [new if new is old else None for new, old in zip(xs, batch)] + ys
        return xs if inputs > 1 else xs[0], ys if len(ys) > 1 else next(iter(ys), None)

    def _classes(self, x: Value, y: Value) -> int:
        """How many classes the networks that read `x` give for labels like `y`, if they agree."""
        shapes = [node.shape for net in self._readers(x) for node in net._graph.outputs]
        counts = {shape[0] for shape in shapes if len(shape) == y.ndim and shape[0] > 1}
        return counts.pop() if len(counts) == 1 else 0

    def _readers(self, x: Any) -> list[Network]:
        """The networks that such samples are for."""
        shapes = {net: net._graph.inputs[0].shape for net in self.networks.values() if len(net._graph.inputs) == 1}
        exact = [net for net, shape in shapes.items() if shape == x.shape[1:]]
        if exact or not self.augment.resizes:
            return exact
        return [net for net, shape in shapes.items() if len(shape) == len(x.shape[1:]) > 1 and shape[0] == x.shape[1]]

    # ---- Data

    def columns(self, data: Any, what: str, training_data: Any = None) -> list[Column]:
        if isinstance(data, Dataset):
            self._require_same_classes(data, what, training_data)
        pair = (data.x, data.y) if isinstance(data, Dataset) else data
        x, y = pair if isinstance(pair, tuple) and len(pair) == 2 else (pair, None)
        if isinstance(data, list) and len(data) == 2 and not isinstance(data[0], list):
            x, y = data
        xs, ys = ([Column.of(Dataset(array, array).x) for array in _several(part)] for part in (x, y))
        columns = [*xs, *(column._replace(is_target=True) for column in ys)]
        self._check(columns, len(xs), DataError)
        for column in columns:
            column.require_finite(what)
        return columns

    def _require_same_classes(self, data: Dataset, what: str, training_data: Any) -> None:
        own = (net.classes for net in self._readers(data.x))
        known = next(filter(None, [*own, getattr(training_data, "classes", None)]), None)
        if known and data.classes and data.classes != known[: len(data.classes)] and set(data.classes) & set(known):
            raise DataError(
                f"The labels of {what} index the classes {data.classes}, but the run's index {known}. "
                "Load it with classes= the latter."
            )

    def batch(self, x: Any, y: Any) -> tuple[list[Argument], int]:
        xs, ys = ([as_argument(self.net.handler, each) for each in _several(part)] for part in (x, y))
        self._check([*xs, *ys], len(xs), ShapeError)
        return [*xs, *ys], len(xs)

    def _check(self, parts: Sequence[Any], inputs: int, error: type[Exception]) -> None:
        counts = {part.shape[:1] for part in parts}
        if not inputs or len(counts) > 1 or counts & {(), (0,)}:
            raise error(f"A step needs equally many samples of x and y, but got {[part.shape for part in parts]}.")
        for x in parts[:inputs]:
            for net in self._readers(x)[:1]:
                check_batches(net._graph, [x], any_size=True)
                check_scale(net._graph, [getattr(x, "array", x)])

    def blank_batch(self) -> tuple[Any, Any]:
        raise ConfigError("This trainer has seen no data yet. Call fit or step first, or explain(x, y).")

    def settle(self, data: Any, columns: Sequence[Column]) -> None:
        for net in self._readers(columns[0]):
            settle_inputs(net, data, [columns[0].array])

    # ---- Figures

    def figure_names(self, totals: Mapping[str, Any]) -> list[str]:
        return [key.removeprefix("total/") for key in totals if key.startswith("total/")]

    def figures(self, totals: Mapping[str, Any], *, per_class: bool = False) -> dict[str, Any]:
        if per_class:
            raise ConfigError("per_class needs a Trainer's metrics, and a step of your own has only what it returns.")
        return {x: ratios(totals[f"total/{x}"], totals[f"weight/{x}"]).item() for x in self.figure_names(totals)}

    def lower_is_better(self, name: str) -> bool:
        return name.rpartition("_")[2] not in HIGHER_IS_BETTER

    def _objective(self, optimizers: Sequence[Any]) -> dict[str, Any]:
        return {"networks": list(self.networks), "optimizers": list(optimizers)}


def _several(given: Any) -> list[Any]:
    is_list = isinstance(given, list | tuple) and given and getattr(given[0], "shape", ())
    return [] if given is None else list(given) if is_list else [given]


def _as_pixels(x: Value) -> Value:
    return scaled(x, InputMeaning()) if x.dtype in (BOOL, np.uint8, np.uint16) and x.ndim > 2 else x


def _as_figures(returned: Any) -> dict[str, Value]:
    if not isinstance(returned, Mapping) or not all(isinstance(key, str) and key for key in returned):
        raise ConfigError(f"must return a dict of scalars by name, such as {{'loss': loss}}, but gave {returned!r}.")
    for name, x in returned.items():
        if not isinstance(x, Value | int | float) or as_value(x).size != 1:
            raise ShapeError(f"must return scalars, but {name!r} is {x!r}. Take its mean: gn.ops.reduce(value, 'avg').")
    return {name: as_value(x) for name, x in returned.items()}
