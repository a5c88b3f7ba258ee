"""Convolution as a product of spectra. NumPy does the transforms; the product is a contraction over channels."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ...ir.convolution import Conv
from ...ir.graph import Value
from ...ir.movement import flip, pad, select, transpose
from ...ir.windows import reach
from ...tensor.dtypes import DType
from ...tensor.layout import Shape
from ..host import bytes_at
from .contraction import Axis, Contract, Part
from .direct import strides
from .machine import Machine
from .stages import SCRATCH, Kernel, Native, Stage

CYCLES_PER_BUTTERFLY = 4


def _array(pointer: int, x: Value, *, is_complex: bool) -> np.ndarray:
    """`x` in the order of its memory. A spectrum's channels alternate between real and imaginary."""
    array = bytes_at(pointer, x.nbytes).view(x.dtype).reshape(x.shape[0], *x.shape[2:], x.shape[1])
    return array.view(f"c{2 * x.dtype.itemsize}") if is_complex else array


def _cycles(signal: Value) -> float:
    return CYCLES_PER_BUTTERFLY * signal.size * (4 + math.log2(math.prod(signal.shape[2:])))


@dataclass(frozen=True)
class Spectrum(Native):
    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        n, channels, *cells = inputs[0].shape
        return (n, 2 * channels, *cells[:-1], cells[-1] // 2 + 1), inputs[0].dtype

    def kernel(self, node: Value, machine: Machine) -> Kernel:
        (x,), last = node.inputs, node.ndim - 2

        def work(signal: int, *pointers: int) -> None:
            # Each axis goes from one buffer to the other, and the last must end in the result.
            here, there = (_array(pointer, node, is_complex=True) for pointer in pointers[:: 1 if last % 2 else -1])
            with np.errstate(all="ignore"):
                np.fft.rfft(_array(signal, x, is_complex=False), axis=last, out=here)
                for axis in range(1, last):
                    here, there = np.fft.fft(here, axis=axis, out=there), here

        return Kernel(
            "spectrum", [Stage(work, [(0, 0), (1, 0), (SCRATCH, 0)], _cycles(x) * machine.threads)], node.nbytes
        )


@dataclass(frozen=True)
class Signal(Native):
    """The inverse transform of `first half + turn * second half`. It overwrites its operand."""

    cells: Shape
    turn: complex

    def infer(self, *inputs: Value) -> tuple[Shape, DType]:
        return (inputs[0].shape[0] // 2, inputs[0].shape[1] // 2, *self.cells), inputs[0].dtype

    def kernel(self, node: Value, machine: Machine) -> Kernel:
        last = len(self.cells)

        def work(halves: int, signal: int) -> None:
            here, there = np.split(_array(halves, node.inputs[0], is_complex=True), 2)
            with np.errstate(all="ignore"):
                there *= self.turn
                here += there
                for axis in range(1, last):
                    here, there = np.fft.ifft(here, axis=axis, out=there), here
                np.fft.irfft(here, self.cells[-1], last, out=_array(signal, node, is_complex=False))

        return Kernel("signal", [Stage(work, [(0, 0), (1, 0)], _cycles(node) * machine.threads)])


def _smooth(least: int) -> int:
    """The next length with no prime factor above 5."""
    return next(n for n in itertools.count(least) if 30 ** n.bit_length() % n == 0)


def fft(op: Conv, a: Value, b: Value, machine: Machine) -> Value:
    g = op.geometry
    cells, outs, ins = tuple(map(_smooth, g.padded[2:])), g.w[0] // g.groups, g.w[1]
    zeros, ones, befores = (0,) * len(cells), (1,) * len(cells), tuple(before for before, _ in g.padding)

    def spectrum(x: Value, starts: Shape, spacing: Shape) -> Value:
        padding = [(start, n - start - used) for start, n, used in zip(starts, cells, reach(x.shape[2:], spacing))]
        return Spectrum()(pad(x, padding, spacing=spacing))

    if op.direction == "forward":
        turned = transpose(flip(b, range(2, b.ndim)), (1, 0, *range(2, b.ndim)))
        a, b = spectrum(a, befores, ones), spectrum(turned, zeros, g.dilation)
        wanted, starts, steps = g.y, tuple(n - 1 for n in reach(g.kernel, g.dilation)), g.stride
    elif op.direction == "backward_data":
        a, b = spectrum(a, zeros, g.stride), spectrum(b, zeros, g.dilation)
        wanted, starts, steps = g.x, befores, ones
    else:
        a, b = spectrum(b, zeros, g.stride), spectrum(a, befores, ones)
        wanted, starts, steps = g.w, zeros, g.dilation
    shape = (2 * wanted[0], 2 * wanted[1], *a.shape[2:])
    sa, sb, sc = (strides(s)[0] for s in (a.shape, b.shape, shape))
    axes = {
        "forward": [(g.x[0], sa, 0, sc), (g.groups, 2 * ins, 2 * outs, 2 * outs), (2 * outs, 0, 1, 1), (ins, 2, sb, 0)],
        "backward_data": [
            (g.x[0], sa, 0, sc),
            (g.groups, 2 * outs, outs * sb, 2 * ins),
            (2 * ins, 0, 1, 1),
            (outs, 2, sb, 0),
        ],
        "backward_weights": [
            (outs, 2, 0, sc),
            (g.groups, 2 * outs, 2 * ins, outs * sc),
            (2 * ins, 0, 1, 1),
            (g.x[0], sa, sb, 0),
        ],
    }[op.direction]
    # The real and the imaginary part of `a` each multiply all of `b`, into one half of the result.
    axes += [(math.prod(shape[2:]), a.shape[1], b.shape[1], shape[1]), (2, 1, 0, wanted[0] * sc)]
    halves = Contract((Part(tuple(Axis(*axis) for axis in axes)),), shape)(a, b)
    signal = Signal(cells, -1j if op.direction == "backward_weights" else 1j)(halves)
    kept = [range(start, start + n * step, step) for start, n, step in zip(starts, wanted[2:], steps)]
    return select(signal, [range(wanted[0]), range(wanted[1]), *kept])
