"""Which sizes of a fused function's arrays are symbolic, and which are known to be equal.

The passes fuse more where they can see that two sizes are the same. So equal sizes share a name, and widths,
which seldom change, stay numbers until they do.
"""

from collections import Counter
from collections.abc import Sequence

from tilework.graph.nodes import Shape

Pattern = tuple[tuple[int | str, ...], ...]


def choose(shapes: Sequence[Shape], first: Sequence[Shape]) -> Pattern:
    """For these shapes, of a function whose `first` call had those."""
    widths = {shape[-1] for shape, old in zip(shapes, first, strict=True) if shape and shape[-1] == old[-1]}
    names: dict[tuple[int, int], str] = {}
    pattern = []
    for shape in shapes:
        seen, row = Counter[int](), list[int | str]()
        # A size of 1 broadcasts, unless it is a batch or a length of the leading array, or of one like it.
        is_like_leader = len(shape) > 1 and shape[:-1] == shapes[0][:-1]
        for axis, size in enumerate(shape):
            is_width = axis == len(shape) - 1 if is_like_leader else True
            is_fixed = (size in widths and is_width) or (size == 1 and not is_like_leader)
            row.append(size if is_fixed else names.setdefault((size, seen[size]), f"n{len(names)}"))
            seen[size] += 1
        pattern.append(tuple(row))
    return tuple(pattern)


def match(pattern: Pattern, shapes: Sequence[Shape]) -> dict[str, int] | None:
    """The value of each name, if the shapes fit."""
    values: dict[str, int] = {}
    for row, shape in zip(pattern, shapes, strict=True):
        for name, size in zip(row, shape, strict=True):
            if size != (values.setdefault(name, size) if isinstance(name, str) else name):
                return None
    return values
