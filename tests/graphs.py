"""Builds a graph from a function of nodes, runs it, and compares it with its unfused meaning."""

import numpy as np

from tilework.graph import build, reference
from tilework.graph.function import Function
from tilework.graph.nodes import Graph
from tilework.graph.ops.leaves import Input, Stored
from tilework.graph.ops.views import View
from tilework.layout import data_type, sizes


def random(*shape, dtype="f32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(data_type(dtype).numpy)


def weights(*shape, dtype="f32", seed=0):
    return build.constant((random(*shape, seed=seed) / shape[-1] ** 0.5).astype(data_type(dtype).numpy))


class Model:
    """`function` of inputs whose `shapes` hold numbers and names."""

    def __init__(self, function, *shapes, dtypes=None):
        dtypes = [data_type(dtype) for dtype in dtypes or ["f32"] * len(shapes)]

        def make(names):
            inputs = [
                build.input(f"x{index}", [names.get(size, size) for size in shape], dtype)
                for index, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
            ]
            result = function(*inputs)
            if isinstance(result, dict):
                return Graph(inputs, **result)
            return Graph(inputs, result if isinstance(result, list | tuple) else [result])

        self.shapes, self.function = shapes, Function("model", make)

    def _sizes(self, arrays):
        return {
            name: size
            for shape, array in zip(self.shapes, arrays, strict=True)
            for name, size in zip(shape, array.shape, strict=True)
            if isinstance(name, str)
        }

    def __call__(self, *arrays, timings=None):
        return self.function(arrays, self._sizes(arrays), timings)

    def check(self, *arrays, tolerance=2e-6):
        """Runs it, and asserts that the relative error of each output is within the tolerance."""
        values = self._sizes(arrays)
        self.translation = translation = self.function.translation(values)
        with sizes.assuming({symbol: values[name] for name, symbol in translation.symbols.items()}):
            source = translation.source
            expected = reference.evaluate(source.results, dict(zip(source.inputs, arrays, strict=True)))
        outputs = self(*arrays)
        updated = [arrays[source.inputs.index(target)] for target, _ in source.updates]
        for found, wanted, node in zip([*outputs, *updated], expected, source.results, strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, node.dtype.numpy)
            if not node.dtype.is_float:
                np.testing.assert_array_equal(found, wanted)
                continue
            found, finite = found.astype(np.float64), np.isfinite(wanted)
            np.testing.assert_array_equal(found[~finite], wanted[~finite])
            error = np.linalg.norm(found[finite] - wanted[finite])
            assert error <= tolerance * np.linalg.norm(wanted[finite])
        return outputs

    @property
    def operations(self):
        """The nodes that compute something in the graph that was last checked."""
        nodes = self.translation.graph.nodes
        return [n for n in nodes if not n.is_constant and not isinstance(n.op, View | Input | Stored)]

    @property
    def executable(self):
        return self.translation.lowerings[0].executable

    @property
    def kernels(self):
        return [item.step.program.kernel.name.split("_")[0] for item in self.executable.work]
