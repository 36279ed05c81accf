"""The parameters of a sweep, and the records that its loops hand down."""

from typing import NamedTuple

from tilework.cpu.rnn.blocking import Cut, Sharing, Sizes
from tilework.jit import ADDRESS, Int, Pointer, View
from tilework.layout import RUNTIME

EVERY_TURN, TWO_SLOTS = -1, 1


class Array(NamedTuple):
    view: View  # by turn, row, gate and block of columns. Weights have only the last two.
    mask: int = EVERY_TURN  # the bits of the turn that count


class Way(NamedTuple):
    """One direction. Its arrays are in the order of its turns, which meet the times `start + turn * pace`."""

    start: Int
    pace: Int
    arrays: tuple[Array, ...]


class Problem(NamedTuple):
    ways: tuple[Way, ...]  # of one template, so that a task finds its own by number
    sizes: Sizes


class Job(NamedTuple):
    """What the tasks of one call share."""

    parameters: Pointer
    frame: Pointer
    parts: Sharing
    cuts: tuple[Cut, ...]  # for each stage

    @staticmethod
    def template(stages: int) -> "Job":
        cut, parts = Cut._make([RUNTIME] * len(Cut._fields)), Sharing._make([RUNTIME] * len(Sharing._fields))
        return Job(ADDRESS, ADDRESS, parts, (cut,) * stages)


class Turn(NamedTuple):
    """The arguments of a stage: a group of sequences in one turn, or in several that follow."""

    job: Pointer
    way: Pointer
    top: Int
    rows: Int
    sums: Pointer  # this turn's first row of them
    sums_rows: Int  # in each block
    turn: Int
    turns: Int


TURN = Turn(ADDRESS, ADDRESS, RUNTIME, RUNTIME, ADDRESS, RUNTIME, RUNTIME, RUNTIME)
