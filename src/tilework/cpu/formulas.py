"""The one implementation of every operation that is stated as formulas: on the map or the reduce skeleton."""

from tilework import jit
from tilework.cpu.blocks import COPY
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    arena_end,
    require,
    require_types,
    staged,
)
from tilework.cpu.mapping import map_steps
from tilework.cpu.rows import holds_whole_rows, row_schedule
from tilework.errors import InvalidArguments, Unimplemented
from tilework.runtime.steps import Step
from tilework.specs.formulation import FormulaSpec, Formulation
from tilework.specs.spec import Spec


def _like_the_others(spec: Spec) -> Spec:
    """An open layout follows the first that is given for a tensor of its rank, or else is dense."""
    given = [desc for desc in spec.descs.values() if not desc.is_any and not desc.is_runtime]
    chosen = {
        name: desc.with_layout(next((other.tag for other in given if other.ndim == desc.ndim), None))
        for name, desc in spec.descs.items()
        if desc.is_any
    }
    return spec.replace(**chosen)


def _formulate(spec: Spec) -> list[Formulation]:
    assert isinstance(spec, FormulaSpec)
    return list(spec.formulate())


def _check(spec: Spec, form: Formulation) -> None:
    terms = [*form.inputs, *(term for term, _ in form.results)]
    is_copy = form.row_axes is None and form.results[0][1] is COPY and len(terms) == 2
    if not (is_copy and terms[0].desc.dtype is terms[-1].desc.dtype and terms[0].desc.dtype.bits >= 8):
        require_types(spec, [term.name for term in terms], jit.CONVERTIBLE)
    if form.row_axes is not None:
        descs = [term.desc.broadcast_to(form.shape) for term in terms]
        require(holds_whole_rows(descs, form.row_axes), "the blocks of a layout cut the rows unevenly")


def _accept(spec: Spec, target: jit.Target) -> Spec:
    spec = _like_the_others(spec)
    try:
        for form in [] if spec.is_runtime else _formulate(spec):
            _check(spec, form)
    except InvalidArguments as reason:
        raise Unimplemented(f"a layout cannot be indexed as the formula needs: {reason}") from None
    return spec


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    steps, arena = list[Step](), arena_end(tensors)
    for form in _formulate(spec):
        inputs = [tensors[name]._replace(desc=desc) for name, desc in form.inputs]
        results = [(tensors[name]._replace(desc=desc), formula) for (name, desc), formula in form.results]
        if form.row_axes is None:
            ((output, formula),) = results
            steps += map_steps(formula, output, inputs, target)
        else:
            schedule = row_schedule(results, inputs, form.shape, form.row_axes, target, arena)
            steps, arena = [*steps, *schedule.steps], schedule.arena
    return Schedule(steps, arena)


_DIRECT = Implementation("formula", _accept, _schedule)
IMPLEMENTATIONS = _DIRECT, staged(_DIRECT)
