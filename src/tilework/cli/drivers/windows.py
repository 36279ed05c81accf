"""`pool`, `resampling` and `lrn`, written as `ic64ih56oh28kh3sh2ph1`, `ic64ih7oh14` and `ic96ih55ls5`."""

from collections.abc import Iterator, Mapping
from ctypes import c_float, c_int64
from functools import partial
from typing import Annotated, Any

import numpy as np

import tilework as tw
from tilework.cli import syntax
from tilework.cli.attributes import Attributes, PostOps
from tilework.cli.backward import DataDirection
from tilework.cli.contenders.dnnl import Dnnl, c_dims
from tilework.cli.contenders.ort import Graph
from tilework.cli.drivers.gradients import Differentiable, Gradient, Parameters
from tilework.cli.drivers.images import Geometry, by_axis, image_shape, spatial_keys
from tilework.cli.drivers.streaming import AROUND_ZERO
from tilework.cli.problem import Arrays, Problem
from tilework.cli.syntax import Integer, Tag, Type, Types
from tilework.cli.tensor import Array, Tensor, row_major
from tilework.cli.values import SmallIntegers, Values
from tilework.errors import InvalidArguments, Unimplemented

_POOLINGS = {"max": "max", "avg_np": "avg_exclude_padding", "avg_p": "avg_include_padding"}
_POOLINGS |= {f"pooling_{name}": name for name in _POOLINGS.values()}

PoolAlgorithm = Annotated[str, syntax.one_of_any_case(*_POOLINGS)]
ResamplingAlgorithm = Annotated[str, syntax.one_of_any_case("nearest", "linear", "cubic")]
LrnAlgorithm = Annotated[str, syntax.one_of_any_case("across", "within")]


class _OnImages(Differentiable):
    @property
    def image(self) -> tuple[int, ...]:
        return self.tensors["dst"].shape[2:]

    @property
    def grain(self) -> dict[str, int]:
        return self.tensors["dst"].whole(*range(2, 2 + len(self.image)))


def _images(
    size: Mapping[str, int],
    mb: int,
    sizes: tuple[tuple[int, ...], tuple[int, ...]],
    dtypes: tuple[str, ...],
    tag: str,
    values: Values = AROUND_ZERO,
) -> dict[str, Tensor]:
    if "ic" not in size or not sizes[0]:
        raise InvalidArguments("ic and an input size are required, as in ic64ih56")
    leading, axes = (mb or size.get("mb", 2), size["ic"]), row_major(2 + len(sizes[0]))
    return {
        "src": Tensor((*leading, *sizes[0]), dtypes[0], tag, axes[:2] + axes[2:].upper(), values),
        "dst": Tensor((*leading, *sizes[1]), dtypes[-1], tag, axes),
    }


class Pooling(_OnImages):
    primitive, onednn_kind = tw.primitives.Pooling, "pooling"
    geometry: Geometry

    @property
    def _is_max(self) -> bool:
        return bool(self.parameters["algorithm"] == "max")

    @property
    def _counts_padding(self) -> bool:
        return bool(self.parameters["algorithm"] == "avg_include_padding")

    @property
    def rounding(self) -> tuple[float, float]:
        return 0 if self._is_max else 1e-7, 0

    def array_function(self, arrays: Arrays) -> partial[Array]:
        mean = partial(tw.avg_pool, count_include_pad=self._counts_padding)
        return partial(
            tw.max_pool if self._is_max else mean,
            arrays["src"],
            self.parameters["kernel"],
            **self.geometry.keywords,
        )

    def onednn_parameters(self, dnnl: Dnnl) -> Parameters:
        kernel, stride, dilation, before, after = zip(*self.geometry.slides, strict=True)
        window = map(c_dims, (stride, kernel, [d - 1 for d in dilation], before, after))
        return [dnnl.algorithms[f"pooling_{self.parameters['algorithm']}"]], [*window]

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        self.require_one_type()
        src, (kernel, stride, dilation, before, _) = tensors["src"], zip(*self.geometry.slides, strict=True)
        for slide, size, outputs in zip(self.geometry.slides, src.shape[2:], self.image, strict=True):
            even = slide._replace(after=slide.before)
            if not 0 <= 2 * slide.before <= slide.kernel or even.output_size(size) != outputs:
                raise Unimplemented("no such padding")
        if not src.dtype.is_floating_point or (max(dilation) > 1 and not self._is_max):
            raise Unimplemented("no function for this type and dilation")
        function = getattr(torch.nn.functional, f"{'max' if self._is_max else 'avg'}_pool{len(kernel)}d")
        more = {"dilation": dilation} if self._is_max else {"count_include_pad": self._counts_padding}
        yield partial(function, src, kernel, stride, before, **more)

    def onnx(self, graph: Graph, arrays: Arrays) -> str:
        self.require_one_type()
        self.require_inference()
        kernel, stride, dilation, before, after = zip(*self.geometry.slides, strict=True)
        if not all(0 <= pad < size for pad, size in zip(before + after, kernel * 2, strict=True)):
            raise Unimplemented("no such padding")
        if arrays["src"].dtype != np.float32 and not (self._is_max and arrays["src"].itemsize == 1):
            raise Unimplemented("no kernel for this type")
        window = {"kernel_shape": kernel, "strides": stride, "dilations": dilation, "pads": before + after}
        if self._is_max:
            return graph.node("MaxPool", graph.input(arrays["src"]), **window)
        return graph.node(
            "AveragePool", graph.input(arrays["src"]), count_include_pad=self._counts_padding, **window
        )


def parse_pool(
    descriptor: str,
    *,
    dir: DataDirection = "FWD_I",
    mb: Integer = 0,
    alg: PoolAlgorithm = "max",
    dt: Types = ("f32",),
    tag: Tag = "axb",
    attr_post_ops: PostOps = (),
) -> Problem:
    size = syntax.sizes(descriptor, ("mb", "ic", *spatial_keys("iokspd")))
    geometry = Geometry.of(size)
    arguments = _images(size, mb, geometry[:2], dt, tag, AROUND_ZERO if "max" in alg else SmallIntegers())
    kernel = tuple(slide.kernel for slide in geometry.slides)
    problem = Pooling(
        arguments, Attributes(attr_post_ops), algorithm=_POOLINGS[alg], kernel=kernel, **geometry.keywords
    )
    problem.geometry = geometry
    problem.parameters["training"] = dir != "FWD_I" and "max" in alg
    return Gradient(problem) if dir == "BWD_D" else problem


class Resampling(_OnImages):
    primitive, onednn_kind = tw.primitives.Resampling, "resampling"

    @property
    def _mode(self) -> str:
        return str(self.parameters["algorithm"]).replace("nearest", "nearest-exact")

    @property
    def rounding(self) -> tuple[float, float]:
        return (0, 0) if self.parameters["algorithm"] == "nearest" else (1e-6, 4e-6)

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return partial(tw.interpolate, arrays["src"], self.image, mode=self._mode)

    def onednn_parameters(self, dnnl: Dnnl) -> Parameters:
        if self._mode == "cubic":
            raise Unimplemented("no cubic resampling")
        return [dnnl.algorithms[f"resampling_{self.parameters['algorithm']}"], None], ()

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        self.require_one_type()
        mode = self._mode if "nearest" in self._mode else ("", "bi", "tri")[len(self.image) - 1] + self._mode
        if mode in ("cubic", "tricubic") or not tensors["src"].dtype.is_floating_point:
            raise Unimplemented("no function for this rank and type")
        yield partial(torch.nn.functional.interpolate, tensors["src"], self.image, mode=mode)

    def onnx(self, graph: Graph, arrays: Arrays) -> str:
        self.require_one_type()
        if arrays["src"].dtype != np.float32 or (self._mode != "nearest-exact" and len(self.image) != 2):
            raise Unimplemented("no kernel for this rank and type")
        sizes = graph.constant(np.array(self.tensors["dst"].shape, np.int64))
        rules = {"mode": self.parameters["algorithm"], "nearest_mode": "round_prefer_ceil"}
        return graph.node("Resize", graph.input(arrays["src"]), "", "", sizes, **rules)


def parse_resampling(
    descriptor: str,
    *,
    dir: DataDirection = "FWD_I",
    mb: Integer = 0,
    alg: ResamplingAlgorithm = "nearest",
    sdt: Type = "f32",
    ddt: Type = "",
    tag: Tag = "axb",
    attr_post_ops: PostOps = (),
) -> Problem:
    size = syntax.sizes(descriptor, ("mb", "ic", *spatial_keys("io")))
    axes = by_axis(size, "io")
    if not all("o" in axis for axis in axes):
        raise InvalidArguments("each axis needs an output size, as in ic64ih7oh14")
    sizes = tuple(axis["i"] for axis in axes), tuple(axis["o"] for axis in axes)
    problem = Resampling(
        _images(size, mb, sizes, (sdt, ddt or sdt), tag), Attributes(attr_post_ops), algorithm=alg
    )
    return Gradient(problem) if dir == "BWD_D" else problem


class Lrn(_OnImages):
    primitive, onednn_kind = tw.primitives.Lrn, "lrn"
    rounding = 2e-6, 0

    @property
    def grain(self) -> dict[str, int]:
        return super().grain | self.tensors["dst"].whole(1)

    @property
    def _numbers(self) -> list[Any]:
        return [self.parameters[name] for name in ("size", "alpha", "beta", "k")]

    @property
    def _is_within(self) -> bool:
        return bool(self.parameters["algorithm"] == "within_channel")

    def _require(self, across: bool) -> None:
        if self.parameters["size"] % 2 == 0 or (across and self._is_within):
            raise Unimplemented("no such window")

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return partial(tw.local_response_norm, arrays["src"], *self._numbers, within_channel=self._is_within)

    def onednn_parameters(self, dnnl: Dnnl) -> Parameters:
        self._require(across=False)
        size, *reals = self._numbers
        return [dnnl.algorithms[f"lrn_{self.parameters['algorithm']}"]], [c_int64(size), *map(c_float, reals)]

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        if self._is_within or tensors["src"].dtype != torch.float32:
            raise Unimplemented("no function for this window and type")
        yield partial(torch.nn.functional.local_response_norm, tensors["src"], *self._numbers)

    def onnx(self, graph: Graph, arrays: Arrays) -> str:
        self._require(across=True)
        self.require_inference()
        if len(self.image) != 2 or arrays["src"].dtype != np.float32:
            raise Unimplemented("no kernel for this rank and type")
        numbers = dict(zip(("size", "alpha", "beta", "bias"), self._numbers, strict=True))
        return graph.node("LRN", graph.input(arrays["src"]), **numbers)


class LrnBackward(Gradient):
    onednn_arguments = "diff_src", "diff_dst", "src"


def parse_lrn(
    descriptor: str,
    *,
    dir: DataDirection = "FWD_I",
    mb: Integer = 0,
    alg: LrnAlgorithm = "across",
    dt: Type = "f32",
    tag: Tag = "axb",
) -> Problem:
    numbers = {"alpha": 1 / 8192, "beta": 0.75, "k": 1.0}
    for name in numbers:
        descriptor, numbers[name] = syntax.take_real(descriptor, name, numbers[name])
    size = syntax.sizes(descriptor, ("mb", "ic", "ls", *spatial_keys("i")))
    image = image_shape(size)
    algorithm = "within_channel" if alg == "within" else "across_channels"
    arguments = _images(size, mb, (image, image), (dt,), tag)
    parameters = {"size": size.get("ls", 5), **numbers, "algorithm": algorithm, "training": dir != "FWD_I"}
    problem = Lrn(arguments, Attributes(), **parameters)
    return LrnBackward(problem, ["src"]) if dir == "BWD_D" else problem
