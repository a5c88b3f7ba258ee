"""Finds the public names. `make public-names` lists them, with the command line's flags, in docs/public-names.txt."""

import argparse
import dataclasses
import inspect
import textwrap

import gocunets_py as gn
from gocunets_py import cli
from gocunets_py.nn.configurable import Configurable
from gocunets_py.nn.node import Node
from gocunets_py.planner.algorithms import Algorithm
from gocunets_py.tracing.compiled import Compiled
from gocunets_py.tracing.context import Sketch
from gocunets_py.tracing.results import Result
from gocunets_py.tracing.step import Step

# Users get them, but never name them.
RETURNED = {"<node>": Node, "<algorithm>": Algorithm, "<compiled step>": Compiled, "<s>": Step, "<result>": Result}
NEVER_MADE = (gn.Volume, gn.Parameter, gn.ops.Value, gn.layers.Context, *RETURNED.values())
PROTOCOLS = {"__call__", "__contains__", "__cuda_array_interface__", "__dlpack__", "__dlpack_device__", "__enter__"}
PROTOCOLS |= {"__float__", "__getitem__", "__len__"}
NO_DEFAULT = (None, [], argparse.SUPPRESS)
NOT_FOR_USERS = {
    gn.ops.Value: ("inputs", "nbytes", "op", "origin", "serial", "__float__")
}  # the planner's, and a refusal


def names(module=gn, prefix="gn"):
    """Each public class and function, with its dotted name."""
    for name in module.__all__:
        item = getattr(module, name)
        yield from names(item, f"{prefix}.{name}") if inspect.ismodule(item) else [(f"{prefix}.{name}", item)]


def members(kind):
    """What a class has, less what a public or a foreign base gives it."""
    bases = [base for _, base in names() if base in kind.__mro__[1:]]
    own = [each for each in kind.__mro__ if each.__module__.startswith("gocunets_py.")]
    found = {name: item for each in reversed(own) for name, item in vars(each).items()}
    if dataclasses.is_dataclass(kind):
        found |= dict.fromkeys(field.name for field in dataclasses.fields(kind))
    if issubclass(kind, Configurable):
        found |= dict.fromkeys(kind.Config.model_fields)
    hidden = {"Config", *(name for base in bases for name in dir(base)), *["apply"] * bool(bases)}
    hidden.update(name for name in found if name.startswith("model_"))  # pydantic's
    hidden.update(NOT_FOR_USERS.get(kind, ()))
    return {
        name: getattr(item, "__func__", item)
        for name, item in found.items()
        if (name in PROTOCOLS or not name.startswith("_")) and name not in hidden
    }


def example_namespace():
    """What the package's docstring says that examples assume."""
    namespace = {}
    exec(textwrap.dedent(gn.__doc__.partition("assume:")[2]), namespace)
    return namespace


def context():
    return gn.layers.Context(Sketch(), gn.layers.ReLU(), gn.Input((1,))._like.dtype)


def _instances():
    """Some attributes exist only once a constructor has run."""
    h = gn.Handler("reference")
    net = gn.Network.chain((2,), [gn.layers.Dense(2)], handler=h)
    trainer = gn.Trainer(net, gn.losses.MSE(), gn.optimizers.SGD(0.1))
    made = [h, net, trainer, gn.data.Dataset([[0]], [0]), context()]
    return {type(each): each for each in made} | {gn.layers.Layer: gn.layers.ReLU(), Node: net.outputs}


def _signature(item):
    """Without annotations, which are no promise and are spelt differently by each Python."""
    parameters = inspect.signature(item).parameters.values()
    kept = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls") and p.name[0] != "_"]
    return str(inspect.Signature(kept))


def _python_lines():
    instances = _instances()
    for name, item in [*names(), *RETURNED.items()]:
        if not inspect.isclass(item):
            yield name + _signature(item)
        elif issubclass(item, Exception):
            yield f"{name}: {', '.join(base.__name__ for base in item.__bases__)}"
        else:
            yield name + ("" if item in NEVER_MADE or item is gn.layers.Config else _signature(item))
            attributes = {key: None for key in vars(instances[item]) if key[0] != "_"} if item in instances else {}
            for key, member in sorted((attributes | members(item)).items()):
                yield f"    .{key}{_signature(member) if inspect.isfunction(member) else ''}"


def _command_lines():
    (commands,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        yield f"gocunets {name}"
        for action in parser._actions:
            choices = [choice for choice in action.choices or () if choice != "emulated"]  # the tests' own backend
            words = [", ".join(action.option_strings) or f"<{action.dest}>", "|".join(map(str, choices))]
            words += [f"= {action.default!r}"] * (action.default is not False and action.default not in NO_DEFAULT)
            yield "    " + " ".join(filter(None, words))


def listing():
    return "\n".join([*_python_lines(), "", *_command_lines()])


if __name__ == "__main__":
    print(listing())
