"""What a convolution's last stage and the loops that ride on it know of each other.

Rows are the cells of all samples, and columns are channels.
"""

from collections.abc import Callable
from typing import NamedTuple

from .ir import Code, Int, Pointer


class Ride(NamedTuple):
    run: Callable[[Int, Int, int], None]  # the first row, how many, and the most that this can be
    streams: list[Pointer]  # the loop's other large operands, which its host must ask for in time


Board = Callable[[Code, Int], Ride]  # at the start of an item, which has one share


class Host(NamedTuple):
    """Its items have whole rows. Parts of rows could not be asked for in order, and a loop would be quicker alone."""

    source: Callable[[Board | None, Board | None], str]  # with a prologue and an epilogue
    columns: int
    lanes: int
    shares: int  # of the rows
    share_rows: int
    depth: int  # the first operand's columns if each of its rows makes one row of the result, or else 0
