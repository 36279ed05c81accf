"""What the drivers of the map-and-reduce primitives share. Memory, not arithmetic, is their limit."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from tilework.cli import syntax
from tilework.cli.problem import Arrays, Problem
from tilework.cli.tensor import Array, Tensor, row_major
from tilework.cli.values import Uniform, Values
from tilework.errors import InvalidArguments, Unimplemented
from tilework.primitives import PrimitiveDesc
from tilework.specs.spec import indexed

T = TypeVar("T")

AROUND_ZERO = Uniform(-4, 4)
POSITIVE = Uniform(0.25, 4)


class Streaming(Problem):
    streamed = "src"
    operations = 0

    def tilework(self, arrays: Arrays) -> partial[Array]:
        if self.attributes.post_ops:
            raise Unimplemented("the array function takes no post-ops")
        call, src, dst = self.array_function(arrays), self.tensors["src"], self.tensors["dst"]
        if dst.order != src.order and len(dst.shape) == len(src.shape):
            return partial(call, out=arrays["dst"])
        keeps_type = dst.dtype == src.dtype and src.numpy_type.kind not in "iu"
        return call if keeps_type else partial(call, out_dtype=dst.dtype)

    def array_function(self, arrays: Arrays) -> partial[Array]:
        """The call that allocates the result, without `out` and `out_dtype`."""
        raise Unimplemented("no array function does this")


class ManySources(Streaming):
    """A problem whose primitive takes a list of sources."""

    @property
    def sources(self) -> list[str]:
        return [name for name in self.arguments if name != "dst"]

    def primitive_desc(self) -> PrimitiveDesc:
        srcs, dst = [self.tensors[name].desc() for name in self.sources], self.tensors["dst"].desc()
        return type(self).primitive(srcs, dst, **self.parameters, attr=self.attr)


def tensor(shape: tuple[int, ...], dtype: str, tag: str, values: Values = AROUND_ZERO) -> Tensor:
    return Tensor(shape, dtype, tag, row_major(len(shape)), values)


def sources(
    shapes: Iterable[tuple[int, ...]],
    dtypes: tuple[str, ...],
    tags: tuple[str, ...],
    values: Values = AROUND_ZERO,
) -> dict[str, Tensor]:
    """src, src_1 and so on. The last type and the last tag serve for any further shapes."""
    return {
        indexed("src", index): tensor(shape, dtypes[: index + 1][-1], tags[: index + 1][-1], values)
        for index, shape in enumerate(shapes)
    }


def shapes(descriptor: str, counts: range) -> list[tuple[int, ...]]:
    """Shapes of one rank, joined by colons."""
    found = syntax.shapes(descriptor)
    if len(found) not in counts or len(set(map(len, found))) > 1:
        number = counts[0] if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
        raise InvalidArguments(f"expected {number} shapes of one rank, joined by colons")
    return found


def spelled(table: Mapping[Any, T], algorithm: object) -> T:
    """A peer's name or function for an algorithm."""
    if algorithm not in table:
        raise Unimplemented(f"no function for {algorithm}")
    return table[algorithm]
