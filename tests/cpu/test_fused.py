"""Arbitrary formulas of arbitrary tensors."""

import numpy as np
import pytest
from cpu.memories import describe, run_spec
from guard import LAYOUTS, SIDES, guarded, strided

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import rows
from tilework.primitives import dispatch
from tilework.specs.fused import FusedSpec

X, Y, Z = map(expr.operand, range(3))


def fused(formulas, inputs, outputs, **options):
    """Fills `outputs`, and gives what the reference expects of each."""
    spec = FusedSpec(formulas, [*map(describe, inputs)], [*map(describe, outputs)], **options)
    arrays = dict(zip(spec.descs, [*inputs, *outputs], strict=True))
    expected = [np.array(value) for value in spec.references(arrays).values()]
    run_spec(spec, **arrays)
    return expected


def nans(*shape):
    return guarded(np.full(shape, np.nan, np.float32))


def check(formulas, inputs, outputs, **options):
    for got, expected in zip(outputs, fused(formulas, inputs, outputs, **options), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("layout", ["dense", "fortran", "reversed", "spaced"])
def test_inputs_broadcast_from_any_strides(rng, layout):
    shapes = (3, 5, 37), (1, 5, 1), (3, 1, 37)
    inputs = [LAYOUTS[layout](rng.standard_normal(shape, np.float32), "end") for shape in shapes]
    check([X * Y + Z], inputs, [nans(3, 5, 37)])
    check([X * Y, Z - X], inputs, [nans(3, 5, 37), nans(3, 5, 37)])
    formulas = [rows.softmax(X + Z), rows.total(X * Y) + Y]
    check(formulas, inputs, [nans(3, 5, 37), nans(1, 5, 1)], row_axes=(0, -1))


@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (3, 0), (2, 1)])
def test_scalars_and_empty_tensors(rng, shape):
    x = guarded(rng.standard_normal(shape, np.float32))
    check([X + 1], [x], [nans(*shape)])
    check([X + 1, X * X], [x], [nans(*shape), nans(*shape)])
    check([rows.total(X) + 2], [x], [nans(*[1] * len(shape))], row_axes=range(len(shape)))
    check([expr.constant(3)], [], [nans(*shape)])
    check([expr.constant(3), expr.constant(0)], [], [nans(*shape), nans(*shape)])


def test_an_output_may_be_larger_than_every_input_and_ignore_some(rng):
    x, y = rng.standard_normal((2, 1, 19), np.float32)
    check([X], [x, y], [nans(4, 19)])
    check([Y], [x, y], [nans(4, 19)])
    check([rows.total(Y)], [x, y], [nans(4, 19)], row_axes=[0])


def test_outputs_may_lie_on_inputs(rng):
    x, y = rng.standard_normal((2, 7, 100), np.float32)
    check([X + Y, X - Y], [x, y], [x, y])
    check([Y, X], [x, y], [x, y])
    check([X + Y, rows.softmax(X + Y)], [x, y], [x, y], row_axes=[1])


@pytest.mark.parametrize(
    ("formula", "shapes", "row_axes", "message"),
    [
        (X, [(2, 3), (3,)], None, "one rank"),
        (X + Y, [(2, 3), (2, 2), (2, 3)], None, r"\(2, 2\).* do not broadcast"),
        (Y, [(2, 3), (2, 3)], None, "reads in1"),
        (rows.total(X), [(2, 3), (2, 3)], None, "needs row_axes"),
        (rows.total(X), [(2, 3), (1, 3)], [1], r"out0 must have the shape \(2, 1\)"),
        (X + rows.total(X), [(2, 3), (2, 1)], [1], "does not reduce in0"),
    ],
)
def test_mismatches_are_named(formula, shapes, row_axes, message):
    *inputs, output = (describe(nans(*shape)) for shape in shapes)
    with pytest.raises(InvalidArguments, match=message):
        dispatch.plan(FusedSpec([formula], inputs, [output], row_axes))


@pytest.mark.parametrize("spacing", [-1, 2, 3, 4, 5])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_spaced_elements_leave_their_neighbours_alone(target, rng, spacing, dtype):
    for side in SIDES:
        x = strided(rng.integers(0, 9, 83).astype(dtype), [spacing * np.dtype(dtype).itemsize], side)
        whole = guarded(np.zeros(82 * abs(spacing) + 1, dtype), side)
        check([X + 1], [x], [whole[::spacing]])
        assert np.count_nonzero(whole) == 83


@pytest.mark.parametrize("few", [2, 3, 4])
def test_rows_of_a_few_elements(target, rng, few):
    x, y, z = (guarded(rng.standard_normal(shape, np.float32)) for shape in [(77, few), (77, 1), (1, few)])
    check([X * Y + Z], [x, y, z], [nans(77, few)])
    check([rows.softmax(X * Y + Z), rows.total(X)], [x, y, z], [x, nans(77, 1)], row_axes=[1])
