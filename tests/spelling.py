"""Arithmetic on nodes a step at a time, as exporters spell it."""

from tilework import expr
from tilework.expr import rows
from tilework.graph import build as g
from tilework.layout import f32


def _node(x):
    return g.scalar(x, f32) if isinstance(x, float | int) else x


def binary(op, dtype=None):
    return lambda a, b: g.apply(lambda a, b: expr.apply(op, a, b), _node(a), _node(b), dtype=dtype)


def where(condition, a, b):
    return g.apply(expr.where, condition, _node(a), _node(b))


add, sub, mul, div, power = map(binary, ("add", "sub", "mul", "div", "pow"))


def unary(op, x):
    return g.apply(lambda x: expr.apply(op, x), x)


def spelled_layer_norm(x):
    deviation = sub(x, g.reduce(rows.mean, x, [-1]))
    return div(deviation, unary("sqrt", add(g.reduce(rows.mean, power(deviation, 2), [-1]), 1e-5)))


def spelled_softmax(x):
    weight = unary("exp", sub(x, g.reduce(lambda x: expr.apply("row_max", x), x, [-1])))
    return div(weight, g.reduce(rows.total, weight, [-1]))
