"""Where a step's time and memory go."""

from collections import defaultdict
from collections.abc import Sequence

from ..ir.graph import Origin
from ..planner.scheduling.bind import Task
from ..support.tables import aligned
from ..tensor.volume import Volume
from .plan import Plan
from .state import StepState
from .step_tracer import UPDATE

MAX_LAYERS_NAMED = 3
OTHER = "(between the layers)"


def explain(state: StepState, plan: Plan, arguments: Sequence[Volume]) -> str:
    tasks, seconds = plan.executable.tasks, plan.profile(arguments)
    launches = [
        (str(number), task.kernel.name[:48], str(task.turn.stream), _micro(time), _layers(task))
        for number, (task, time) in enumerate(zip(tasks, seconds), 1)
    ]
    streams = len({task.turn.stream for task in tasks})
    return "\n\n".join(
        [
            f"{len(tasks)} launches on {streams} stream(s), {_micro(sum(seconds))} us when each runs alone, in "
            f"{state.dtype.name} on {state.h._backend.description}.",
            _table(("launch", "kernel", "stream", "us", "layers"), launches, left=(1, 4)),
            _by_layer(tasks, seconds),
            _memory(state, plan),
        ]
    )


def _by_layer(tasks: Sequence[Task], seconds: Sequence[float]) -> str:
    """A fused launch's time is shared equally among its layers. Memory is what a layer's results take in the arena."""
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0])
    for task, time in zip(tasks, seconds):
        origins = _origins(task) or [Origin()]
        for origin in origins:
            sums[origin.layer or OTHER][origin.backward] += time / len(origins)
        for origin, nbytes in task.made.items():
            sums[origin.layer or OTHER][2] += nbytes
    total = sum(seconds) or 1
    rows = [
        (layer, _micro(forward), _micro(backward), f"{(forward + backward) / total:.1%}", _mebibytes(nbytes))
        for layer, (forward, backward, nbytes) in sums.items()
        if forward or backward or nbytes
    ]
    return _table(("layer", "forward us", "backward us", "share", "memory MiB"), rows, left=(0,))


def _memory(state: StepState, plan: Plan) -> str:
    keys = state.keys()
    parts = {
        "weights": {volume for module in state.modules for volume in module._volumes().values()},
        "gradients": {p._grad for p in keys if p._grad},
        "optimizers and states": {x for memory in state.optimizers for x in memory.volumes(keys).values()}
        | set(state.states.values()),
    }
    sizes = {name: sum(volume._form.nbytes for volume in volumes) for name, volumes in parts.items()}
    sizes["the arena, which activations share"] = plan.executable.workspace_bytes
    return f"Memory in MiB: {', '.join(f'{_mebibytes(n)} for {name}' for name, n in sizes.items() if n) or 'none'}."


def _origins(task: Task) -> list[Origin]:
    """What a backward pass computes again of the forward one belongs to the backward pass."""
    named = [each for each in task.origins if each.layer]
    return [each for each in named if each.backward or each == UPDATE] if any(x.backward for x in named) else named


def _layers(task: Task) -> str:
    names = [each.layer + " backward" * each.backward for each in _origins(task)]
    more = len(names) - MAX_LAYERS_NAMED
    return ", ".join(names[:MAX_LAYERS_NAMED]) + f" and {more} more" * (more > 0)


def _micro(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f}"


def _mebibytes(nbytes: float) -> str:
    return f"{nbytes / 2**20:,.2f}"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]], left: Sequence[int]) -> str:
    return "\n".join(aligned([head, *rows], left))
