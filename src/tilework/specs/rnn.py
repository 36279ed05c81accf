"""Recurrent networks, in oneDNN's terms: time T, batch N, layers L, directions D, gates G, hidden units H."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from tilework import expr
from tilework.expr import Expr
from tilework.layout import RUNTIME, MemoryDesc, s32, s64, u8
from tilework.specs.attr import Attr
from tilework.specs.spec import Arrays, Spec, Usage, argument_table, gradients_of

# A letter for each gate, in oneDNN's order. z is a GRU's update gate, and g and n are the candidates.
GATES = {"rnn": "n", "lstm": "ifgo", **dict.fromkeys(("gru", "lbr_gru", "augru", "lbr_augru"), "zrn")}
DIRECTIONS = {"left2right": (False,), "right2left": (True,), "concat": (False, True), "sum": (False, True)}
ACTIVATIONS = ("tanh", "relu", "logistic")

MATRICES = ("weights", "weights_iter", "weights_projection")
PARAMETERS = (*MATRICES, "weights_peephole", "bias", "bias_iter")
DIFFERENTIABLE = ("src", "src_iter", "src_iter_c", "attention", *PARAMETERS)
RESULTS = ("dst", "dst_iter", "dst_iter_c")

MAX_LAYERS = 1024  # each is planned as steps of its own
WORKSPACE_UNIT = 16  # elements: a cache line of f32, and whole vectors on every target


class Cell(NamedTuple):
    algorithm: str
    order: str = ""  # of the gates in the weights, if it is not oneDNN's
    activation: str = "tanh"  # of a plain RNN
    alpha: float = 0  # the slope of its "relu" below zero
    # ONNX's variations, which have no backward pass.
    functions: tuple[Expr, ...] = ()
    couples_gates: bool = False  # whether an LSTM forgets exactly as much as it admits

    @property
    def gates(self) -> str:
        return self.order or GATES[self.algorithm]

    @property
    def is_lstm(self) -> bool:
        return self.algorithm == "lstm"

    @property
    def is_linear_before_reset(self) -> bool:
        return self.algorithm.startswith("lbr")

    @property
    def activations(self) -> tuple[Expr, ...]:
        """A plain RNN's one; or those of the gates, of the candidate, and of an LSTM's output."""
        if self.functions:
            return self.functions
        names = [self.activation] if self.algorithm == "rnn" else ["logistic", "tanh", "tanh"]
        return tuple(expr.ELTWISE[name](expr.operand(0), self.alpha, 0) for name in names)

    def __str__(self) -> str:
        return ":".join([self.algorithm, self.activation if self.algorithm == "rnn" else self.gates])


PYTORCH_CELLS = {
    "lstm": Cell("lstm"),
    "gru": Cell("lbr_gru", "rzn"),
    **{f"rnn_{name}": Cell("rnn", activation=name) for name in ("tanh", "relu")},
}
ONNX_ORDERS = {"RNN": "n", "GRU": "zrn", "LSTM": "iofg"}
# The parameters that PyTorch lists for each layer and direction, by their number.
PYTORCH_ROLES = {
    2 + len(biases) + len(projection): ("weights", "weights_iter", *biases, *projection)
    for biases in ((), ("bias", "bias_iter"))
    for projection in ((), ("weights_projection",))
}


class Channels(NamedTuple):
    input: int
    hidden: int
    state: int  # fewer than `hidden` after a projection
    initial: int  # of the first state, which may differ in a sequence of one step


def part_name(role: str, layer: int, way: int) -> str:
    """Of a parameter that is given for one layer and direction, without those two axes."""
    return f"{role}_l{layer}{'_reverse' * way}"


def role_of(name: str) -> str:
    return name.partition("_l")[0]


def _is_absent(desc: object) -> bool:
    return desc is None or (isinstance(desc, MemoryDesc) and desc == MemoryDesc())


def has_gates(role: str) -> bool:
    return not role.endswith("projection")


class RnnSpec(Spec):
    """dst [T, N, C] from src [T, N, C], weights [L, D, C, G, H] and weights_iter [L, D, C, G, H].

    The parameters may also come in parts, as PyTorch keeps them. With `joins`, each layer reads both
    directions of the one before; otherwise the directions are two separate stacks.
    """

    kind = "rnn"
    table = argument_table([*DIFFERENTIABLE, "lengths"], [*RESULTS, "workspace"])
    takes_scales, takes_zero_points = frozenset({"src", *MATRICES}), frozenset({"src"})
    required: ClassVar[tuple[str, ...]] = ("src", "dst")

    def __init__(
        self,
        attr: Attr | None,
        cell: Cell,
        direction: str,
        joins: bool = False,
        **descs: MemoryDesc | None,
    ) -> None:
        self.choice("algorithm", cell.algorithm, GATES)
        self.choice("activation", cell.activation, ACTIVATIONS)
        self.cell = cell._replace(alpha=self.real("alpha", cell.alpha))
        self.direction, self.joins = self.choice("direction", direction, DIRECTIONS), bool(joins)
        given = {name: desc for name, desc in descs.items() if not _is_absent(desc)}
        super().__init__(attr, **(dict.fromkeys(self.required) | given))

    def usage(self, name: str) -> Usage:
        return self.table.get(role_of(name), "input") if name in self.descs else "unused"

    @property
    def ways(self) -> tuple[bool, ...]:
        """For each direction, whether it runs from the end of the sequence."""
        return DIRECTIONS[self.direction]

    @property
    def layers(self) -> int:
        if "weights" in self.descs:
            return self["weights"].shape[0]
        return next(layer for layer in itertools.count() if not self.part("weights", layer, 0))

    @property
    def cells(self) -> Iterator[tuple[int, int]]:
        return itertools.product(range(self.layers), range(len(self.ways)))

    def part(self, role: str, layer: int, way: int) -> tuple[str, tuple[int, ...]] | None:
        """The argument that holds what belongs to one layer and direction, and the index into it."""
        if role in self.descs:
            return role, (layer, way)
        return (name, ()) if (name := part_name(role, layer, way)) in self.descs else None

    def has(self, role: str) -> bool:
        return self.part(role, 0, 0) is not None

    def _first_shape(self, role: str, ndim: int) -> tuple[int, ...]:
        name, index = self.part(role, 0, 0) or self.fail(f"{role} is missing")
        if self[name].ndim != len(index) + ndim:
            self.fail(f"{name} must have {len(index) + ndim} axes, got {self[name]}")
        return self[name].shape[len(index) :]

    def channels(self, layer: int = 0) -> Channels:
        initial, _, hidden = self._first_shape("weights_iter", 3)
        state = self._first_shape("weights_projection", 2)[1] if self.has("weights_projection") else hidden
        below = state * len(self.ways) if self.joins else state
        return Channels(below if layer else self["src"].shape[2], hidden, state, initial)

    def _parameter_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        (inputs, hidden, state, initial), gates = self.channels(layer), len(self.cell.gates)
        has_fourth = self.cell.is_linear_before_reset and not self.has("bias_iter")
        return {
            "weights": (inputs, gates, hidden),
            "weights_iter": (initial, gates, hidden),
            "weights_projection": (hidden, state),
            "weights_peephole": (3, hidden),
            "bias": (gates + has_fourth, hidden),
            "bias_iter": (gates, hidden),
        }

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the arguments other than the parameters."""
        (steps, batch, inputs), (_, hidden, state, initial) = self["src"].shape, self.channels()
        stack = self.layers, len(self.ways), batch
        return {
            "src": (steps, batch, inputs),
            "src_iter": (*stack, initial),
            "src_iter_c": (*stack, hidden),
            "attention": (steps, batch, 1),
            "lengths": (batch,),
            "dst": (steps, batch, state * (2 if self.direction == "concat" else 1)),
            "dst_iter": (*stack, state),
            "dst_iter_c": (*stack, hidden),
        }

    def kept(self, layer: int) -> dict[str, tuple[int, ...]]:
        """What each direction of a layer leaves in the workspace."""
        (steps, batch, _), (_, hidden, state, initial) = self["src"].shape, self.channels()
        cell, shapes = self.cell, dict[str, tuple[int, ...]](h=(steps + 1, batch, max(state, initial)))
        shapes["gates"] = steps, batch, len(cell.gates) + cell.is_linear_before_reset, hidden
        if cell.is_lstm:
            shapes["c"] = steps + 1, batch, hidden
        if self.has("weights_projection") or cell.algorithm in ("gru", "augru"):
            shapes["inner"] = steps, batch, hidden  # what a step's second product multiplies
        if layer + 1 < self.layers:
            shapes["out"] = steps, batch, state
        return shapes

    @property
    def workspace_desc(self) -> MemoryDesc:
        """It has room for everything in f32, so that its size depends on no target."""
        shapes = (shape for layer in range(self.layers) for shape in self.kept(layer).values())
        return MemoryDesc((len(self.ways) * sum(map(kept_bytes, shapes)),), u8)

    def for_training(self) -> RnnSpec:
        self.validate()
        if self.is_runtime:
            self.fail("training needs known sizes, which set that of the workspace")
        return self.replace(workspace=self.workspace_desc)

    def validate(self) -> None:
        self.check_no_post_ops()
        if self["src"].ndim != 3:
            self.fail(f"src must be [time, batch, channels], got {self['src']}")
        self._first_shape("weights", 3)
        self._check_cell()
        for name, desc in self.descs.items():
            if RUNTIME in desc.shape and name not in self.shapes:
                self.fail(f"{name} cannot leave a size open, got {desc}")
        for name, shape in self.shapes.items():
            self.check_shape(name, shape)
            self.check_shape(f"diff_{name}", shape)
        if "lengths" in self.descs and self["lengths"].dtype not in (s32, s64):
            self.fail(f"lengths must be s32 or s64, got {self['lengths']}")
        if "workspace" in self.descs and self["workspace"] != self.workspace_desc:
            self.fail(f"the workspace must be {self.workspace_desc}, got {self['workspace']}")
        self._check_parameters()
        super().validate()

    def _check_cell(self) -> None:
        cell, (_, hidden, state, initial) = self.cell, self.channels()
        if min(self.layers, hidden, state) < 1 or RUNTIME in self.channels():
            self.fail(f"there must be a layer, and known channels, got {self.layers} and {self.channels()}")
        if self.layers > MAX_LAYERS:
            self.fail(f"there may be at most {MAX_LAYERS} layers, got {self.layers}")
        for role in ("src_iter_c", "dst_iter_c", "weights_peephole", "weights_projection"):
            if (self.has(role) or self.has(f"diff_{role}")) and not cell.is_lstm:
                self.fail(f"only an LSTM takes {role}, and the algorithm is {cell.algorithm!r}")
        if self.has("attention") != cell.algorithm.endswith("augru"):
            self.fail(f"attention goes with the AUGRU algorithms, and the algorithm is {cell.algorithm!r}")
        is_one_step = cell.algorithm in ("rnn", "lstm") and not self.has("lengths")
        if initial != state and not (is_one_step and self["src"].shape[0] == 1):
            self.fail(f"weights_iter reads {initial} channels, but the state has {state}")

    def _check_parameters(self) -> None:
        known = {*self.table, *self.quantization_arguments}
        for layer, way in self.cells:
            for parameter, shape in self._parameter_shapes(layer).items():
                for role in filter(self.has, (parameter, f"diff_{parameter}")):
                    if not (part := self.part(role, layer, way)):
                        self.fail(f"{part_name(role, layer, way)} is missing")
                    name, index = part
                    self.check_shape(name, (self.layers, len(self.ways))[: len(index)] + shape)
                    known |= {name} if role in self.table else set()
        if unknown := [name for name in self.descs if name not in known]:
            self.fail(f"there is no argument {unknown[0]!r}")

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        from tilework.specs.rnn_reference import Network  # late, since only checks need it

        return Network(self, arrays).outputs()

    def reference(self, arrays: Arrays) -> NDArray[Any]:
        return self.references(arrays)["dst"]


class RnnBackwardSpec(RnnSpec):
    """Any gradients of the forward's inputs, from those inputs, its workspace and its results' gradients."""

    table = argument_table(
        [*DIFFERENTIABLE, "lengths", "workspace", *gradients_of(RESULTS)], gradients_of(DIFFERENTIABLE)
    )
    required = ("src", "workspace")
    chooses_layouts = frozenset((*MATRICES, *gradients_of(MATRICES)))

    @classmethod
    def after(cls, forward: RnnSpec, attr: Attr | None, **descs: MemoryDesc | None) -> RnnBackwardSpec:
        """What `descs` leave out of the forward's inputs is as it was there."""
        taken = {name: desc for name, desc in forward.descs.items() if name not in RESULTS}
        for name in descs:
            if name not in cls.table:
                forward.fail(f"the backward pass has no argument {name!r}")
        spec = cls(attr, forward.cell, forward.direction, forward.joins, **(taken | descs))
        for name in {*taken, *(name for name in spec.descs if not name.startswith("diff_"))}:
            now, before = (each.get(name, MemoryDesc()) for each in (spec.descs, taken))
            if (now.shape, now.dtype) != (before.shape, before.dtype):
                spec.fail(f"{name} is {now}, but in the forward pass it is {before}")
        return spec

    def validate(self) -> None:
        super().validate()
        if self.cell.functions or self.cell.couples_gates or self.cell.alpha < 0:
            self.fail("there is no backward pass for a negative alpha, or for ONNX's variations of a cell")
        if not self.outputs:
            self.fail("the backward pass has no output: describe the gradients that are wanted")
        for role in ("attention", *PARAMETERS):
            if self.has(f"diff_{role}") and not self.has(role):
                self.fail(f"diff_{role} is asked for, but the forward pass has no {role}")


def kept_bytes(shape: tuple[int, ...]) -> int:
    return 4 * math.prod(shape[:-1]) * (shape[-1] + -shape[-1] % WORKSPACE_UNIT)
