"""The Trainer's own step: one network, a loss and an optimizer."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..augment.batch import Role, augmented
from ..data.columns import Column
from ..errors import ShapeError
from ..ir.graph import Value
from ..losses.loss import Loss
from ..losses.scoring import CheckedVolumes
from ..losses.targets import checked_targets
from ..metrics.figures import Metrics
from ..metrics.metric import Context
from ..network.graph import as_list
from ..network.inputs import as_samples, check_batches, check_scale, each_input
from ..nn.passes import as_volumes
from ..optimizers.optimizer import Optimizer
from ..support.lru import LruCache
from ..tensor.layout import Shape
from ..tensor.volume import Volume
from ..tracing.arguments import Argument
from ..tracing.step import Step
from .feed.samples import checked_columns, output_shape
from .meaning import augmenting, loss_input, settle
from .recipe import Recipe
from .report.error_analysis import findings
from .tracer import TrainingTracer


@dataclasses.dataclass(frozen=True, eq=False)
class Supervised(Recipe):
    loss: Loss
    optimizer: Optimizer
    metrics: Metrics
    _checked: CheckedVolumes = dataclasses.field(default_factory=CheckedVolumes, init=False)
    _outputs: LruCache[Shape] = dataclasses.field(default_factory=LruCache, init=False)

    def step(self, s: Step, x: list[Value], y: Value) -> Value:
        output = loss_input(self.net, self.loss, *as_list(s(self.net, x)))
        loss = s(self.loss, output, y)
        self._measure(s._tracer, loss, output, y)
        if s.training:
            s.update(self.optimizer, s.grad(loss, [self.net, *(part for _, part in self.loss._parts())]))
        return loss

    def _measure(self, tracer: Any, loss: Value, output: Value, y: Value) -> None:
        score = tracer.means[loss]
        tracer.tally(self.metrics.sums(output, y, score))
        if tracer.inspects:
            tracer.findings = findings(Context(self.loss, output, y), score.terms, self.metrics.classifies)

    def arguments(
        self, tracer: TrainingTracer, batch: list[Value], inputs: int, epoch: Value, indices: Value
    ) -> tuple[Any, Any]:
        *xs, y = batch
        tracer.fills_grad = True
        if self.augment:
            roles, size = [Role(self.loss, output_shape(self.net, self.loss))], self.net._graph.inputs[0].shape[1:]
            rest = ([y], roles, size, epoch, indices)
            xs[0], (y,) = augmenting(self.net, xs[0], lambda x: augmented(tracer, self.augment, x, *rest))
        return xs, y

    # ---- Data

    def columns(self, data: Any, what: str, training_data: Any = None) -> list[Column]:
        return checked_columns(self.net, self.loss, data, what, training_data, any_size=what != "the training data")

    def batch(self, x: Any, y: Any) -> tuple[list[Argument], int]:
        net, graph = self.net, self.net._graph
        xs = [each if isinstance(each, Volume) else as_samples(each) for each in each_input(graph, x)]
        check_batches(graph, xs, any_size=True)
        check_scale(graph, xs)
        as_volumes(net.handler, [each for each in (*xs, y) if isinstance(each, Volume)], "The trainer", "the batch")
        if np.shape(y)[:1] != xs[0].shape[:1] or not xs[0].shape[0]:
            raise ShapeError(f"A step needs samples with one target each, but got {xs[0].shape} and {np.shape(y)}.")
        output = self._outputs.get(tuple([each.shape[1:] for each in xs]), output_shape, net, self.loss, xs)
        if isinstance(y, Volume):
            self._checked.check(self.loss, y, output)
        return [*xs, y if isinstance(y, Volume) else checked_targets(self.loss, y, output).converted()], len(xs)

    @property
    def inputs(self) -> int:
        return len(self.net._graph.inputs)

    def joined(self, xs: list[Any], ys: list[Any]) -> tuple[Any, Any]:
        graph = self.net._graph
        if len(ys) != len(graph.outputs):
            raise ShapeError(
                f"It holds {len(xs) + len(ys)} array(s), but needs {len(xs)} input(s) and then {len(graph.outputs)} "
                "target(s)."
            )
        return xs if graph.several_inputs else xs[0], super().joined(xs, ys)[1]

    def blank_batch(self) -> tuple[Any, Any]:
        graph, output = self.net._graph, (self.batch_size, *output_shape(self.net, self.loss)[1:])
        xs = [np.zeros((self.batch_size, *node.shape), node._like.dtype) for node in graph.inputs]
        takes_labels = self.loss._task(output) in ("classify", "segment") and output[1] > 1
        y = np.zeros(output[:1] + output[2:], np.int32) if takes_labels else np.zeros(output, np.float32)
        return xs if graph.several_inputs else xs[0], y

    def settle(self, data: Any, columns: Sequence[Column]) -> None:
        settle(self.net, self.loss, output_shape(self.net, self.loss), data, [x.array for x in columns[:-1]])

    # ---- Figures

    def figure_names(self, totals: Mapping[str, Any]) -> list[str]:
        return self.metrics.names

    def figures(self, totals: Mapping[str, Any], *, per_class: bool = False) -> dict[str, Any]:
        return self.metrics.values(totals) | ({"per_class": self.metrics.per_class(totals)} if per_class else {})

    def lower_is_better(self, name: str) -> bool:
        return self.metrics.lower_is_better(name)

    def _objective(self, optimizers: Sequence[Any]) -> dict[str, Any]:
        loss = {"kind": self.loss._kind} | self.loss.config.model_dump(mode="json", exclude={"layer"})
        return {"loss": loss, "metrics": self.metrics.names, "optimizer": self.optimizer}
