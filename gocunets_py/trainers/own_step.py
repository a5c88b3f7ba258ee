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
from ..losses.loss import Loss
from ..metrics.catalogue import ratios
from ..network.inputs import check_batches, check_scale, scaled
from ..network.meaning import InputMeaning
from ..network.network import Network
from ..tensor.dtypes import BOOL, is_float
from ..tensor.layout import Shape
from ..tracing.arguments import Argument, as_argument
from ..tracing.step import Step
from .labels import by_name
from .meaning import settle_inputs
from .pixels import from_unit, read_alike, to_unit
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
    # The networks whose output the step gives to a loss together with `y`: that loss, and the output's shape.
    _taught: dict[Network, tuple[Loss, Shape]] = dataclasses.field(default_factory=dict, init=False)

    def step(self, s: Step, x: Any, y: Any) -> dict[str, Value]:
        tracer: Any = s._tracer
        with labelled(f"The step {getattr(self.function, '__name__', '')!r}"):
            figures = _as_figures(self.function(s, x, y))
            if s.training and not tracer.uses and not tracer.assigned:
                raise ConfigError("updates nothing. Add s.update(optimizer, s.grad(loss, network)).")
        for loss, output, target in tracer.scored.values():
            net = tracer.outputs.get(output)
            if target is y and net in self.networks.values() and len(net._graph.outputs) == 1:
                self._taught.setdefault(net, (loss._given(multilabel=target.ndim == output.ndim), output.shape))
        for name, figure in figures.items():
            mean = tracer.mean_of(figure)
            tracer.tally({f"total/{name}": mean.total, f"weight/{name}": mean.weight})
        return figures

    def arguments(
        self, tracer: TrainingTracer, batch: list[Value], inputs: int, epoch: Value, indices: Value
    ) -> tuple[Any, Any]:
        xs, ys = batch[:inputs], batch[inputs:]
        readers = [self._reader(x) for x in xs]
        xs = [to_unit(net, 0, x) if net else _as_pixels(x) for net, x in zip(readers, xs)]
        if self.augment:
            resizes = self.augment.resizes
            sizes = [net._graph.inputs[0].shape[1:] if net and resizes else x.shape[2:] for net, x in zip(readers, xs)]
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
        """The networks that such samples are for: those of their shape, or else those of another spatial size."""
        shapes = {net: net._graph.inputs[0].shape for net in self.networks.values() if len(net._graph.inputs) == 1}
        return [net for net, shape in shapes.items() if shape == x.shape[1:]] or [
            net for net, shape in shapes.items() if len(shape) == len(x.shape[1:]) > 1 and shape[0] == x.shape[1]
        ]

    def _reader(self, x: Value) -> Network | None:
        """The one that says how `x` is scaled."""
        readers = self._readers(x)
        if not is_float(x.dtype) and not read_alike(readers):
            names = [name for name, net in self.networks.items() if net in readers]
            raise ConfigError(
                f"The networks {names} scale {x.dtype} in different ways, but the step has one x for them all. Give "
                "it floats, and scale those for each network in the step."
            )
        return next(iter(readers), None)

    # ---- Data

    def columns(self, data: Any, what: str, training_data: Any = None) -> list[Column]:
        pair = (data.x, self._labels(data, what, training_data)) if isinstance(data, Dataset) else data
        x, y = pair if isinstance(pair, tuple) and len(pair) == 2 else (pair, None)
        if isinstance(data, list) and len(data) == 2 and not isinstance(data[0], list):
            x, y = data
        xs, ys = ([Column.of(Dataset(array, array).x) for array in _several(part)] for part in (x, y))
        columns = [*xs, *(column._replace(is_target=True) for column in ys)]
        self._check(columns, len(xs), DataError)
        for column in columns:
            column.require_finite(what)
        return columns

    def _class_names(self, data: Any) -> list[str] | None:
        """Those that `y` indexes in a run on `data`: a network's, if they concern it, or else its own."""
        if not isinstance(data, Dataset) or not data.classes:
            return None
        own = [net.classes for net in self.networks.values() if set(net.classes or ()) & set(data.classes)]
        return next(filter(None, [*(net.classes for net in self._taught), *own]), data.classes)

    def _labels(self, data: Dataset, what: str, training_data: Any) -> np.ndarray:
        y, names, known = data.y, data.classes, self._class_names(training_data) or self._class_names(data)
        if not names or not known or names == known or not (self._taught or set(names) & set(known)):
            return y
        are_labels = y.ndim not in (2, data.x.ndim) or y.shape[1] != len(names)
        return by_name(y, names, known, are_labels, data.ignore_index, what)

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

    def settle_traced(self, data: Any, validation: Any) -> None:
        names = self._class_names(data)
        for each, what in ((data, "the training data"), (validation, "the validation data")):
            if names and isinstance(each, Dataset) and set(names).isdisjoint(each.classes or names):
                self._labels(each, what, data)  # foreign classes are a mistake, now that a loss is known to read them
        for net, (loss, output) in self._taught.items():
            task = loss._task(output) or net._meaning.task
            fits = names and task != "regress" and len(output) > 1 and len(names) == max(2, output[1])
            net._meaning = dataclasses.replace(
                net._meaning, task=task, classes=net.classes or (names if fits else None)
            )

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
