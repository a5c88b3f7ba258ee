"""The Trainer's own step: one network, a loss for each output, and an optimizer."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ..augment.batch import Role
from ..data.columns import Column
from ..errors import ShapeError, labelled
from ..ir.graph import Origin, Value, made_by, placeholder
from ..losses.scoring import Score, added
from ..losses.targets import check_volume, checked_targets
from ..metrics.metric import Context
from ..network.graph import as_list
from ..network.inputs import check_batches, check_scale, each_input
from ..nn.node import NOMINAL_BATCH
from ..nn.passes import as_volumes
from ..optimizers.optimizer import Optimizer
from ..support.lru import LruCache
from ..tensor.dtypes import FLOAT32, INT32, as_numbers, as_samples, is_float
from ..tensor.layout import Shape
from ..tensor.volume import Volume
from ..tracing.arguments import Argument
from ..tracing.step import Step
from .feed.samples import as_datasets, checked_weights, each_target, like_inputs, output_shapes
from .heads import Head, figure_names, figures, lower_is_better
from .labels import class_names, matched
from .meaning import settle
from .pixels import from_unit, to_unit
from .recipe import Recipe
from .report.error_analysis import findings
from .tracer import TrainingTracer


@dataclasses.dataclass(frozen=True, eq=False)
class Supervised(Recipe):
    heads: list[Head]
    optimizer: Optimizer
    _outputs: LruCache[list[Shape]] = dataclasses.field(default_factory=LruCache, init=False)

    def step(self, s: Step, x: list[Value], y: list[Value]) -> Value:
        """`y` has a target for each output, and then perhaps the samples' weights."""
        tracer: Any = s._tracer
        scores = []
        for head, output, target in zip(self.heads, as_list(s(self.net, x)), y):
            score = tracer.means[s(head.loss, output := head.loss_input(output), target)]
            score = score.weighted(y[-1]) if len(y) > len(self.heads) else score
            self._measure(tracer, head, output, target, score)
            scores.append(score.scaled(head.factor))
        total = added(scores, y[0].shape[0])
        with made_by(Origin(self.heads[0].loss._label())):
            loss = total.mean
        tracer.means[loss] = total
        if s.training:
            parts = [part for head in self.heads for _, part in head.loss._parts()]
            s.update(self.optimizer, s.grad(loss, [self.net, *parts]))
        return loss

    def _measure(self, tracer: TrainingTracer, head: Head, output: Value, target: Value, score: Score) -> None:
        tracer.watched += head.metrics.by_name.values()
        with self._about(head):
            sums = head.metrics.sums(output, target, score)
        tracer.tally({f"{head.position}/" * (len(self.heads) > 1) + key: x for key, x in sums.items()})
        if tracer.inspects and not head.position:
            tracer.findings = findings(Context(head.loss, output, target), score.terms, head.metrics.classifies)

    def arguments(
        self, tracer: TrainingTracer, batch: list[Value], inputs: int, epoch: Value, indices: Value
    ) -> tuple[Any, Any]:
        xs, ys, count = batch[:inputs], batch[inputs:], len(self.heads)
        tracer.fills_grad = True
        if self.augment:
            units = [to_unit(self.net, n, x) for n, x in enumerate(xs)]
            changed, ys[:count] = self.augment(tracer, units, ys[:count], *self._roles_and_sizes(), epoch, indices)
            xs = [
                x if new is old else from_unit(self.net, n, new)
                for n, (x, old, new) in enumerate(zip(xs, units, changed))
            ]
        return xs, ys

    def _roles_and_sizes(self) -> tuple[list[Role], list[Shape]]:
        roles = [Role(head.loss, head.loss_shape(raw)) for head, raw in zip(self.heads, output_shapes(self.net))]
        return roles, [node.shape[1:] for node in self.net._graph.inputs]

    # ---- Data

    def _wanted(self, xs: Sequence[Any], ys: Sequence[Any], training: bool, any_size: bool) -> list[Shape]:
        """The outputs' shapes, as the stored targets must match them. Augmentation may yet resize both."""
        net, seen = self.net, xs
        if self.augment.resizes and any(x.shape[1:] != node.shape for x, node in zip(xs, net._graph.inputs)):
            check_batches(net._graph, xs, any_size=True)
            arrays = [y if isinstance(y, Volume | np.ndarray) else as_numbers(y) for y in ys]
            targets = [
                placeholder((NOMINAL_BATCH, *y.shape[1:]), FLOAT32 if is_float(y.dtype) else INT32) for y in arrays
            ]
            seen = self.augment.shapes(like_inputs(net, xs), targets, *self._roles_and_sizes(), training)
        else:
            check_batches(net._graph, xs, any_size=any_size)
        stored, new = max(((x.shape[2:], each.shape[2:]) for x, each in zip(xs, seen)), key=lambda x: x[0] != x[1])
        return [
            raw[:2] + tuple(round(n * old / now) for n, old, now in zip(raw[2:], stored, new))
            if len(raw[2:]) == len(new) and math.prod(raw[2:]) > 1
            else raw
            for raw in output_shapes(net, seen)
        ]

    def columns(self, data: Any, what: str, training_data: Any = None) -> list[Column]:
        """A network with no names for its classes takes those of `training_data`. They are its first output's."""
        net, training = self.net, what == "the training data"
        inputs, targets = as_datasets(net, data)
        columns = [Column.of(each.x)._replace(digests=each._digests) for each in inputs]
        raws = self._wanted(columns, [each.y for each in targets], training, any_size=not training)
        for x in columns:
            x.require_finite(what)
        check_scale(net._graph, [x.array for x in columns])
        for head, given, raw in zip(self.heads, targets, raws):
            output = head.loss_shape(raw)
            with self._about(head):
                y = matched(given, class_names(net, head.loss, output, training_data), head.loss, output, what)
                y = np.moveaxis(y, head.class_axis, 1) if y.shape[1:] == raw[1:] != output[1:] else y
                y = y if given.classes else head.labels(y, output)  # `matched` has not renumbered such a column
                columns.append(checked_targets(head.loss, y, output))
        return columns

    def _about(self, head: Head) -> AbstractContextManager[None]:
        return labelled(f"Output {head.position}") if len(self.heads) > 1 else nullcontext()

    def batch(self, x: Any, y: Any) -> tuple[list[Argument], int]:
        net, graph = self.net, self.net._graph
        xs = [each if isinstance(each, Volume) else as_samples(each) for each in each_input(graph, x)]
        check_batches(graph, xs, any_size=True)
        check_scale(graph, xs)
        ys = each_target(net, y)
        as_volumes(net.handler, [each for each in (*xs, *ys) if isinstance(each, Volume)], "The trainer", "the batch")
        for shape in map(np.shape, ys):
            if shape[:1] != xs[0].shape[:1] or not xs[0].shape[0]:
                raise ShapeError(f"A step needs samples with one target each, but got {xs[0].shape} and {shape}.")
        outputs = self._outputs.get(tuple([each.shape[1:] for each in xs]), self._loss_shapes, xs, ys)
        for head, target, output in zip(self.heads, ys, outputs):
            with self._about(head):
                if isinstance(target, Volume):
                    check_volume(head.loss, target, output)
                else:
                    if (axis := head.class_axis) != 1 and np.ndim(target) == len(output):
                        moved = np.moveaxis(as_numbers(target), axis, 1)
                        target = moved if moved.shape[1:] == output[1:] != np.shape(target)[1:] else target
                    if np.shape(target)[1:] == (1,):
                        target = head.labels(as_numbers(target), output)
                    ys[head.position] = checked_targets(head.loss, target, output).converted()
        return [*xs, *ys], len(xs)

    def _loss_shapes(self, xs: Sequence[Any], ys: Sequence[Any]) -> list[Shape]:
        return [head.loss_shape(raw) for head, raw in zip(self.heads, self._wanted(xs, ys, True, any_size=True))]

    def weights(self, given: Any, samples: int) -> Column:
        return checked_weights(given, samples)

    @property
    def ignored(self) -> int | None:
        return self.heads[0].loss._ignored

    @property
    def inputs(self) -> int:
        return len(self.net._graph.inputs)

    def joined(self, xs: list[Any], ys: list[Any]) -> tuple[Any, Any]:
        graph = self.net._graph
        if len(ys) != len(graph.outputs):
            raise ShapeError(
                f"It holds {len(xs) + len(ys)} array(s), but needs {len(xs)} input(s) and then {len(graph.outputs)} "
                "target(s). Only arrays of real numbers count, not text."
            )
        return xs if graph.several_inputs else xs[0], super().joined(xs, ys)[1]

    def blank_batch(self) -> tuple[Any, Any]:
        xs = [np.zeros((self.batch_size, *node.shape), node._like.dtype) for node in self.net._graph.inputs]
        ys = []
        for head, raw in zip(self.heads, output_shapes(self.net)):
            output = (self.batch_size, *head.loss_shape(raw)[1:])
            takes_labels = head.loss._task(output) in ("classify", "segment") and output[1] > 1
            ys.append(np.zeros(output[:1] + output[2:], np.int32) if takes_labels else np.zeros(output, np.float32))
        return self.joined(xs, ys)

    def settle(self, data: Any, columns: Sequence[Column]) -> None:
        head, target = self.heads[0], columns[self.inputs]
        output = head.loss_shape(output_shapes(self.net)[0])
        loss = head.loss._given(multilabel=len(target.shape) == len(output))
        settle(self.net, loss, output, data, [x.array for x in columns[: self.inputs]])

    # ---- Figures

    def figure_names(self, totals: Mapping[str, Any]) -> list[str]:
        return figure_names(self.heads)

    def figures(self, totals: Mapping[str, Any], *, per_class: bool = False) -> dict[str, Any]:
        return figures(self.heads, totals, per_class=per_class)

    def lower_is_better(self, name: str) -> bool:
        return lower_is_better(self.heads, name)

    def _objective(self, optimizers: Sequence[Any]) -> dict[str, Any]:
        losses = [{"kind": x.loss._kind} | x.loss.config.model_dump(mode="json", exclude={"layer"}) for x in self.heads]
        several = {"loss": losses, "loss_weights": [head.factor for head in self.heads]}
        rest = {"metrics": figure_names(self.heads), "optimizer": self.optimizer}
        return (several if len(losses) > 1 else {"loss": losses[0]}) | rest
