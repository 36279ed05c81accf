"""Moving data between lanes: shuffles, transposes, masks and reductions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tilework.jit.builder import body, target
from tilework.jit.values import Int, Value, constant, constants, intrinsic, minimum, splat
from tilework.layout import boolean, f32, s32

Combine = Callable[[Value, Value], Value]
_PERMUTATIONS = {32: "avx512.permvar.hi.512", 16: "avx512.permvar.sf.512", 8: "avx2.permps"}  # by lanes


def first_lanes(count: Int, lanes: int) -> Value:
    """The mask of the first `count` lanes: all of them if it is larger, none if it is negative."""
    limit = minimum(count, lanes)
    return constants(list(range(lanes))) < (limit.cast(s32) if isinstance(limit, Value) else limit)


def any_lane(mask: Value) -> Value:
    return intrinsic(f"vector.reduce.or.v{mask.lanes}i1", boolean, 1, mask) if mask.lanes > 1 else mask


def shuffle(a: Value, b: Value, picks: Iterable[int]) -> Value:
    """The chosen lanes of `a` followed by `b`."""
    indices = constants(list(picks))
    if indices.lanes == 1:
        source, lane = (a, b)[int(indices.name) // a.lanes], int(indices.name) % a.lanes
        return Value(body().pure(f"extractelement {source}, i32 {lane}"), a.dtype)
    return Value(body().pure(f"shufflevector {a}, {b}, {indices}"), a.dtype, indices.lanes)


def extract(vector: Value, first: int, lanes: int = 1) -> Value:
    return vector if lanes == vector.lanes else shuffle(vector, vector, range(first, first + lanes))


def repeated(vector: Value, lanes: int) -> Value:
    """The vector, again and again until it fills `lanes`."""
    if vector.lanes == lanes:
        return vector
    return shuffle(vector, vector, [lane % vector.lanes for lane in range(lanes)])


def join(vectors: Sequence[Value]) -> Value:
    """Equal vectors end to end. Work on the result alternates between its registers, which hides latency."""
    if len(vectors) == 1:
        return vectors[0]
    half = 1 << (len(vectors) - 1).bit_length() - 1
    low, high = join(vectors[:half]), join(vectors[half:])
    return shuffle(low, repeated(high, low.lanes), range(low.lanes + high.lanes))


def assemble(scalars: Sequence[Value]) -> Value:
    """A vector with these lanes."""
    vector = splat(scalars[0], len(scalars))
    for lane, scalar in enumerate(scalars[1:], 1):
        vector = vector.renamed(body().pure(f"insertelement {vector}, {scalar}, i32 {lane}"))
    return vector


def pieces(vector: Value, lanes: int) -> list[Value]:
    """The inverse of `join`."""
    return [extract(vector, first, lanes) for first in range(0, vector.lanes, lanes)]


def pick(vectors: Sequence[Value], picks: Sequence[int]) -> Value:
    """The chosen lanes of `vectors` laid end to end, in one shuffle for each further vector used."""
    lanes = vectors[0].lanes
    if len(picks) > lanes:
        widened = [shuffle(v, v, [min(i, lanes - 1) for i in range(len(picks))]) for v in vectors]
        return pick(widened, [index // lanes * len(picks) + index % lanes for index in picks])
    sources = sorted({index // lanes for index in picks})
    result = vectors[sources[0]]
    held = [index % lanes for index in picks] + [0] * (lanes - len(picks))
    for source in sources[1:]:
        for lane, index in enumerate(picks):
            if index // lanes == source:
                held[lane] = lanes + index % lanes
        result, held = shuffle(result, vectors[source], held), list(range(lanes))
    return shuffle(result, result, held[: len(picks)])


def interleave(vectors: Sequence[Value]) -> Value:
    """Lane 0 of each vector, then lane 1 of each, and so on."""
    if len(vectors) == 1:
        return vectors[0]
    lanes = vectors[0].lanes
    if len(vectors) == 4 and vectors[0].dtype.bits == 8 and lanes == target().lanes and target().has("avx2"):
        return _interleave_bytes(vectors)
    return pick(vectors, [row * lanes + lane for lane in range(lanes) for row in range(len(vectors))])


def _interleave_bytes(rows: Sequence[Value]) -> Value:
    """Bytes move cheaply only within 128 bits, so groups of four are first brought together as words."""
    count, (a, b, c, d) = rows[0].lanes, (row.bitcast(s32) for row in rows)
    halves = shuffle(a, b, range(count // 2)), shuffle(c, d, range(count // 2))
    order = constants([at % 4 * (count // 4) + at // 4 for at in range(count)])
    # As a `shuffle`, LLVM would merge this with the next one into twice as many instructions.
    words = permute(shuffle(*halves, range(count)).bitcast(f32), order).bitcast(rows[0].dtype)
    return shuffle(words, words, (at & -16 | at % 4 * 4 + at // 4 % 4 for at in range(4 * count)))


def _riffle(a: Value, b: Value, run: int, group: int) -> tuple[Value, Value]:
    """Alternates runs of `a` and `b` within each group of lanes: the low halves, then the high."""

    def half(start: int) -> Value:
        return shuffle(a, b, [
            source + base + start + first + lane
            for base in range(0, a.lanes, group)
            for first in range(0, group // 2, run)
            for source in (0, a.lanes)
            for lane in range(run)
        ])  # fmt: skip

    return half(0), half(group // 2)


def _riffle_rows(rows: Sequence[Value], run: int, group: int) -> list[Value]:
    """Transposes `len(rows)` runs in each group, by rounds of perfect shuffles."""
    rows, half = list(rows), len(rows) // 2
    for _ in range(len(rows).bit_length() - 1):
        rows = [part for i in range(half) for part in _riffle(rows[i], rows[i + half], run, group)]
    return rows


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transposes a square of vectors: first within 128-bit parts, where shuffles are cheapest."""
    lanes = rows[0].lanes
    part = min(lanes, 128 // rows[0].dtype.bits)
    squares = [_riffle_rows(rows[first : first + part], 1, part) for first in range(0, lanes, part)]
    columns = [_riffle_rows([square[i] for square in squares], part, lanes) for i in range(part)]
    return [columns[i % part][i // part] for i in range(lanes)]


def weave(rows: Sequence[Value]) -> list[Value]:
    """`interleave`, cut back into as many vectors as it was given."""
    lanes, half = rows[0].lanes, len(rows) // 2
    if len(rows) % 2 == 0:
        low, high = zip(*(_riffle(rows[i], rows[i + half], 1, lanes) for i in range(half)), strict=True)
        return weave(low) + weave(high)
    if len(rows) % 3 == 0 and len(rows) > 3:
        thirds = zip(*(weave(rows[first::3]) for first in range(3)), strict=True)
        return [vector for three in thirds for vector in weave(three)]
    order = [row * lanes + lane for lane in range(lanes) for row in range(len(rows))]
    return [pick(rows, order[first : first + lanes]) for first in range(0, len(order), lanes)]


def weave_bytes(rows: Sequence[Value]) -> list[Value]:
    """`weave` of four registers of bytes. Their words first move to the 128 bits in which they are needed."""
    lanes = rows[0].lanes // 4
    if lanes > 4:
        order = constants([at % 4 * (lanes // 4) + at // 4 for at in range(lanes)])
        rows = [permute(row.bitcast(f32), order).bitcast(row.dtype) for row in rows]
    halves = zip(_riffle(rows[0], rows[1], 1, 16), _riffle(rows[2], rows[3], 1, 16), strict=True)
    return [vector for upper, lower in halves for vector in _riffle(upper, lower, 2, 16)]


def unweave(vectors: Sequence[Value]) -> list[Value]:
    """The inverse of `weave`."""
    lanes, count = vectors[0].lanes, len(vectors)
    if count % 2 == 0:
        pairs = list(zip(unweave(vectors[: count // 2]), unweave(vectors[count // 2 :]), strict=True))
        return [shuffle(low, high, range(odd, 2 * lanes, 2)) for odd in (0, 1) for low, high in pairs]
    if count % 3 == 0 and count > 3:
        thirds = zip(*(unweave(vectors[first : first + 3]) for first in range(0, count, 3)), strict=True)
        return [row for three in zip(*map(unweave, thirds), strict=True) for row in three]
    return [pick(vectors, range(row, count * lanes, count)) for row in range(count)]


def reduce_lanes(vector: Value, combine: Combine) -> Value:
    """Folds a vector to a scalar, in halves."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(extract(vector, 0, half), extract(vector, half, half))
    return vector


def reduce_each(vectors: Sequence[Value], combine: Combine) -> Value:
    """`reduce_lanes` of a power of two of vectors, a lane for each. They share their shuffles."""
    width = vectors[0].lanes  # what is left of each
    while width > 1:
        width //= 2
        pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
        held = range(vectors[0].lanes * min(len(vectors), 2))
        low, high = ([lane for lane in held if lane // width % 2 == half] for half in (0, 1))
        vectors = [combine(shuffle(a, b, low), shuffle(a, b, high)) for a, b in pairs]
    return vectors[0]


def sum_each(vectors: Sequence[Value], span: int | None = None) -> Value:
    """A vector whose lane i is the sum of `vectors[i]`, added in an order that their number leaves alone.

    With a `span` of four lanes, that holds within each 128 bits.
    """
    lanes = vectors[0].lanes
    zero = constant(0, vectors[0].dtype, lanes)
    sums = list(vectors)
    for run in (1, 1, *[4] * ((span or lanes).bit_length() - 3)):  # shuffles are cheapest within 128 bits
        group = 4 if run == 1 else lanes
        evens = [
            source + base + first + lane
            for base in range(0, lanes, group)
            for source in (0, lanes)
            for first in range(0, group, 2 * run)
            for lane in range(run)
        ]
        pairs = zip(sums[::2], [*sums[1::2], zero], strict=False)
        sums = [shuffle(a, b, evens) + shuffle(a, b, [lane + run for lane in evens]) for a, b in pairs]
    return sums[0]


def permute(vector: Value, indices: Value) -> Value:
    """The lanes of f32, or 32 of s16, that the low bits of `indices` name, which may vary at run time."""
    instruction = _PERMUTATIONS.get(vector.lanes)
    if instruction and target().has("avx2") and vector.lanes * vector.dtype.bits <= 32 * target().lanes:
        return intrinsic(f"x86.{instruction}", vector.dtype, vector.lanes, vector, indices)
    result, wrapped = vector, indices & vector.lanes - 1
    for lane in range(vector.lanes):
        element = Value(body().pure(f"extractelement {vector}, {extract(wrapped, lane)}"), vector.dtype)
        result = result.renamed(body().pure(f"insertelement {result}, {element}, i32 {lane}"))
    return result
