"""An ONNX file as a problem: `tilework bench model.onnx 1x16 8x128`."""

import importlib.util
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilework.cli import syntax
from tilework.cli.bench.whole import WholeModel, Work
from tilework.cli.cases import Case
from tilework.cli.contenders.runtimes import reference
from tilework.cli.tensor import Array
from tilework.cli.words import BadInput
from tilework.errors import InvalidArguments, Unimplemented
from tilework.graph import flops
from tilework.graph.nodes import Node, ancestry
from tilework.graph.ops.quantized import Quantized
from tilework.graph.passes import integers
from tilework.layout import sizes

_LENGTH = 128  # of any open size but the first, unless it is given
_TOKENS = 100  # few enough for any vocabulary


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
    names = (n or f"{name}[{axis}]" for name, shape in shapes for axis, n in shape if not isinstance(n, int))
    return [*dict.fromkeys(names)]


def _feed(session: Any, named: dict[str, int]) -> dict[str, Array]:
    from tilework.onnx.tensors import TYPE_NAMES

    types, random = {f"tensor({name})": dtype for dtype, name in TYPE_NAMES.items()}, np.random.default_rng(0)
    feed = {}
    for name, type, shape in session.get_inputs():
        shape = [n if isinstance(n, int) else named[n or f"{name}[{axis}]"] for axis, n in enumerate(shape)]
        feed[name] = _data(name, shape, types[type].numpy, random)
    return feed


class OnnxFile(WholeModel):
    """Its rate counts products and convolutions, and its limit is for the type that most of them have."""

    def __init__(
        self, path: Path, session: Any, feed: dict[str, Array], expected: list[Array] | None
    ) -> None:
        self.path = path
        translation, values = session.translation(feed)
        nodes, by_type = translation.source.nodes, Counter[str]()
        with sizes.assuming({symbol: values[name] for name, symbol in translation.symbols.items()}):
            products = [node for node in nodes if not node.is_constant and flops.operations(node)]
            for node in products:
                by_type[_arithmetic(node)] += sizes.example(flops.operations(node))
        stored = {
            x for node in products for x in ancestry(node.inputs[1:2], stop=lambda x: not x.is_constant)
        }
        nbytes = sum(x.size * x.dtype.itemsize for x in stored if x.is_constant and not x.inputs)
        types = {x.dtype for x in nodes if x.dtype.is_float or (x.dtype.bits == 8 and x.dtype.kind != "bool")}
        dtype = max(by_type, key=by_type.__getitem__, default="f32")
        bits = min((each.bits for each in types), default=32)
        super().__init__(feed, expected or (), Work(by_type.total(), dtype, nbytes), bits)


def _arithmetic(product: Node) -> str:
    rounds_rows = isinstance(product.op, Quantized) and product.op.rounds_rows
    return "s8" if rounds_rows or integers.coded(product.inputs[0]) else product.inputs[0].dtype.name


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
            cases.append(Case(str(path), (), label, label, OnnxFile(path, session, feed, expect(feed))))
    except (InvalidArguments, Unimplemented, OSError, MemoryError) as error:
        raise BadInput(str(error)) from None
    return cases
