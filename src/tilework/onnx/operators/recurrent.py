"""RNN, GRU and LSTM."""

from collections.abc import Iterator, Sequence

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import Expr
from tilework.graph import build
from tilework.graph.nodes import Node, describe
from tilework.layout import sizes
from tilework.onnx.operators.elementwise import FORMULAS
from tilework.onnx.operators.registry import operator
from tilework.onnx.operators.site import Site, choose
from tilework.specs.rnn import DIRECTIONS, ONNX_ORDERS, RESULTS, Cell

_DIRECTIONS = {"forward": "left2right", "reverse": "right2left", "bidirectional": "concat"}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_FORMULAS = FORMULAS | {
    "Affine": lambda x, *, alpha, beta: x * alpha + beta,
    "ScaledTanh": lambda x, *, alpha, beta: expr.apply("tanh", x * beta) * alpha,
}
_DEFAULTS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
    **{name: {"alpha": 1} for name in ("Elu", "ThresholdedRelu")},
    "Affine": {"alpha": 1, "beta": 0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ScaledTanh": {"alpha": 1, "beta": 1},
}


def _functions(
    names: Sequence[str], count: int, clip: float | None, **numbers: Iterator[float]
) -> list[Expr]:
    """Each takes the next alpha and beta if it has any. `clip` bounds the gates, not an LSTM's memory."""
    x, spelled, functions = expr.operand(0), {name.lower(): name for name in _DEFAULTS}, list[Expr]()
    for name in (spelled.get(each.lower(), each) for each in names):
        given = {
            key: next(numbers[key], value) for key, value in choose("activation", name, _DEFAULTS).items()
        }
        is_bounded = clip is not None and len(functions) % count < 2
        functions.append(
            _FORMULAS[name](expr.ELTWISE["clip"](x, -clip, clip) if clip and is_bounded else x, **given)
        )
    return functions


def _cleared_where_empty(state: Node | None, lengths: Node | None) -> Node | None:
    """The standard leaves open how a sequence of no steps ends. In ONNX Runtime it ends in zeros."""
    if not (state and lengths and lengths.shape == state.shape[2:3]):
        return state
    column = build.reshape(lengths, (*lengths.shape, 1))
    return build.apply(lambda x, length: expr.where(length > 0, x, 0), state, column, dtype=state.dtype)


@operator(*ONNX_ORDERS)
def layer(
    at: Site,
    x: Node,
    w: Node,
    r: Node,
    b: Node | None = None,
    lengths: Node | None = None,
    initial_h: Node | None = None,
    initial_c: Node | None = None,
    peepholes: Node | None = None,
    *,
    direction: str,
    hidden_size: int = 0,
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> list[Node]:
    name, direction = at.instruction.operator, choose("direction", direction, _DIRECTIONS)
    if x.ndim != 3 or r.ndim != 3:
        raise InvalidArguments(
            f"X and R must have three axes, got {describe(x.shape)} and {describe(r.shape)}"
        )
    if layout:
        x, initial_h, initial_c = (t and build.transpose(t, 0, 1) for t in (x, initial_h, initial_c))  # type: ignore[assignment]
    (steps, batch, inputs), width = x.shape, sizes.pinned(r.shape[-1])
    ways, gates, count = len(DIRECTIONS[direction]), len(ONNX_ORDERS[name]), len(_USUAL[name])

    def stacked(label: str, given: Node | None, shape: tuple[int, ...], *axes: int) -> Node | None:
        if given and given.shape != (ways, *shape):
            raise InvalidArguments(
                f"{label} must have the shape {describe((ways, *shape))}, got {describe(given.shape)}"
            )
        return given and build.reshape(given, (1, ways, *(axes or shape)))

    matrices = {
        role: stacked(label, given, (gates * width, depth), gates, width, depth)
        for role, label, given, depth in (("weights", "W", w, inputs), ("weights_iter", "R", r, width))
    }
    biases = stacked("B", b, (2 * gates * width,), 2 * gates, width)
    stacks = {role: matrix and build.moveaxis(matrix, 4, 2) for role, matrix in matrices.items()}
    stacks |= zip(("bias", "bias_iter"), build.split(biases, 2, [gates] * 2) if biases else (), strict=False)
    stacks["weights_peephole"] = stacked("P", peepholes, (3 * width,), 3, width)
    for role, state in (("src_iter", initial_h), ("src_iter_c", initial_c)):
        stacks[role] = _cleared_where_empty(stacked("a state", state, (batch, width)), lengths)

    names = activations or _USUAL[name] * ways
    if len(names) < count * ways:
        raise InvalidArguments(f"expected {count * ways} activations, got {[*names]}")
    functions = _functions(names, count, clip, alpha=iter(activation_alpha), beta=iter(activation_beta))
    plain = Cell(
        "lbr_gru" if linear_before_reset else name.lower(),
        ONNX_ORDERS[name],
        couples_gates=bool(input_forget),
    )
    cells = [plain._replace(functions=tuple(functions[way * count :][:count])) for way in range(ways)]
    shared, results = {"src": x, "lengths": lengths}, RESULTS[: 2 + plain.is_lstm]
    if cells[0] == cells[-1]:
        y, *finals = build.recurrent(cells[0], direction, shared | stacks, results)
    else:
        halves = [{role: t and build.narrow(t, 1, way, 1) for role, t in stacks.items()} for way in (0, 1)]
        pairs = (
            build.recurrent(cells[way], one_way, shared | halves[way], results)
            for way, one_way in enumerate(("left2right", "right2left"))
        )
        y, *finals = (
            build.concat(pair, 1 if index else 2) for index, pair in enumerate(zip(*pairs, strict=True))
        )
    y, finals = build.reshape(y, (steps, batch, ways, width)), [build.select(t, 0, 0) for t in finals]
    return [build.transpose(t, 0, 1) for t in (y, *finals)] if layout else [build.transpose(y, 1, 2), *finals]
