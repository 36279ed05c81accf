"""What each operation of `expr` means on a GPU.

A formula arrives as a constant: a tuple with `op, a, b, c` for each node, whose arguments are the numbers of
earlier nodes. The loop over them unrolls while Triton compiles.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilework.gpu.kernels.views import load, store

EXACT = frozenset(
    {"add", "sub", "mul", "multiply_add", "neg", "abs", "sign", "max", "min", "where", "isnan"}
    | {"lt", "le", "eq", "ne", "and", "or", "xor", "not"}
)
REAL = EXACT | frozenset(
    {"div", "floor_div", "mod", "fmod", "round", "trunc", "floor", "ceil", "isinf", "sqrt", "rsqrt", "pow"}
    | {"exp", "expm1", "log", "log1p", "logistic", "softplus", "erf", "normal_cdf"}
    | {
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "atan2",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
    }
)


@triton.jit
def _floored_remainder(a, b):
    rest = libdevice.fmod(a, b)
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def _function(OP: tl.constexpr, a, b):
    """The operations of `REAL` alone. libdevice is used where Triton's own function is an approximation."""
    if OP == "div":
        y = tl.div_rn(a, b)
    elif OP == "floor_div":
        floored = libdevice.rint(tl.div_rn(a - _floored_remainder(a, b), b))
        y = tl.where((b == 0) | (tl.abs(b) == float("inf")), tl.floor(tl.div_rn(a, b)), floored)
    elif OP == "mod":
        y = _floored_remainder(a, b)
    elif OP == "fmod":
        y = libdevice.fmod(a, b)
    elif OP == "round":
        y = libdevice.rint(a)
    elif OP == "trunc":
        y = libdevice.trunc(a)
    elif OP == "floor":
        y = tl.floor(a)
    elif OP == "ceil":
        y = tl.ceil(a)
    elif OP == "isinf":
        y = tl.abs(a) == float("inf")
    elif OP == "sqrt":
        y = tl.sqrt_rn(a)
    elif OP == "rsqrt":
        y = libdevice.rsqrt(a)
    elif OP == "pow":
        y = libdevice.pow(a, b)
    elif OP == "exp":
        y = libdevice.exp(a)
    elif OP == "expm1":
        y = libdevice.expm1(a)
    elif OP == "log":
        y = libdevice.log(a)
    elif OP == "log1p":
        y = libdevice.log1p(a)
    elif OP == "logistic":
        y = 1 / (1 + libdevice.exp(-a))
    elif OP == "softplus":
        y = tl.maximum(a, 0.0) + libdevice.log1p(libdevice.exp(-tl.abs(a)))
    elif OP == "erf":
        y = tl.erf(a)
    elif OP == "normal_cdf":
        y = 0.5 + 0.5 * tl.erf(a * 0.7071067811865476)
    elif OP == "sin":
        y = libdevice.sin(a)
    elif OP == "cos":
        y = libdevice.cos(a)
    elif OP == "tan":
        y = libdevice.tan(a)
    elif OP == "asin":
        y = libdevice.asin(a)
    elif OP == "acos":
        y = libdevice.acos(a)
    elif OP == "atan":
        y = libdevice.atan(a)
    elif OP == "atan2":
        y = libdevice.atan2(a, b)
    elif OP == "sinh":
        y = libdevice.sinh(a)
    elif OP == "cosh":
        y = libdevice.cosh(a)
    elif OP == "tanh":
        y = libdevice.tanh(a)
    elif OP == "asinh":
        y = libdevice.asinh(a)
    elif OP == "acosh":
        y = libdevice.acosh(a)
    else:
        tl.static_assert(OP == "atanh")
        y = libdevice.atanh(a)
    return y


@triton.jit
def _apply(OP: tl.constexpr, a, b, c):
    """Truth counts as 1 or 0, and a number is true unless it is zero."""
    if OP == "add":
        y = a + b
    elif OP == "sub":
        y = a - b
    elif OP == "mul":
        y = a * b
    elif OP == "multiply_add" and a.dtype.is_floating():
        y = tl.fma(a, b, c)
    elif OP == "multiply_add":
        y = a * b + c
    elif OP == "neg":
        y = a * -1  # older Tritons negate by subtracting from zero, which loses the sign of a zero
    elif OP == "abs":
        y = tl.abs(a)
    elif OP == "sign":
        y = tl.where(a > 0, 1, tl.where(a < 0, -1, a))
    elif OP == "max":
        y = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif OP == "min":
        y = tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif OP == "where":
        y = tl.where(a != 0, b, c)
    elif OP == "isnan":
        y = a != a
    elif OP == "lt":
        y = a < b
    elif OP == "le":
        y = a <= b
    elif OP == "eq":
        y = a == b
    elif OP == "ne":
        y = a != b
    elif OP == "and":
        y = (a != 0) & (b != 0)
    elif OP == "or":
        y = (a != 0) | (b != 0)
    elif OP == "xor":
        y = (a != 0) != (b != 0)
    elif OP == "not":
        y = a == 0
    else:
        y = _function(OP, a, b)
    return y.to(a.dtype)


@triton.jit
def _constant(BITS: tl.constexpr, TYPE: tl.constexpr):
    """A float is given by its bits, since NaN and -0.0 would confuse the keys of Triton's caches."""
    return tl.full((), BITS, tl.int32 if TYPE.is_floating() else TYPE).to(TYPE, bitcast=True)


@triton.jit
def _node(
    OP: tl.constexpr, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, nodes, operands, TYPE: tl.constexpr
):
    if OP == "operand":
        value = operands[A].to(TYPE)
    elif OP == "constant":
        value = _constant(A, TYPE)
    else:
        value = _apply(OP, nodes[A], nodes[B], nodes[C])
    return value


@triton.jit
def evaluate(FORMULA: tl.constexpr, operands, TYPE: tl.constexpr):
    nodes = ()
    for at in tl.static_range(0, len(FORMULA), 4):
        nodes = nodes + (
            _node(FORMULA[at], FORMULA[at + 1], FORMULA[at + 2], FORMULA[at + 3], nodes, operands, TYPE),
        )
    return nodes[len(nodes) - 1]


@triton.jit
def load_all(views, index, limits):
    tiles = ()
    for number in tl.static_range(len(views)):
        tiles = tiles + (load(views[number], index, limits),)
    return tiles


@triton.jit
def finish(total, dst, operands, index, limits, EPILOGUE: tl.constexpr):
    """Stores a formula of a tile of totals and of further operands. Without one, the totals stay exact."""
    if EPILOGUE is not None:
        total = evaluate(EPILOGUE, (total,) + load_all(operands, index, limits), tl.float32)
    store(dst, index, limits, total)
