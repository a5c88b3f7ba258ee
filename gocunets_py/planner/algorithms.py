"""The ways in which a backend can run one convolution pass, and pinning one of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from ..errors import ConfigError
from ..ir.convolution import Conv

Family = Literal["gemm", "direct", "fft", "winograd", "other"]


@dataclass(frozen=True)
class Algorithm:
    """One entry of `Conv.algorithms`. `pin` takes its name or its family."""

    name: str
    family: Family
    seconds: float
    workspace_bytes: int
    deterministic: bool


class Candidate(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def family(self) -> Family: ...


C = TypeVar("C", bound=Candidate)


def pinned(op: Conv, candidates: Sequence[C]) -> list[C]:
    """Those of `candidates` that the operation's pin allows. All of them can serve it, under the handler's limits."""
    allowed = [candidate for candidate in candidates if op.pin in (None, candidate.name, candidate.family)]
    if not allowed:
        raise no_algorithm(op, candidates)
    return allowed


def no_algorithm(op: Conv, candidates: Sequence[Candidate]) -> ConfigError:
    others = ", ".join(f"{candidate.name} ({candidate.family})" for candidate in candidates)
    asked = "No algorithm can" if op.pin is None else f"The pinned algorithm {op.pin!r} cannot"
    return ConfigError(
        f"{asked} serve the {op.direction} pass of a convolution of {op.geometry.x} with the weights "
        f"{op.geometry.w}. " + (f"These can: {others}." if others else "Raise the Handler's workspace_limit.")
    )
