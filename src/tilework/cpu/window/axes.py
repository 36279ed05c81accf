"""One axis of a window operation: which inputs each of its outputs depends on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.jit import Int, Value
from tilework.layout import s32, u64
from tilework.specs.window import Slide

SAME = Slide()  # each output reads the input at its own position


@dataclass(frozen=True)
class Bins:
    """The outputs share out the inputs, as in adaptive pooling."""


@dataclass(frozen=True)
class Repeat:
    """So many outputs in a row read one input, as with a channel multiplier."""

    times: int


@dataclass(frozen=True)
class Sampling:
    """Outputs lie between inputs, where a table says."""


@dataclass(frozen=True)
class Reverse:
    """A backward pass. Its inputs are the outputs of `rule`, and each of its outputs is an input of that."""

    rule: Rule


@dataclass(frozen=True)
class Blocks:
    """Each position holds one vector, and a window slides along the lanes, from one into the next."""

    slide: Slide


Rule = Slide | Bins | Repeat | Sampling | Reverse | Blocks


class Span(NamedTuple):
    """The taps of one output that fall on the input, and not on padding."""

    first: Int  # the input under the first of them
    length: Int
    tap: Int = 0  # its number in the window
    step: int = 1


class Axis(NamedTuple):
    inputs: Int
    outputs: Int
    rule: Rule = SAME
    ceil_mode: bool = False

    @property
    def forward(self) -> Axis:
        """The axis that this one reverses."""
        rule = self.rule.rule if isinstance(self.rule, Reverse) else self.rule
        return Axis(self.outputs, self.inputs, rule, self.ceil_mode)

    @property
    def overhang(self) -> int:
        """How far a sliding window can reach beyond the input's end."""
        assert isinstance(self.rule, Slide)
        return self.rule.after + (self.rule.stride - 1) * self.ceil_mode

    @property
    def taps(self) -> Int:
        """Roughly, for each output."""
        if isinstance(self.rule, Reverse):
            return jit.ceil_div(self.forward.taps * self.inputs, self.outputs)
        if isinstance(self.rule, Bins):
            return jit.ceil_div(self.inputs, self.outputs)
        if isinstance(self.rule, Blocks):
            return self.rule.slide.kernel
        return jit.minimum(self.inputs, self.rule.kernel) if isinstance(self.rule, Slide) else 1

    @property
    def is_plain(self) -> bool:
        return self.rule == SAME

    def holds(self, position: Int) -> Value:
        """Whether `position` is that of an input, and not of padding."""
        return jit.as_value(position).cast(u64) < jit.as_value(self.inputs).cast(u64)

    def is_interior(self, first: Int, count: int) -> jit.Truth:
        """Whether so many outputs exist, and the whole vectors under their taps lie inside the input."""
        rule, exist = self.rule, first + count <= self.outputs
        if isinstance(rule, Reverse) and isinstance(slide := rule.rule, Slide):
            padded = first + slide.before
            reach = (padded + count + slide.stride <= self.inputs * slide.stride) & (
                padded + 1 >= slide.extent
            )
            return exist & reach
        if self.is_plain or not isinstance(rule, Slide):
            return exist
        start = first * rule.stride - rule.before
        return exist & (start >= 0) & (start + count * (rule.stride + 1) + rule.extent <= self.inputs)

    def span(self, output: Int) -> Span:
        rule = self.rule
        if isinstance(rule, Repeat):
            return Span(output // rule.times, 1)
        if isinstance(rule, Bins):
            first = output * self.inputs // self.outputs
            return Span(first, jit.ceil_div((output + 1) * self.inputs, self.outputs) - first)
        assert isinstance(rule, Slide)
        start = output * rule.stride - rule.before
        skipped = self._taps_below(0, start) if rule.before > 0 else 0
        stop = self._taps_below(self.inputs, start) if self.overhang > 0 else rule.kernel
        return Span(start + skipped * rule.dilation, stop - skipped, skipped, rule.dilation)

    def counted(self, output: Int, with_padding: bool) -> Int:
        """The taps that a mean divides by."""
        rule = self.rule
        if not (isinstance(rule, Slide) and with_padding):
            return self.span(output).length
        start = output * rule.stride - rule.before
        return self._taps_below(self.inputs + rule.after, start) if self.ceil_mode else rule.kernel

    def _taps_below(self, limit: Int, start: Int) -> Int:
        assert isinstance(self.rule, Slide)
        return jit.ceil_div(jit.clamp(limit - start, 0, self.rule.extent), self.rule.dilation)


def lane_numbers(lanes: int, step: int = 1) -> Value:
    return jit.constants([lane * step for lane in range(lanes)])


def narrow(number: Int) -> Value:
    """A position as the 32 bits that a lane holds."""
    return jit.as_value(number, s32).cast(s32)
