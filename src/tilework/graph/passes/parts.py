"""Takes formulas apart, so that a pattern is found however a front end has grouped its steps."""

from collections.abc import Callable, Iterable, Sequence

from tilework import expr
from tilework.expr import Expr
from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.graph.ops.formula import IDENTITY, Formula
from tilework.graph.ops.views import beneath_rearrangements
from tilework.layout import DataType, bf16, boolean, f16, f32, f64, s32, s64

FLOATS = (f32, bf16, f16)
TRUTHS = ("lt", "le", "eq", "ne", "and", "or", "xor", "not", "isnan", "isinf")


def computed(formula: Expr, inputs: Sequence[Node], dtype: DataType, is_integer: bool = False) -> Node:
    """An elementwise formula as a node, which reads only those of `inputs` that it needs."""
    used = [int(part.value) for part in expr.walk(formula) if part.op == "operand"]
    if not used:
        source = build.with_rank(build.scalar(0, dtype), inputs[0].ndim)
        return Formula(formula, dtype, is_integer)(source)
    leaves = {expr.operand(old): expr.operand(new) for new, old in enumerate(used)}
    return Formula(expr.rewrite(formula, leaves), dtype, is_integer)(*(inputs[index] for index in used))


def operation(node: Node) -> tuple[str, list[Node]]:
    """The last step of an elementwise formula, and its arguments. A cast is "operand"; other nodes are ""."""
    op = node.op
    if not isinstance(op, Formula) or op.axes is not None or op.formula.op == "constant":
        return "", []
    types = {node.dtype, *(x.dtype for x in node.inputs)}
    is_one_step = not any(part.args for part in op.formula.args)
    if f64 in types or (op.is_integer and not is_one_step and not types <= {s32, s64, boolean}):
        return "", []
    number = (s64 if s64 in types else s32) if op.is_integer else f32

    def argument(part: Expr) -> Node:
        if part.op == "operand":
            return node.inputs[int(part.value)]
        if part.op == "constant" and (not op.is_integer or abs(part.value) < 2**31):
            return build.with_rank(build.scalar(part.value, number), node.ndim)
        return computed(part, node.inputs, boolean if part.op in TRUTHS else number, op.is_integer)

    return op.formula.op, [*map(argument, op.formula.args or [op.formula])]


def is_float_cast(node: Node) -> bool:
    is_copy = isinstance(node.op, Formula) and node.op.formula is IDENTITY and len(node.inputs) == 1
    return is_copy and node.dtype in FLOATS and node.inputs[0].dtype in FLOATS


def is_rounding(node: Node) -> bool:
    """Whether it casts floats to 16 bits."""
    return is_float_cast(node) and node.dtype.bits == 16


def widened(readers: Iterable[Node]) -> list[Node]:
    """The casts to 16 bits that are read back into another float type: the rounding is their purpose."""
    sources = ((beneath_rearrangements(x), node.dtype) for node in readers for x in node.inputs)
    return [x for x, dtype in sources if is_rounding(x) and dtype in FLOATS and dtype is not x.dtype]


def rewritten(formula: Expr, *rules: Callable[[Expr], Expr | None]) -> Expr:
    """From the leaves up, with each part replaced as the first rule that applies to it says."""

    def visit(part: Expr, args: list[Expr]) -> Expr:
        part = Expr(part.op, tuple(args), part.value)
        return next((new for rule in rules if (new := rule(part)) is not None), part)

    return expr.fold(formula, visit, {})
