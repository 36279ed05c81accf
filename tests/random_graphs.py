"""Seeded random graphs, over every operation and view, with symbolic sizes, shared nodes and updates.

Inputs are small integers. A node is exact while every type on the way holds its values, and only exact nodes
reach steps that jump, such as comparisons, so that rounding cannot decide a result.
"""

import math
import random

import numpy as np
from spelling import add, binary, mul, spelled_layer_norm, spelled_softmax, unary, where

from tilework import expr
from tilework.expr import rows
from tilework.graph import build as g
from tilework.graph.nodes import Graph, Type
from tilework.graph.ops.assembly import Update
from tilework.graph.ops.host import Host
from tilework.graph.ops.images import Pool, Resample
from tilework.graph.ops.indexing import ArgExtreme, Cumulative, TopK
from tilework.graph.ops.leaves import Pick
from tilework.layout import bf16, boolean, f16, f32, f64, s8, s32, s64, sizes, u8
from tilework.specs.window import Window

LARGEST_INPUT = 3
LONGEST = 20  # of a symbolic size
_WHOLE = {bf16: 256, f16: 2048, f32: 2**24, f64: 2**24, s32: 2**24, s64: 2**24, s8: 127, u8: 255, boolean: 1}

VIEWS = ("permute", "reshape", "slice", "expand")
MOVES = (*VIEWS, "concat", "update", "scatter", "gather", "pad", "negate", "negate", "host")
FORMULAS = (*VIEWS, *("arithmetic", "curve", "select", "cast", "reduce", "norm", "positions") * 2)
PRODUCTS = (*VIEWS, "arithmetic", "curve", "matmul", "linear", "linear", "attention", "image", "concat")
STYLES = (MOVES, FORMULAS, PRODUCTS, (*MOVES, *FORMULAS, *PRODUCTS, "line", "line"))


def integers(rng, shape, dtype):
    least = 0 if dtype in (u8, boolean) else -LARGEST_INPUT
    return rng.integers(least, 2 if dtype is boolean else LARGEST_INPUT + 1, shape).astype(dtype.numpy)


def _longest(size):
    """Its value where every symbol is as large as it gets. It notes no guard."""
    if not sizes.is_symbolic(size):
        return size
    return sum(abs(n) * LONGEST ** len(factors) for factors, n in size.terms.items())


class Generator:
    """Its choices depend on the seed alone, and not on the values of `symbols`."""

    def __init__(self, seed, symbols):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.steps = STYLES[seed % len(STYLES)]
        self.types = [f32] if self.rng.random() < 0.6 or self.steps is MOVES else [f32, *_WHOLE]
        self.lengths = [1, 2, 3, 4, 6, 17, *symbols * self.rng.choice([0, 2, 2])]
        self.inputs, self.pool, self.bounds, self.rounded = [], [], {}, set()

    def graph(self):
        self.pool.append(self.leaf(self.shape(), self.rng.choice(self.types), constant=0))
        for _ in range(self.rng.randint(2, 14)):
            x = self.rng.choice(self.pool[-2:] if self.rng.random() < 0.7 else self.pool)
            made = getattr(self, self.rng.choice(self.steps))(x) if x.ndim else g.unsqueeze(x, 0)
            if made and made.ndim <= 5 and _longest(made.size) < 200_000:
                self.bounds.setdefault(made, self.bounds[x])
                self.rounded |= {made} if x in self.rounded else set()
                self.pool.append(made)
        updates = [self.in_place() for _ in range(self.rng.randint(0, 2) * (self.steps is MOVES))]
        outputs = [self.pool[-1], *self.rng.choices(self.pool, k=self.rng.randint(0, 2))]
        for target in [x for x in self.inputs if x not in dict(updates)]:
            fitting = [x for x in self.pool if x.dtype is target.dtype and sizes.same(x.shape, target.shape)]
            if fitting and self.rng.random() < (0.6 if self.steps is MOVES else 0.2):
                updates.append((target, self.rng.choice([*fitting, fitting[-1]])))
        return Graph(self.inputs, outputs[bool(updates) and self.rng.random() < 0.3 :], updates)

    def in_place(self):
        """A new input, and its value after a few writes between views, as a cache has them."""
        length = self.rng.choice(self.lengths)
        x = target = self.leaf((length,) * self.rng.randint(2, 3), f32, constant=0)
        for step in self.rng.choices([self.permute, self.update, self.update, self.scatter], k=3):
            if made := step(x):
                x = self.joined(made, x, *[made] * (made in self.bounds))
            self.pool += [x] * (self.rng.random() < 0.2)
        return target, x

    def note(self, node, bound, *sources, is_whole=True):
        self.bounds[node] = bound if node.dtype.is_float else min(bound, 2 * _WHOLE[node.dtype] + 1)
        if node.dtype in (s8, u8):  # it may have wrapped
            self.bounds[node] = 255
        if (
            not is_whole
            or self.rounded.intersection(sources)
            or (node.dtype.is_float and bound > _WHOLE[node.dtype])
        ):
            self.rounded.add(node)
        return node if bound < 5000 else None

    def shape(self):
        return self.rng.choices(self.lengths, k=self.rng.randint(1, 3))

    def axis(self, x):
        return self.rng.randrange(x.ndim)

    def leaf(self, shape, dtype, constant=0.3):
        if self.rng.random() < constant and not sizes.mentions_symbols(tuple(shape)):
            return self.note(g.constant(np.asarray(integers(self.numbers, shape, dtype))), LARGEST_INPUT)
        self.inputs.append(g.input(f"x{len(self.inputs)}", shape, dtype))
        return self.note(self.inputs[-1], LARGEST_INPUT)

    def like(self, shape, dtype):
        """An earlier node of that type, or a new one, which is sometimes computed."""
        fitting = [x for x in self.pool if x.dtype is dtype and sizes.same(x.shape, tuple(shape))]
        if fitting and self.rng.random() < 0.7:
            return self.rng.choice(fitting)
        self.pool.insert(0, leaf := self.leaf(shape, dtype))
        return (self.rng.random() < 0.4 and self.negate(leaf)) or leaf

    def beside(self, x, dtype=None):
        shape = [1 if self.rng.random() < 0.25 else size for size in x.shape]
        if self.rng.random() < 0.2:
            shape = [self.rng.choice(self.lengths) if sizes.same(n, 1) else 1 for n in x.shape]
        return self.like(shape[self.rng.choice([0, 0, 0, 1, x.ndim]) :], dtype or x.dtype)

    def joined(self, node, *sources):
        return self.note(node, max(map(self.bounds.get, sources)), *sources)

    # Views and movement

    def permute(self, x):
        return g.permute(x, self.rng.sample(range(x.ndim), x.ndim))

    def reshape(self, x):
        axis, shape = self.axis(x), [*x.shape]
        factor = math.gcd(sizes.common_factor(shape[axis]), self.rng.choice([2, 3]))
        split = self.rng.sample([factor, shape[axis] // factor], 2)
        count, new = self.rng.choice([(1, split), (2, [math.prod(shape[axis : axis + 2])])])
        shape[axis : axis + count] = new
        return g.reshape(x, shape)

    def slice(self, x):
        axis = self.axis(x)
        size = x.shape[axis]
        options = [
            (size - 1, size, -1),
            (0, (size + 1) // 2, 2),
            (size - 1, 1, 1),
            (1, size - 1, 1),
            (0, size // 2, 1),
        ]
        start, length, step = self.rng.choice(options)
        return g.narrow(x, axis, start, length, step) if sizes.bounds(size)[0] > 0 else None

    def expand(self, x):
        x = g.unsqueeze(x, self.axis(x)) if self.rng.random() < 0.5 else x
        return g.expand(x, [self.rng.choice(self.lengths) if sizes.same(n, 1) else n for n in x.shape])

    def concat(self, x):
        axis = self.axis(x)
        lengths = self.rng.choices([x.shape[axis]] * 8 + self.lengths, k=self.rng.randint(1, 2))
        parts = [x, *(self.like((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype) for n in lengths)]
        return self.joined(g.concat(self.rng.sample(parts, len(parts)), axis), *parts)

    def update(self, x):
        spans = [self.rng.choice([(0, n), (0, n), (n // 2, n - n // 2), (0, n // 2)]) for n in x.shape]
        part = self.like([length for _, length in spans], x.dtype)
        if self.rng.random() < 0.3:  # from the tensor itself
            part = x
            for axis, (_, length) in enumerate(spans):
                part = g.narrow(part, axis, self.rng.choice([0, x.shape[axis] - length]), length)
            part = self.joined(part, x)
            part = (self.rng.random() < 0.5 and self.negate(part)) or part
        return self.joined(Update(tuple(start for start, _ in spans))(x, part), x, part)

    def indexed(self, x):
        axis = self.axis(x)
        if sizes.bounds(size := x.shape[axis])[0] < 1:
            return None
        index = g.apply(lambda i, n: expr.apply("mod", i, n), self.leaf(self.shape()[:2], s64), size)
        ranges = g.iota(size), g.iota(size, start=size - 1, step=-1), g.iota((size + 1) // 2, step=2)
        return g.index(x, [*[None] * axis, self.rng.choice([index, index, *ranges])])

    def gather(self, x):
        return (where := self.indexed(x)) and where.gather()

    def scatter(self, x):
        if (where := self.indexed(x)) is None:
            return None
        values = self.like(where.gather().shape, x.dtype)
        return self.joined(
            where.scatter(values, self.rng.choice(["replace", "max"] if x.dtype is f32 else ["replace"])),
            x,
            values,
        )

    def pad(self, x):
        widths = [(self.rng.randint(0, 1), self.rng.randint(0, 2)) for _ in x.shape]
        fill = self.rng.choice([g.scalar(1, x.dtype), "edge"])
        return (
            g.pad(x, widths, fill) if all(sizes.bounds(n)[0] > 1 or fill != "edge" for n in x.shape) else None
        )

    def negate(self, x):
        return self.joined(unary("not" if x.dtype is boolean else "neg", x), x)

    def host(self, x):
        def copy_twice(inputs, outputs, value):
            outputs[0][...], outputs[1][...] = inputs[0], inputs[0].T

        both = Host("copy", "a test", copy_twice, [x.type, Type(x.shape[::-1], x.dtype)])(x)
        self.pool.append(self.note(both, self.bounds[x], x, is_whole=not x.dtype.is_float))
        return self.joined(Pick(1)(both), both)

    # Formulas

    def arithmetic(self, x):
        if x.dtype is boolean:
            return self.note(binary(self.rng.choice(["and", "or", "xor"]))(x, self.beside(x)), 1)
        op, y = self.rng.choice(["add", "add", "sub", "mul", "max", "min"]), self.beside(x)
        a, b = self.bounds[x], self.bounds[y]
        return self.note(binary(op)(*self.rng.sample([x, y], 2)), a * b if op == "mul" else a + b, x, y)

    def curve(self, x):
        if x.dtype not in (f32, bf16, f16):
            return self.cast(x)
        curves = lambda x: unary("tanh", x), lambda x: mul(x, unary("logistic", x)), lambda x: mul(x, 0.3)
        return self.note(self.rng.choice(curves)(x), self.bounds[x] + 1, is_whole=False)

    def select(self, x):
        y, z = self.beside(x), self.like(x.shape, x.dtype)
        if self.rounded & {x, y}:
            return self.joined(where(self.beside(x, boolean), x, z), x, z)
        condition = self.note(binary(self.rng.choice(["lt", "le", "eq"]), boolean)(x, y), 1)
        return condition if self.rng.random() < 0.3 else self.joined(where(condition, x, z), x, z)

    def cast(self, x):
        dtype = self.rng.choice(self.types)
        return self.joined(g.cast(x, dtype), x) if dtype.is_float or x not in self.rounded else None

    def positions(self, x):
        def ramp():
            axis = self.axis(x)
            line = g.iota(
                x.shape[axis],
                self.rng.choice([s32, s64]),
                self.rng.randint(-1, 1),
                self.rng.choice([1, 1, -1, 2]),
            )
            line = g.cast(g.reshape(line, [n if a == axis else 1 for a, n in enumerate(x.shape)]), s64)
            return g.apply(lambda i, n: i + n, line, self.rng.choice([0, *self.lengths]))

        condition = binary(self.rng.choice(["lt", "le"]), boolean)(ramp(), ramp())
        return self.joined(where(condition, x, y := self.like(x.shape, x.dtype)), x, y)

    def reduce(self, x):
        axes = self.rng.sample(range(x.ndim), min(self.rng.randint(1, 2), x.ndim))
        if x.dtype in (boolean, s8, u8) or any(sizes.bounds(x.shape[axis])[0] < 1 for axis in axes):
            return None
        kinds = [rows.total, lambda x: expr.apply("row_max", x), *[rows.mean] * x.dtype.is_float]
        kind, count = self.rng.choice(kinds), _longest(math.prod(x.shape[axis] for axis in axes))
        reduced = g.reduce(kind, x, axes, keep=self.rng.random() < 0.7)
        return self.note(
            reduced, self.bounds[x] * (count if kind is rows.total else 1), x, is_whole=kind is not rows.mean
        )

    def norm(self, x):
        axis = self.axis(x)
        norms = [
            lambda: g.softmax(x, axis),
            lambda: spelled_softmax(x),
            lambda: g.layer_norm(x, [axis], None, None, 1.0),
        ]
        norms += [
            lambda: g.rms_norm(x, [axis], None, 1.0),
            *[lambda: spelled_layer_norm(x)] * (x not in self.rounded and x.dtype is f32),
        ]
        return self.note(self.rng.choice(norms)(), 20, is_whole=False) if x.dtype.is_float else None

    def line(self, x):
        axis = self.axis(x)
        if x in self.rounded or x.dtype not in (f32, s32) or sizes.bounds(x.shape[axis])[0] < 1:
            return None
        if self.rng.random() < 0.4:
            return self.note(Cumulative(axis, x.dtype)(x), self.bounds[x] * _longest(x.shape[axis]))
        self.pool.append(best := self.joined(TopK(axis, 1)(x), x))
        return self.note(
            self.rng.choice([Pick(1)(best), ArgExtreme(axis, "max")(x)]), _longest(x.shape[axis])
        )

    # Products

    def product(self, x, y):
        return self.note(g.matmul(x, y), self.bounds[x] * self.bounds[y] * _longest(x.shape[-1]), x, y)

    def matmul(self, x):
        if x.dtype not in (f32, bf16, f16):
            return None
        batch = [1 if self.rng.random() < 0.3 else size for size in x.shape[:-2]]
        y = self.like((*batch, self.rng.choice(self.lengths), x.shape[-1]), x.dtype)
        return self.product(x, self.joined(g.transpose(y), y))

    def linear(self, x):
        if x.dtype not in (f32, bf16, f16):
            return None
        for _ in range(self.rng.randint(1, 2)):
            width = self.rng.choice([3, 17, 70])
            if made := self.product(x, self.leaf((x.shape[-1], width), x.dtype, constant=1)):
                bias = self.leaf(self.rng.choice([(width,), (1, width)]), x.dtype, constant=0.8)
                biased = self.note(add(made, bias), self.bounds[made] + LARGEST_INPUT, made)
                self.pool.append(self.rng.choice([made, biased or made]))
        return self.pool[-1] if made else None

    def attention(self, x):
        if x.dtype not in (f32, bf16) or x.ndim < 2 or self.bounds[x] > 30:
            return None
        batch = [1 if self.rng.random() < 0.3 else size for size in x.shape[:-2]]
        keys = self.rng.choice([*self.lengths, x.shape[-2]])
        k, v = (self.like((*batch, keys, x.shape[-1]), x.dtype) for _ in range(2))
        scores = g.matmul(mul(x, 0.25), g.transpose(k), f32)
        shape = scores.shape
        causal = binary("le", boolean)(
            g.iota(keys), g.unsqueeze(g.iota(shape[-2], start=self.rng.choice([0, 1, keys - shape[-2]])), 1)
        )
        for _ in range(self.rng.randint(0, 3)):
            side = [1 if self.rng.random() < 0.4 else size for size in shape]
            fill = self.rng.choice([-math.inf, -1e30, -1.0])
            scores = self.rng.choice(
                [
                    lambda s, side, fill: mul(s, 0.5),
                    lambda s, side, fill: add(s, self.leaf(side, f32)),
                    lambda s, side, fill: mul(unary("tanh", s), 2.0),
                    lambda s, side, fill: where(causal, s, fill),
                    lambda s, side, fill: where(self.leaf(side, boolean), fill, s),
                ]
            )(scores, side, fill)
        weights = g.cast(g.softmax(scores, -1, zero_if_masked=True), x.dtype)
        return self.note(g.matmul(weights, v), self.bounds[v], is_whole=False)

    def image(self, x):
        if x.dtype is not f32 or x.ndim not in (3, 4) or sizes.is_symbolic(x.shape[1]):
            return None
        if any(sizes.bounds(size)[0] < 1 for size in x.shape):
            return None
        window = Window.of("test", x.shape[2:], 3, self.rng.randint(1, 2), padding=1)
        if self.rng.random() < 0.4:
            twice = tuple(2 * size for size in x.shape[2:])
            return self.rng.choice([Pool("max", window), Resample(twice, "nearest")])(x)
        weights = self.leaf((self.rng.choice([2, 17]), x.shape[1], *window.kernel), f32, constant=0.8)
        bound = self.bounds[x] * LARGEST_INPUT * x.shape[1] * window.taps
        return self.note(g.conv(x, weights, None, window), bound, x)
