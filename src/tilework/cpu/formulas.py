"""The one implementation of every operation that is stated as formulas: on the map or the reduce skeleton."""

from tilework import expr, jit
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    arena_end,
    require,
    require_types,
    staged,
)
from tilework.cpu.mapping import joined, map_steps
from tilework.cpu.rows import holds_whole_rows, row_schedule, schedule_with_column_sums
from tilework.cpu.tensors import Tensor
from tilework.errors import InvalidArguments, Unimplemented
from tilework.expr import Expr
from tilework.layout import WHOLE_BYTES, DataType, f32, f64
from tilework.runtime.steps import Step
from tilework.specs.formulation import FormulaSpec, Formulation
from tilework.specs.spec import Spec


def like_the_others(spec: Spec) -> Spec:
    """An open layout follows the first that is given for a tensor of its rank, or else is dense."""
    given = [desc for desc in spec.descs.values() if not desc.is_any and not desc.is_runtime]
    chosen = {
        name: desc.with_layout(next((other.tag for other in given if other.ndim == desc.ndim), None))
        for name, desc in spec.descs.items()
        if desc.is_any
    }
    return spec.replace(**chosen)


def _can_evaluate(node: Expr, arithmetic: DataType) -> bool:
    if node.op in expr.MOMENTS:
        return arithmetic.is_float
    return node.op in expr.REDUCTIONS or not node.args or jit.can_evaluate(node.op, arithmetic)


def _arithmetic(form: Formulation, is_integer: bool) -> DataType:
    if form.cancels and all(_can_evaluate(node, f64) for node in form.nodes):
        return f64
    return form.arithmetic(is_integer)


def _formulate(spec: Spec) -> list[tuple[Formulation, DataType]]:
    """Each part, with the type of its arithmetic."""
    assert isinstance(spec, FormulaSpec)
    return [(form, _arithmetic(form, spec.is_integer)) for form in spec.formulate()]


def _check(spec: Spec, form: Formulation, arithmetic: DataType) -> None:
    require_types(spec, [term.name for term in form.terms], WHOLE_BYTES)
    for node in form.nodes:
        require(_can_evaluate(node, arithmetic), f"there is no {node.op} of {arithmetic}")
    if form.row_axes is not None:
        descs = [term.desc.broadcast_to(form.shape) for term in form.terms]
        require(holds_whole_rows(descs, form.row_axes), "the blocks of a layout cut the rows unevenly")


def _accept(spec: Spec, target: jit.Target) -> Spec:
    spec = like_the_others(spec)
    try:
        for form, arithmetic in [] if spec.is_runtime else _formulate(spec):
            _check(spec, form, arithmetic)
    except InvalidArguments as reason:
        raise Unimplemented(f"a layout cannot be indexed as the formula needs: {reason}") from None
    return spec


def _placed(form: Formulation, tensors: Tensors) -> tuple[list[Tensor], list[tuple[Tensor, Expr]]]:
    inputs = [tensors[name]._replace(desc=desc) for name, desc in form.inputs]
    return inputs, [(tensors[name]._replace(desc=desc), formula) for (name, desc), formula in form.results]


def _in_one_reading(
    across: Formulation, along: Formulation, tensors: Tensors, target: jit.Target
) -> Schedule | None:
    """For plain sums across the rows of a second part, of the same inputs."""
    axes = sorted([*(across.row_axes or ()), *(along.row_axes or ())])
    sums = {formula for _, formula in across.results}
    is_plain = all(node.op == "row_sum" for node in sums) and sums == {
        node for node in across.nodes if node.op.startswith("row_")
    }
    if not (
        along.row_axes and is_plain and across.inputs == along.inputs and axes == [*range(len(along.shape))]
    ):
        return None
    (inputs, results), terms = _placed(along, tensors), _placed(across, tensors)[1]
    terms = [(tensor, total.args[0]) for tensor, total in terms]
    return schedule_with_column_sums(
        results, terms, inputs, along.shape, along.row_axes, target, arena_end(tensors)
    )


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    steps, arena, parts = list[Step](), arena_end(tensors), _formulate(spec)
    is_pair = [arithmetic for _, arithmetic in parts] == [f32, f32]
    if is_pair and (both := _in_one_reading(parts[0][0], parts[1][0], tensors, target)):
        return both
    maps = list[Step]()
    for form, arithmetic in parts:
        inputs, results = _placed(form, tensors)
        if form.row_axes is None:
            ((output, formula),) = results
            maps += map_steps(formula, output, inputs, target, arithmetic)
        else:
            schedule = row_schedule(results, inputs, form.shape, form.row_axes, target, arena, arithmetic)
            steps, arena = [*steps, *schedule.steps], schedule.arena
    return Schedule([*steps, *joined(maps, target)], arena)


_DIRECT = Implementation("formula", _accept, _schedule)
IMPLEMENTATIONS = _DIRECT, staged(_DIRECT)
