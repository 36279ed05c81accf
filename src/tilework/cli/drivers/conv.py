"""`conv` and `deconv`, written as `g1mb2ic64oc64_ih56oh28kh3sh2ph1`. The channels count all groups."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, NoReturn

import tilework as tw
from tilework.cli import syntax
from tilework.cli.attributes import Attributes, Fpmath, PostOps, Scratchpad
from tilework.cli.backward import WeightsDirection
from tilework.cli.contenders.dnnl import Dnnl, Handle, c_dims
from tilework.cli.contenders.ort import Graph
from tilework.cli.drivers.images import Geometry, spatial_keys
from tilework.cli.drivers.layers import Layer, bias_type, winograd_rounding
from tilework.cli.drivers.product import fusion
from tilework.cli.drivers.quantized import with_test_data
from tilework.cli.problem import FLOATS, Arrays, Problem
from tilework.cli.quantization import Parameter, Scales, ZeroPoints
from tilework.cli.syntax import Integer, OptionalType, Tag, ThreeTypes
from tilework.cli.tensor import Array, Tensor
from tilework.cli.values import OneOf, SmallIntegers, round_to
from tilework.cli.verify import PIECE_ELEMENTS
from tilework.errors import InvalidArguments, Unimplemented
from tilework.specs.convolution import ALGORITHMS, ConvolutionSpec
from tilework.specs.quantization import Granularity
from tilework.specs.separable import SeparableSpec
from tilework.specs.window import Slide, Window

Algorithm = Annotated[str, syntax.one_of_any_case(*ALGORITHMS, "wino")]

_HELD_BY_ANY_BYTE = OneOf((0, 1, 2, 3))
_KEYS = ("g", "mb", "ic", "oc", *spatial_keys("iokspd"))


class Convolution(Layer):
    primitive = tw.primitives.Convolution
    streamed = "weights"
    transposed: ClassVar[bool] = False
    geometry: Geometry

    @property
    def _groups(self) -> int:
        return int(self.parameters["groups"])

    @property
    def operations(self) -> int:
        """Those of the direct method, with the taps that fall on padding."""
        batch, _, *windows = self.tensors["src" if self.transposed else "dst"].shape
        return 2 * batch * math.prod(windows) * math.prod(self.tensors["weights"].shape)

    @property
    def rounding(self) -> tuple[float, float]:
        return winograd_rounding(self)

    @property
    def grain(self) -> dict[str, int]:
        """A piece is a band of whole rows of one image."""
        dst = self.tensors["dst"]
        row = dst.shape[1] * math.prod(dst.shape[3:])
        band = min(PIECE_ELEMENTS // max(row, 1) + 1, dst.shape[2])
        return dst.whole(1, *range(3, len(dst.shape))) | {dst.axes[2]: band}

    def reference_at(self, arrays: Arrays, where: tuple[slice, ...]) -> Array:
        spec = self.primitive_desc().spec
        assert isinstance(spec, ConvolutionSpec)
        (slide, *others), src = spec.window.axes, arrays["src"]
        slide, rows = self._band(slide, range(self.geometry.outputs[0])[where[2]], src.shape[2])
        band = spec.with_parameters(window=Window((slide, *others)))
        return band.reference({**arrays, "src": src[:, :, rows.start : rows.stop]})

    def _band(self, slide: Slide, outputs: range, size: int) -> tuple[Slide, range]:
        """The inputs that some outputs read, and the slide that gives those outputs from them."""
        first = outputs.start * slide.stride - slide.before
        stop = outputs[-1] * slide.stride - slide.before + slide.extent
        rows = range(size)[max(first, 0) : max(stop, 0)]
        before = rows.start - first
        return slide._replace(before=before, after=stop - first - len(rows) - before), rows

    def _plain_geometry(self) -> dict[str, tuple[Any, ...]]:
        """With equal padding at both ends, as frameworks write it, wherever that gives the same outputs."""
        slides = []
        for slide, size in zip(self.geometry.slides, self.geometry.inputs, strict=True):
            even = slide._replace(after=slide.before)
            slides.append(even if even.output_size(size) == slide.output_size(size) else slide)
        return self.geometry._replace(slides=tuple(slides)).keywords

    def tilework(self, arrays: Arrays) -> partial[Array]:
        src, dst, weights = (self.tensors[name] for name in ("src", "dst", "weights"))
        if "any" in (src.tag, dst.tag):
            raise Unimplemented("only a primitive chooses the layouts of images")
        keywords: dict[str, Any] = self.parameters | self._plain_geometry() | fusion(self.attributes, arrays)
        is_channels_last = all(image.order == [0, *range(2, len(dst.shape)), 1] for image in (src, dst))
        if not (is_channels_last or (src.is_row_major and dst.is_row_major)) or src.shape[1] == 1:
            keywords["out"] = arrays["dst"]
        if dst.dtype != src.dtype or src.numpy_type.kind in "iu":
            keywords["out_dtype"] = dst.dtype
        w = tw.pack(arrays["weights"]) if weights.tag == "any" else arrays["weights"]
        function = tw.conv_transpose if self.transposed else tw.conv
        return partial(function, arrays["src"], w, arrays.get("bias"), **keywords)

    def as_onednn(self, name: str, array: Array) -> Array:
        """Its weights are [groups, out, in, ...] either way, without the first axis if there is one group."""
        if name != "weights":
            return array
        grouped = array.reshape(self._groups, -1, *array.shape[1:])
        grouped = grouped.swapaxes(1, 2) if self.transposed else grouped
        return grouped if self._groups > 1 else grouped[0]

    def onednn_granularity(self, parameter: Parameter) -> Granularity:
        how = super().onednn_granularity(parameter)
        by_output = parameter.argument == "weights" and how.mask
        return type(how)(0b11 if self._groups > 1 else 0b1, dtype=how.dtype) if by_output else how

    def onednn_pass(self, dnnl: Dnnl, name: str, descs: list[Handle | None], *last: Handle) -> Handle:
        kind = "deconvolution" if self.transposed else "convolution"
        _, stride, dilation, before, after = zip(*self.geometry.slides, strict=True)
        window = map(c_dims, (stride, [d - 1 for d in dilation], before, after))
        first = *[self.propagation] * (name == "forward"), dnnl.algorithms[f"{kind}_direct"]
        return dnnl.primitive_desc(f"{kind}_{name}", dnnl.engine, *first, *descs, *window, *last)

    def _for_pytorch(self, tensors: Mapping[str, Any]) -> tuple[Any, Any, dict[str, tuple[Any, ...]]]:
        self.require_one_type(among=FLOATS)
        keywords, src, weights = self._plain_geometry(), tensors["src"], tensors["weights"]
        if not isinstance(keywords["padding"][0], int):
            raise Unimplemented("no such padding")
        if src.stride(1) == 1:
            weights = weights.movedim(1, -1).contiguous().movedim(-1, 1)
        return src, weights, keywords

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        src, weights, keywords = self._for_pytorch(tensors)
        function = getattr(torch.nn.functional, f"conv{'_transpose' * self.transposed}{src.ndim - 2}d")
        yield partial(function, src, weights, tensors.get("bias"), groups=self._groups, **keywords)

    def pytorch_gradients(self, tensors: Mapping[str, Any], outputs: tuple[str, ...]) -> partial[Any]:
        import torch

        src, weights, keywords = self._for_pytorch(tensors)
        wanted = [name in outputs for name in ("diff_src", "diff_weights", "diff_bias")]
        arguments = tensors["diff_dst"], src, weights, self.tensors["dst"].shape[1:2]
        settings = {"output_padding": (0,), "transposed": self.transposed, "groups": self._groups} | keywords

        def convolution_backward() -> tuple[Any, ...]:
            results = torch.ops.aten.convolution_backward.default(*arguments, **settings, output_mask=wanted)
            return tuple(itertools.compress(results, wanted))

        return partial(convolution_backward)

    def onnx(self, graph: Graph, arrays: Arrays) -> str:
        self.require_one_type(among=["f32"])
        _, strides, dilations, before, after = zip(*self.geometry.slides, strict=True)
        if not self.transposed:  # an end that no window reaches needs no cropping
            after = tuple(0 if -step < pad < 0 else pad for pad, step in zip(after, strides, strict=True))
        if min(*before, *after) < 0:
            raise Unimplemented("no negative padding")
        constants = [graph.constant(arrays[name]) for name in ("weights", "bias") if name in arrays]
        window = {"strides": strides, "dilations": dilations, "pads": before + after}
        operator = "ConvTranspose" if self.transposed else "Conv"
        return graph.node(operator, graph.input(arrays["src"]), *constants, **window, group=self._groups)


class Deconvolution(Convolution):
    primitive = tw.primitives.Deconvolution
    transposed = True

    def _band(self, slide: Slide, outputs: range, size: int) -> tuple[Slide, range]:
        first = min(max((outputs.start + slide.before - slide.extent) // slide.stride, 0), size - 1)
        rows = range(size)[first : max((outputs.stop + slide.before) // slide.stride + 1, first + 1)]
        slide = slide._replace(before=slide.before + outputs.start - first * slide.stride, after=0)
        return slide._replace(after=slide.transposed_size(len(rows)) - len(outputs)), rows

    def _plain_geometry(self) -> dict[str, tuple[Any, ...]]:
        slides = self.geometry.slides
        if not all(0 <= slide.before - slide.after < slide.stride and slide.before >= 0 for slide in slides):
            return self.geometry.keywords
        even = self.geometry._replace(slides=tuple(slide._replace(after=slide.before) for slide in slides))
        return even.keywords | {"output_padding": tuple(slide.before - slide.after for slide in slides)}


class Separable(Convolution):
    """With the depthwise post-op, whose result dst is. The geometry is the first convolution's."""

    @property
    def _between(self) -> Tensor:
        assert self.attributes.between
        return self.attributes.between

    @property
    def _filter(self) -> str:
        return next(names[0] for op, names in self.attributes.chain() if op.window)

    @property
    def operations(self) -> int:
        stages = (self._between, self.tensors["weights"]), (self.tensors["dst"], self.tensors[self._filter])
        return sum(2 * math.prod(image.shape) * math.prod(weights.shape[1:]) for image, weights in stages)

    @property
    def grain(self) -> dict[str, int]:
        dst = self.tensors["dst"]
        return dst.whole(*range(1, len(dst.shape)))

    def reference_at(self, arrays: Arrays, where: tuple[slice, ...]) -> Array:
        spec = self.primitive_desc().spec
        assert isinstance(spec, SeparableSpec)
        return spec.reference(arrays, partial(round_to, dtype=self._between.numpy_type))

    def tilework(self, arrays: Arrays) -> NoReturn:
        raise Unimplemented("only a primitive takes the depthwise post-op")

    def pytorch(self, tensors: Mapping[str, Any]) -> NoReturn:
        raise Unimplemented("no depthwise post-op")

    def onnx(self, graph: Graph, arrays: Arrays) -> NoReturn:
        raise Unimplemented("no depthwise post-op")

    def as_onednn(self, name: str, array: Array) -> Array:
        return array[:, None] if name == self._filter else super().as_onednn(name, array)

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        between = dnnl.memory_desc(self._between.shape, self._between.dtype, self._between.tag)
        return super().onednn(dnnl, {**descs, "dst": between}, attr)


def _transposed(parameter: Parameter, inputs: int, rank: int) -> Parameter:
    """An output channel of weights [in, out / groups, ...] is a column of its group's rows."""
    if (parameter.argument, parameter.policy) != ("weights", "per_oc"):
        return parameter
    return replace(parameter, policy="per_dim_01", groups=(inputs, 1, *(1,) * rank))


def _parser(kind: type[Convolution]) -> Any:
    def parse(
        descriptor: str,
        *,
        dir: WeightsDirection = "FWD_B",
        mb: Integer = 0,
        dt: ThreeTypes = ("f32", "f32", "f32"),
        alg: Algorithm = "auto",
        stag: Tag = "axb",
        wtag: Tag = "any",
        dtag: Tag = "",
        bia_dt: OptionalType = "",
        attr_post_ops: PostOps = (),
        attr_fpmath: Fpmath = "strict",
        attr_scratchpad: Scratchpad = "library",
        attr_scales: Scales = (),
        attr_zero_points: ZeroPoints = (),
    ) -> Problem:
        size = syntax.sizes(descriptor, _KEYS)
        if not ({"ic", "oc"} <= size.keys() and size.get("g", 1)):
            raise InvalidArguments("ic and oc are required, and g cannot be 0, as in ic64oc64ih56kh3ph1")
        geometry = (Geometry.of_transposed if kind.transposed else Geometry.of)(size)
        batch, inputs, outputs, groups = mb or size.get("mb", 2), size["ic"], size["oc"], size.get("g", 1)
        kernel, rank = tuple(slide.kernel for slide in geometry.slides), len(geometry.slides)
        channels = (inputs, outputs // groups) if kind.transposed else (outputs, inputs // groups)
        scaled = SmallIntegers.for_weights(inputs // groups * math.prod(kernel))
        arguments = {
            "src": Tensor((batch, inputs, *geometry.inputs), dt[0], stag, "NKXYZ"[: 2 + rank]),
            "weights": Tensor((*channels, *kernel), dt[1], wtag, "K" * (2 + rank), scaled),
            "dst": Tensor((batch, outputs, *geometry.outputs), dt[2], dtag or stag, "NCxyz"[: 2 + rank]),
        }
        if bia_dt := bias_type(bia_dt, dir, dt[2]):
            arguments["bias"] = Tensor((outputs,), bia_dt, "a", "C")
        quantization = attr_scales + attr_zero_points
        if kind.transposed:
            quantization = tuple(_transposed(each, inputs // groups, rank) for each in quantization)
        attributes = Attributes(attr_post_ops, attr_fpmath, attr_scratchpad, quantization)
        depthwise, made = next((op for op in attr_post_ops if op.window), None), kind
        if depthwise and not kind.transposed and dir.startswith("FWD"):
            between, made = arguments["dst"], Separable
            image = (-(-length // depthwise.window[1]) for length in geometry.outputs)
            arguments["dst"] = replace(between, shape=(batch, outputs, *image), dtype=depthwise.dtype)
            attributes = replace(attributes, between=replace(between, axes="NCXYZ"[: 2 + rank]))
        arguments = with_test_data(arguments, attributes)
        algorithm = "winograd" if alg == "wino" else alg
        problem = made(arguments, attributes, **geometry.keywords, groups=groups, algorithm=algorithm)
        problem.geometry = geometry
        offsets = problem.tensors.get("src_zero_points")
        if offsets and offsets.values == SmallIntegers():
            problem.tensors["src_zero_points"] = replace(offsets, values=_HELD_BY_ANY_BYTE)
        return problem.posed(dir)

    return parse


parse_conv, parse_deconv = _parser(Convolution), _parser(Deconvolution)
