"""The normalisations: `lnorm` takes a shape, `gnorm` and `bnorm` take `[gN][mbN]icN[idN][ihN][iwN]`."""

from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_float, c_int64
from functools import partial
from typing import Annotated, Any

import tilework as tw
from tilework.cli import syntax
from tilework.cli.attributes import Attributes, PostOps
from tilework.cli.backward import JointDirection
from tilework.cli.contenders.dnnl import BACKWARD, BACKWARD_DATA, Dnnl
from tilework.cli.contenders.ort import Graph
from tilework.cli.drivers.gradients import Differentiable, Gradient, Parameters
from tilework.cli.drivers.images import image_shape
from tilework.cli.drivers.streaming import AROUND_ZERO, POSITIVE, tensor
from tilework.cli.problem import Arrays, Problem
from tilework.cli.quantization import Scales
from tilework.cli.syntax import Integer, Tags, Types
from tilework.cli.tensor import Array, Tensor, row_major
from tilework.cli.values import SmallIntegers, Uniform
from tilework.errors import InvalidArguments, Unimplemented
from tilework.primitives import PrimitiveDesc

EPS = 1e-5

# benchdnn's letters for oneDNN's flags: given statistics, scale, shift, a fused ReLU, and no mean.
_FLAGS = {"G": 0x1, "C": 0x2, "H": 0x4, "R": 0x8, "M": 0x20}


def _flags(text: str) -> str:
    if set(text) - _FLAGS.keys():
        raise InvalidArguments(f"{text!r} is not made of the letters {', '.join(_FLAGS)}")
    return text


Flags = Annotated[str, _flags]


class _Norm(Differentiable):
    rounding = 4e-6, 4e-6

    def __init__(
        self, arguments: dict[str, Tensor], attributes: Attributes, flags: str, dir: str, **parameters: Any
    ) -> None:
        if "R" in flags and (attributes.post_ops or not isinstance(self, BatchNorm)):
            raise InvalidArguments("only bnorm has the flag R, which takes the place of post-ops")
        super().__init__(
            arguments, attributes, global_stats="G" in flags, training=dir != "FWD_I", **parameters
        )
        self.flags = flags
        if "G" not in flags:
            self.outputs += tuple(name for name in ("mean", "variance") if name in arguments)

    def posed(self, dir: str) -> Problem:
        if dir.startswith("FWD"):
            return self
        learnt = [name for name in ("scale", "shift") if name in self.arguments]
        inputs = [name for name in self.arguments if name != "dst" and (name != "shift" or "R" in self.flags)]
        return NormBackward(self, inputs, [f"diff_{name}" for name in learnt if dir == "BWD_DW"])

    def onednn_parameters(self, dnnl: Dnnl) -> Parameters:
        return (), (c_float(EPS), sum(bit for flag, bit in _FLAGS.items() if flag in self.flags))

    def _affine(self, arrays: Mapping[str, Any]) -> tuple[Any, Any]:
        """The scale and shift, for a function that finds the statistics itself."""
        self.require_inference()
        if "G" in self.flags:
            raise Unimplemented("the function cannot be given statistics")
        return arrays.get("scale"), arrays.get("shift")


class LayerNorm(_Norm):
    primitive = tw.primitives.LayerNorm
    onednn_kind, onednn_arguments = "layer_normalization", ("src", "dst", "variance")

    @property
    def grain(self) -> dict[str, int]:
        return self.tensors["src"].whole(-1)

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return partial(tw.layer_norm, arrays["src"], *self._affine(arrays))

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        self.require_one_type("src", "dst")
        yield partial(torch.layer_norm, tensors["src"], tensors["src"].shape[-1:], *self._affine(tensors))

    def onnx(self, graph: Graph, arrays: Arrays) -> str:
        self.require_one_type()
        scale, shift = self._affine(arrays)
        if scale is None or isinstance(self, RmsNorm):
            raise Unimplemented("no such operator")
        constants = [graph.constant(array) for array in (scale, shift) if array is not None]
        return graph.node("LayerNormalization", graph.input(arrays["src"]), *constants)


class RmsNorm(LayerNorm):
    primitive = tw.primitives.RmsNorm  # type: ignore[assignment]

    def _scale(self, arrays: Mapping[str, Any]) -> Any:
        scale, shift = self._affine(arrays)
        if shift is not None:
            raise Unimplemented("the function has no shift")
        return scale

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return partial(tw.rms_norm, arrays["src"], self._scale(arrays), EPS)

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        self.require_one_type()
        yield partial(torch.rms_norm, tensors["src"], tensors["src"].shape[-1:], self._scale(tensors), EPS)


class GroupNorm(_Norm):
    primitive = tw.primitives.GroupNorm
    onednn_kind = "group_normalization"

    @property
    def _group_size(self) -> int:
        return int(self.tensors["src"].shape[1] // self.parameters["groups"])

    @property
    def grain(self) -> dict[str, int]:
        src = self.tensors["src"]
        channels = src.shape[1] if "mean" in self.tensors else self._group_size
        return src.whole(*range(2, len(src.shape))) | {"b": channels}

    def reference(self, arrays: Arrays) -> Array:
        """A piece has fewer groups than the problem."""
        groups = arrays["src"].shape[1] // self._group_size
        return self.primitive_desc().spec.with_parameters(groups=groups).reference(arrays)

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return partial(tw.group_norm, arrays["src"], self.parameters["groups"], *self._affine(arrays))

    def onednn_parameters(self, dnnl: Dnnl) -> Parameters:
        return (), (c_int64(self.parameters["groups"]), *super().onednn_parameters(dnnl)[1])

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        self.require_one_type("src", "dst")
        yield partial(torch.group_norm, tensors["src"], self.parameters["groups"], *self._affine(tensors))


class BatchNorm(_Norm):
    primitive = tw.primitives.BatchNorm
    onednn_kind = "batch_normalization"

    @property
    def grain(self) -> dict[str, int]:
        return self.tensors["src"].whole(0, *range(2, len(self.tensors["src"].shape)))

    def _call(self, function: Any, arrays: Mapping[str, Any]) -> partial[Any]:
        self.require_inference()
        if "R" in self.flags:
            raise Unimplemented("the function has no fused ReLU")
        given = [arrays[name] if "G" in self.flags else None for name in ("mean", "variance")]
        training = "G" not in self.flags
        return partial(function, arrays["src"], *given, arrays.get("scale"), arrays.get("shift"), training)

    def primitive_desc(self) -> PrimitiveDesc:
        attr = tw.Attr([tw.post_ops.Eltwise("relu")]) if "R" in self.flags else self.attr
        return tw.primitives.BatchNorm(**self.descs, **self.parameters, attr=attr)

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return self._call(tw.batch_norm, arrays)

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        self.require_one_type("src", "dst")
        yield self._call(torch.nn.functional.batch_norm, tensors)


class NormBackward(Gradient):
    forward: _Norm

    def __init__(self, forward: _Norm, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__(forward, inputs, outputs)
        self.onednn_arguments += ("src", *forward.onednn_arguments[2:])

    @property
    def grain(self) -> dict[str, int]:
        return self.tensors["src"].whole(*range(len(self.tensors["src"].shape)))

    def onednn_parameters(self, dnnl: Dnnl) -> Parameters:
        if isinstance(self.forward, BatchNorm) and "scale" in self.arguments and len(self.outputs) == 1:
            raise Unimplemented("with a scale, its primitive wants diff_scale")
        return [BACKWARD if len(self.outputs) > 1 else BACKWARD_DATA], super().onednn_parameters(dnnl)[1]


def _arguments(
    shape: tuple[int, ...],
    dt: tuple[str, ...],
    tag: tuple[str, ...],
    flags: str,
    dir: str,
    channel: int,
    statistics: dict[str, int],
) -> dict[str, Tensor]:
    """`statistics` has the label and the size of each axis of the mean and the variance."""
    # Few distinct inputs keep a fused ReLU clear of zero, where rounding would decide its gradient.
    src = tensor(shape, dt[0], tag[0], SmallIntegers() if "R" in flags else AROUND_ZERO)
    dst = tensor(shape, dt[-1], tag[-1])
    affine = Tensor((shape[channel],), "f32", "a", src.axes[channel], Uniform(-2, 2))
    given = Tensor(tuple(statistics.values()), "f32", "abx", "".join(statistics), POSITIVE)
    has_statistics = "G" in flags or dir != "FWD_I"
    wanted = {
        "scale": "C" in flags,
        "shift": "H" in flags,
        "mean": has_statistics and "M" not in flags,
        "variance": has_statistics,
    }
    extras = {name: affine if name in ("scale", "shift") else given for name, flag in wanted.items() if flag}
    return {"src": src, **extras, "dst": dst}


def parse_lnorm(
    descriptor: str,
    *,
    dir: JointDirection = "FWD_I",
    dt: Types = ("f32",),
    tag: Tags = ("abx",),
    flags: Flags = "",
    attr_post_ops: PostOps = (),
    attr_scales: Scales = (),
) -> Problem:
    shape = syntax.dims(descriptor)
    rows = dict(zip(row_major(len(shape) - 1), shape, strict=False))
    arguments = _arguments(shape, dt, tag, flags, dir, -1, rows)
    kind = RmsNorm if "M" in flags else LayerNorm
    return kind(arguments, Attributes(attr_post_ops, quantization=attr_scales), flags, dir).posed(dir)


def _images(descriptor: str, mb: int, flags: str, *keys: str) -> tuple[tuple[int, ...], dict[str, int]]:
    size = syntax.sizes(descriptor, (*keys, "mb", "ic", "id", "ih", "iw"))
    if "ic" not in size:
        raise InvalidArguments("ic is required, as in mb2ic64ih56")
    if "M" in flags:
        raise InvalidArguments("only lnorm has the flag M")
    return (mb or size.get("mb", 2), size["ic"], *image_shape(size)), size


def parse_gnorm(
    descriptor: str,
    *,
    dir: JointDirection = "FWD_I",
    mb: Integer = 0,
    dt: Types = ("f32",),
    tag: Tags = ("abx",),
    flags: Flags = "",
    attr_post_ops: PostOps = (),
    attr_scales: Scales = (),
) -> Problem:
    shape, size = _images(descriptor, mb, flags, "g")
    groups = size.get("g", 1)
    arguments = _arguments(shape, dt, tag, flags, dir, 1, {"a": shape[0], "G": groups})
    attributes = Attributes(attr_post_ops, quantization=attr_scales)
    return GroupNorm(arguments, attributes, flags, dir, groups=groups).posed(dir)


def parse_bnorm(
    descriptor: str,
    *,
    dir: JointDirection = "FWD_I",
    mb: Integer = 0,
    dt: Types = ("f32",),
    tag: Tags = ("abx",),
    flags: Flags = "",
    attr_post_ops: PostOps = (),
) -> Problem:
    shape, _ = _images(descriptor, mb, flags)
    arguments = _arguments(shape, dt, tag, flags, dir, 1, {"b": shape[1]})
    return BatchNorm(arguments, Attributes(attr_post_ops), flags, dir).posed(dir)
