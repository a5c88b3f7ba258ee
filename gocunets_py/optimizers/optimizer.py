"""The base of every optimizer, and the options that `groups` gives each parameter."""

import copy
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat

from ..errors import ConfigError
from ..ir.graph import Value
from ..nn import config as configs
from ..nn.configurable import Configurable
from ..schedules.rates import checked_rate, described_rate
from ..tracing.parameter import Parameter
from ..tracing.step_tracer import StepTracer
from .memory import Memory
from .own_loop import OwnLoop
from .update import write_update


class _Common(configs.Config):
    rate: Annotated[Any, AfterValidator(checked_rate)]
    rate_scale: NonNegativeFloat = 1.0
    l1: NonNegativeFloat = 0.0
    l2: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = None
    groups: Annotated[
        dict[str, Any] | None, Field(description="a dict such as {'*.bias': {'l2': 0}}, from patterns to options")
    ] = None


class Optimizer(Configurable):
    """Subclass it and write `apply(self, ctx, weight, gradient)`, which gives the new weight.

    Your own options go in a nested `Config`. Every optimizer also has these.

    Args:
        rate: A number, a schedule, or any `function(step, steps)` of symbolic floats, with `step` counted from 0.
        rate_scale: A factor on the rate, for use in `groups`.
        clip_norm: Gradients are first scaled so that the norm of all together is at most this.
        l1, l2: Then `l1 * sign(weight) + l2 * weight` is added to each.
        groups: From shell patterns of parameter keys to other options, or to another optimizer. Later patterns win.

    >>> class Signed(gn.optimizers.Optimizer):
    ...     def apply(self, ctx, weight, gradient):
    ...         return weight - ctx.rate * gn.ops.sign(gradient)
    >>> Signed(1e-3, groups={"conv*": {"rate_scale": 0.1}, "*.bias": gn.optimizers.SGD(0.1)}).step(net.parameters())
    """

    __slots__ = ("_loop", "_memory")  # apart from the attributes, which a Trainer's fresh twin shares
    apply: Any

    Config: ClassVar[type[Any]] = _Common

    def __init_subclass__(cls) -> None:
        inherited = super(cls, cls).Config
        if configs.is_config(cls.Config) and not issubclass(cls.Config, inherited):
            cls.Config = configs.extended(cls, inherited)
        super().__init_subclass__()

    @classmethod
    def _positional_options(cls) -> list[str]:
        own = [name for name in cls.Config.model_fields if name not in _Common.model_fields]
        return ["rate", *own][: cls._positional]

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        optimizer = super().__new__(cls)
        optimizer._loop, optimizer._memory = OwnLoop(), Memory()
        return optimizer

    _loop: OwnLoop
    _memory: Memory

    def _check(self) -> None:
        kind = type(self).__name__
        if not hasattr(self, "apply"):
            raise ConfigError(f"{kind} needs a method apply(self, ctx, weight, gradient).")
        groups = self.groups or {}
        for pattern, group in groups.items():
            if not isinstance(group, Mapping | Optimizer):
                raise ConfigError(f"{kind} needs options in a dict, or an optimizer, for {pattern!r}, not {group!r}.")
            given = dict(group.config if isinstance(group, Optimizer) else group)
            if whole := next((name for name in ("clip_norm", "groups") if given.get(name) is not None), None):
                raise ConfigError(f"{whole} is for all parameters together. Give it to {kind}, not to {pattern!r}.")
        if not any(isinstance(group, Optimizer) for group in groups.values()):
            for pattern, group in groups.items():
                self._with(group, pattern, alone=False)

    def step(self, parameters: Mapping[str, Parameter] | Iterable[Parameter]) -> None:
        """Updates parameters from their `grad`, in a loop of your own. Frozen ones stay as they are.

        If any gradient is not finite, nothing changes; 25 such steps in a row raise `DivergedError`.

        >>> gn.optimizers.SGD(0.1).step(net.parameters())
        """
        self._loop.step(self, parameters)

    # ---- Groups

    def _with(self, options: Mapping[str, Any], subject: str, *, alone: bool = True) -> Self:
        """Unless it is to stand `alone`, other patterns may yet change options that must agree with these."""
        twin = copy.copy(self)
        try:
            vars(twin)["config"] = configs.validated(type(self), {**dict(self.config), **options, "groups": None})
            if alone:
                twin._check()
        except ConfigError as error:
            raise ConfigError(f"In groups, for {subject!r}: {error}") from None
        return twin

    def _rule_for(self, key: str) -> "Optimizer":
        rule, options = self, dict[str, Any]()
        for pattern, group in (self.groups or {}).items():
            if fnmatchcase(key, pattern) and isinstance(group, Optimizer):
                scaled = "rate_scale" in options and "rate_scale" not in group.config.model_fields_set
                rule, options = group, {"rate_scale": options["rate_scale"]} if scaled else {}
            elif fnmatchcase(key, pattern):
                options |= group
        return rule._with(options, key) if options else rule

    def _check_groups(self, keys: Collection[str]) -> None:
        for pattern in self.groups or ():
            if not any(fnmatchcase(key, pattern) for key in keys):
                some = ", ".join([*keys][:3] + ["..."] * (len(keys) > 6) + [*keys][3:][-3:])
                raise ConfigError(f"The pattern {pattern!r} in groups matches no parameter. Their keys are: {some}.")
        for key in keys:
            self._rule_for(key)

    def _rates(self) -> list[Any]:
        groups = [dict(x.config if isinstance(x, Optimizer) else x) for x in (self.groups or {}).values()]
        return [self.rate, *(group["rate"] for group in groups if "rate" in group)]

    def _options(self) -> dict[str, Any]:
        def plain(options: Any) -> Any:
            has_rate = isinstance(options, Mapping) and "rate" in options
            return {**options, "rate": described_rate(options["rate"])} if has_rate else options

        groups = [[pattern, plain(group)] for pattern, group in (self.groups or {}).items()]
        return plain(super()._options()) | {"groups": groups or None}

    # ---- In a step

    def _remembered(self) -> Memory:
        return self._memory

    def _update(self, tracer: StepTracer, gradients: Mapping[Parameter, Value]) -> Value:
        parts = [self, *(self.groups or {}).values(), *self._rates()]
        tracer.watched += [part for part in parts if isinstance(part, Configurable)]
        return write_update(tracer, self, self._memory, gradients)

    def _fresh(self) -> Self:
        """One with the same options, which remembers nothing."""
        twin = self.__new__(type(self))
        twin.__dict__ = vars(self)
        return twin
