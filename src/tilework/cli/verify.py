"""Compares a result with the float64 reference, in pieces, so that memory stays bounded at any size."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tilework.cli.operand import Operand, Operands
from tilework.cli.problem import Problem, Results
from tilework.cli.tensor import Array, Tensor
from tilework.cli.values import epsilon, round_to
from tilework.layout import data_type

PIECE_ELEMENTS = 1 << 22  # over all operands: 32 MB in float64, and enough for BLAS to run at full speed

Piece = dict[str, slice]  # by the letter of an axis


class Mismatch(Exception):
    """A result differs from the reference."""


class Tolerance(NamedTuple):
    """The error allowed before the result is rounded to its type."""

    relative: float
    absolute: float

    @classmethod
    def strict(cls, problem: Problem) -> "Tolerance":
        """The operation's own; or, if post-ops may add to it, what benchdnn allows an eltwise one."""
        post_ops, own = problem.attributes.post_ops, cls(*problem.rounding)
        exact = [op.is_exact for op in post_ops] + [each.is_exact for each in problem.attributes.quantization]
        is_exact = not exact or (own == (0, 0) and all(exact))
        return own if is_exact else cls(max(own.relative, 8e-6), max(own.absolute, 2e-5))

    @classmethod
    def lenient(cls, problem: Problem) -> "Tolerance":
        """For peers, which may round to the result's type after each step, at magnitudes of a few units."""
        step = max(*(2 * epsilon(problem.tensors[name].numpy_type) for name in problem.outputs), 1e-4)
        return cls(*map(max, (step, 4 * step), problem.rounding))


def verify(problem: Problem, operands: Operands, run: Callable[[], Results], tolerance: Tolerance) -> None:
    """Make one call, and raise Mismatch unless what it gives is the reference's result."""
    if problem.verify_whole(operands, run):
        return
    outputs = {name: operands[name] for name in problem.outputs}
    inputs = {name: operand.values() for name, operand in operands.items() if name not in outputs}
    for operand in outputs.values():
        operand.poison()
    if problem.attributes.reads_dst:
        inputs["dst"] = Operand("dst", operands["dst"].fill().tensor).fill().values()

    found = run()
    results = found if isinstance(found, Mapping) else {problem.outputs[0]: found}
    for name, operand in outputs.items():
        result = results[name]
        if (result.shape, result.dtype) != (operand.tensor.shape, operand.tensor.numpy_type):
            raise Mismatch(f"the result is {result.dtype} of shape {result.shape}")
        if not operand.has_zero_padding():
            raise Mismatch("the padding is not zero")

    counts, examples = Counter[str](), dict[str, str]()
    for piece in _pieces(problem):
        parts = {name: array[_index(problem.tensors[name], piece)] for name, array in inputs.items()}
        with np.errstate(all="ignore"):
            references = problem.references_at(parts, _index(problem.tensors[problem.outputs[0]], piece))
        for name in outputs:
            tensor, exact = problem.tensors[name], references[name]
            where, absolute = _index(tensor, piece), tolerance.absolute * problem.magnitude(name)
            got = results[name][where]
            with np.errstate(all="ignore"):
                if tensor.bits < 8 and not tensor.is_float:
                    exact = exact.clip(*data_type(tensor.dtype).limits)
                wrong = _differences(got, exact, tolerance._replace(absolute=absolute))
            if wrong.any() and name not in examples:
                first = np.unravel_index(wrong.argmax(), wrong.shape)
                place = [int(i) + (span.start or 0) for i, span in zip(first, where, strict=True)]
                examples[name] = f"{name}{place} is {float(got[first]):.9g}, not {exact[first]:.9g}"
            counts[name] += int(np.count_nonzero(wrong))
    for name, example in examples.items():
        raise Mismatch(f"{counts[name]:,} of {results[name].size:,} values differ; {example}")


def _differences(got: Array, exact: Array, tolerance: Tolerance) -> Array:
    wrong: Array = got != round_to(exact, got.dtype)
    if wrong.any():
        got, exact = got[wrong], exact[wrong]
        slack = tolerance.absolute + tolerance.relative * abs(exact)
        close = (round_to(exact - slack, got.dtype) <= got) & (got <= round_to(exact + slack, got.dtype))
        # No integer is the right one for a NaN.
        excused = np.isnan(exact) & (got.dtype.kind in "iu")
        excused |= np.isnan(got) & np.isnan(round_to(exact, got.dtype))  # which is how f8_e4m3 overflows
        wrong[wrong] = ~(close | excused)
    return wrong


def _pieces(problem: Problem) -> Iterator[Piece]:
    """Cover the outputs, halving the axis that shrinks a piece's operands most until they are small."""
    first, *others = (problem.tensors[name] for name in problem.outputs)
    sizes = zip(first.axes, first.shape, strict=True)
    whole = {axis: size for axis, size in sizes if all(axis in other.axes for other in others)}
    if 0 in whole.values():
        return

    def elements(extents: dict[str, int]) -> int:
        return sum(
            math.prod(min(size, extents.get(axis, size)) for size, axis in zip(t.shape, t.axes, strict=True))
            for t in problem.tensors.values()
        )

    extents, grain = whole, dict.fromkeys(whole, 1) | problem.grain
    while elements(extents) > PIECE_ELEMENTS and any(extents[axis] > grain[axis] for axis in whole):
        halves = (
            extents | {axis: -(-size // (2 * grain[axis])) * grain[axis]}
            for axis, size in extents.items()
            if size > grain[axis]
        )
        extents = min(halves, key=elements)
    for corner in itertools.product(*(range(0, whole[axis], extents[axis]) for axis in whole)):
        yield {axis: slice(start, start + extents[axis]) for axis, start in zip(whole, corner, strict=True)}


def _index(tensor: Tensor, piece: Piece) -> tuple[slice, ...]:
    return tuple(
        piece[axis] if axis in piece and size != 1 else slice(None)
        for size, axis in zip(tensor.shape, tensor.axes, strict=True)
    )
