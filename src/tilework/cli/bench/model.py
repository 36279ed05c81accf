"""An ONNX file as a problem: `tilework bench model.onnx 1x16 8x128`."""

import importlib.util
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilework.cli import syntax
from tilework.cli.attributes import Attributes
from tilework.cli.cases import Case
from tilework.cli.contenders.runtimes import reference
from tilework.cli.problem import Problem
from tilework.cli.tensor import Array, Tensor
from tilework.cli.verify import Mismatch
from tilework.cli.words import BadInput
from tilework.errors import InvalidArguments, Unimplemented
from tilework.graph import work
from tilework.graph.nodes import Node, ancestry
from tilework.graph.passes import integers
from tilework.layout import sizes

_LENGTH = 128  # of any open size but the first, unless it is given
_TOKENS = 100  # few enough for any vocabulary
_ERRORS = {64: 1e-3, 32: 1e-3, 16: 5e-2}  # relative, in the L2 norm, by the narrowest type's bits
_CODE_ERROR = 0.3  # one code that rounds the other way changes many in the next layer


def _data(name: str, shape: Sequence[int], dtype: Any, random: np.random.Generator) -> Array:
    """Integers are told apart by their customary names."""
    if "mask" in name:
        return np.ones(shape, dtype)
    if np.dtype(dtype).kind not in "iub":
        return random.standard_normal(shape).astype(dtype)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(dtype, order="C")
    return random.integers(0, _TOKENS if name.endswith("input_ids") else 1, shape).astype(dtype)


def _open_sizes(session: Any) -> list[str]:
    shapes = ((each.name, enumerate(each.shape)) for each in session.get_inputs())
    return [
        *{
            n or f"{name}[{axis}]": None
            for name, shape in shapes
            for axis, n in shape
            if not isinstance(n, int)
        }
    ]


def _feed(session: Any, named: dict[str, int]) -> dict[str, Array]:
    from tilework.onnx.tensors import TYPE_NAMES

    types, random = {f"tensor({name})": dtype for dtype, name in TYPE_NAMES.items()}, np.random.default_rng(0)
    feed = {}
    for name, type, shape in session.get_inputs():
        shape = [n if isinstance(n, int) else named[n or f"{name}[{axis}]"] for axis, n in enumerate(shape)]
        feed[name] = _data(name, shape, types[type].numpy, random)
    return feed


class WholeModel(Problem):
    """Its rate counts products and convolutions, and its limit is for the type that most of them have."""

    streamed = "weights"

    def __init__(
        self, path: Path, session: Any, feed: dict[str, Array], expected: list[Array] | None
    ) -> None:
        self.path, self.feed, self.expected = path, feed, expected
        translation, values = session.translation(feed)
        nodes, by_type = translation.source.nodes, Counter[str]()
        with sizes.assuming({symbol: values[name] for name, symbol in translation.symbols.items()}):
            products = [node for node in nodes if not node.is_constant and work.operations(node)]
            for node in products:
                by_type[_beneath(node.inputs[0]).dtype.name] += sizes.example(work.operations(node))
        self._operations = by_type.total()
        stored = {
            x for node in products for x in ancestry(node.inputs[1:2], stop=lambda x: not x.is_constant)
        }
        nbytes = sum(x.size * x.dtype.itemsize for x in stored if x.is_constant and not x.inputs)
        types = {x.dtype for x in nodes if x.dtype.is_float or (x.dtype.bits == 8 and x.dtype.kind != "bool")}
        self._error = _ERRORS.get(min((dtype.bits for dtype in types), default=32), _CODE_ERROR)
        tensors = {
            "src": (0, max(by_type, key=by_type.__getitem__, default="f32")),
            "weights": (nbytes, "u8"),
            "dst": (0, "u8"),
        }
        super().__init__(
            {name: Tensor((n,), dtype, "a", "a") for name, (n, dtype) in tensors.items()}, Attributes()
        )

    @property
    def operations(self) -> int:
        return self._operations

    def verify(self, results: Sequence[Array]) -> None:
        for index, (found, wanted) in enumerate(zip(results, self.expected or (), strict=False)):
            if found.shape != wanted.shape:
                raise Mismatch(f"output {index} has the shape {found.shape}, not {wanted.shape}")
            found, wanted = (np.nan_to_num(a.astype(np.float64), posinf=0, neginf=0) for a in (found, wanted))
            error, norm = np.linalg.norm(found - wanted), np.linalg.norm(wanted)
            if not error <= self._error * norm:
                raise Mismatch(
                    f"output {index} is off by {error / norm if norm else math.inf:.2g} of ONNX Runtime's"
                )


def _beneath(x: Node) -> Node:
    """The codes of a dequantised tensor."""
    return coded.codes if (coded := integers.coded(x)) else x


def read_cases(arguments: Sequence[str]) -> list[Case]:
    """A file, and then for each case the sizes that its inputs leave open, in the order they first appear."""
    if not importlib.util.find_spec("onnx"):
        raise BadInput("timing a model needs the onnx package: pip install 'tilework[onnx]'")
    from tilework.onnx import InferenceSession

    path, cases = Path(arguments[0]), []
    try:
        session = InferenceSession(path)
        names, expect = _open_sizes(session), reference(path)
        for numbers in [*map(syntax.dims, arguments[1:])] or [(1, *[_LENGTH] * len(names))[: len(names)]]:
            if len(numbers) != len(names):
                raise InvalidArguments(
                    f"{path} leaves {len(names)} sizes open ({' x '.join(names)}), not {len(numbers)}"
                )
            feed = _feed(session, named := dict(zip(names, numbers, strict=True)))
            label = " ".join(f"{name}={size}" for name, size in named.items()) or path.name
            cases.append(Case(str(path), (), label, label, WholeModel(path, session, feed, expect(feed))))
    except (InvalidArguments, Unimplemented, OSError, MemoryError) as error:
        raise BadInput(str(error)) from None
    return cases
