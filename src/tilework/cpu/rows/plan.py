"""The skeleton's entrance: from tensors, and the axes that their rows lie along, to a schedule."""

import math
from collections.abc import Collection, Iterator, Sequence

from tilework import jit
from tilework.cpu.arrangement import padding_after
from tilework.cpu.implementation import Schedule
from tilework.cpu.mapping import padding_steps
from tilework.cpu.rows.columns import add_transposed, add_with_column_sums
from tilework.cpu.rows.split import Planner
from tilework.cpu.rows.work import Place, Work
from tilework.cpu.tensors import Tensor
from tilework.expr import Expr
from tilework.layout import Axis, Box, DataType, MemoryDesc, boxes, f32
from tilework.runtime.steps import Address


def _boxes(descs: Sequence[MemoryDesc], axes: Collection[int]) -> Iterator[tuple[Box, list[bool]]]:
    """The boxes of descriptors of one shape, and whether each of their loops runs along the rows."""
    shape = descs[0].shape
    row_shape = [1 if axis in axes else size for axis, size in enumerate(shape)]
    if 0 in shape and 0 not in row_shape:  # empty rows still have a sum
        loops = map(Axis, shape, zip(*(desc.strides for desc in descs), strict=True))
        yield Box(tuple(loops), tuple(desc.offset for desc in descs)), [a in axes for a in range(len(shape))]
    # Blocks turn an axis into several loops. A last descriptor, with a value for each row, tells them apart.
    for box in boxes([*descs, MemoryDesc(row_shape, f32).broadcast_to(shape)]):
        yield box, [loop.strides[-1] == 0 for loop in box.axes]


def holds_whole_rows(descs: Sequence[MemoryDesc], axes: Collection[int]) -> bool:
    """Whether the blocks of these layouts leave each row in one box, as `row_schedule` needs."""
    shape = descs[0].shape
    return all(desc.is_plain for desc in descs) or (
        0 not in shape
        and all(
            math.prod(loop.size for loop, flag in zip(box.axes, reduced, strict=True) if flag)
            == math.prod(shape[axis] for axis in axes)
            for box, reduced in _boxes(descs, axes)
        )
    )


def row_schedule(
    results: Sequence[tuple[Tensor, Expr]],
    inputs: Sequence[Tensor],
    shape: tuple[int, ...],
    axes: Collection[int],
    target: jit.Target,
    arena: int = 0,
    arithmetic: DataType = f32,
) -> Schedule:
    """Stores each formula of `inputs` in its tensor, and zeros in the padding. Rows lie along `axes`.

    Everything broadcasts to `shape`. A result of length 1 along those axes takes
    one value for each row. Any result may be an input too, element for element. The arena is free
    from `arena` on.
    """
    planner, padded = Planner(target, arena), set[int]()
    for work in _works(results, inputs, shape, axes, arithmetic):
        if not add_transposed(planner, work):
            planner.add(work)
        padded |= {place for place in work.results if work.places[place].padding}
    padding = [
        step
        for place, (tensor, _) in enumerate(results, len(inputs))
        if planner.left_padding or place not in padded
        for step in padding_steps(tensor, target)
    ]
    return Schedule(planner.steps + padding, planner.arena)


def schedule_with_column_sums(
    results: Sequence[tuple[Tensor, Expr]],
    sums: Sequence[tuple[Tensor, Expr]],
    inputs: Sequence[Tensor],
    shape: tuple[int, ...],
    axes: Collection[int],
    target: jit.Target,
    arena: int = 0,
) -> Schedule | None:
    """`row_schedule`, and each of `sums` added up across the rows, if the layouts let one step do both."""
    if 0 in shape or not all(
        tensor.desc.is_plain for tensor in (*inputs, *(t for t, _ in (*results, *sums)))
    ):
        return None
    planner, (work,) = Planner(target, arena), _works([*results, *sums], inputs, shape, axes, f32)
    is_planned = add_with_column_sums(planner, work, [*work.results][len(results) :])
    return Schedule(planner.steps, planner.arena) if is_planned else None


def _works(
    results: Sequence[tuple[Tensor, Expr]],
    inputs: Sequence[Tensor],
    shape: tuple[int, ...],
    axes: Collection[int],
    arithmetic: DataType,
) -> Iterator[Work]:
    tensors = [tensor.broadcast_to(shape) for tensor in (*inputs, *(t for t, _ in results))]
    formulas = {len(inputs) + index: formula for index, (_, formula) in enumerate(results)}
    sizes = [tensor.desc.dtype.itemsize for tensor in tensors]
    for box, reduced in _boxes([tensor.desc for tensor in tensors], axes):
        loops: tuple[list[Axis], list[Axis]] = [], []
        for (size, strides), flag in zip(box.axes, reduced, strict=True):
            loops[flag].append(Axis(size, tuple(map(math.prod, zip(strides, sizes, strict=False)))))
        places = [
            Place(Address(buffer, start + offset * desc.dtype.itemsize), desc.dtype)
            for (buffer, desc, start), offset in zip(tensors, box.offsets, strict=False)
        ]
        for place, (tensor, _) in enumerate(results, len(inputs)):
            if not tensor.desc.is_plain and tensor.desc.shape == shape:
                alone = Box(
                    tuple(Axis(n, (strides[place],)) for n, strides in box.axes), (box.offsets[place],)
                )
                places[place] = places[place]._replace(padding=padding_after(alone, tensor.desc, 1))
        yield Work(*loops, places, formulas, arithmetic)
