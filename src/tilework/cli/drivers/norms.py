"""The normalisations: `lnorm` takes a shape, `gnorm` and `bnorm` take `[gN][mbN]icN[idN][ihN][iwN]`."""

import copy
from collections.abc import Iterator, Mapping
from ctypes import c_float, c_int64
from functools import partial
from typing import Annotated, Any

import tilework as tw
from tilework.cli import syntax
from tilework.cli.attributes import Attributes, PostOps
from tilework.cli.contenders.dnnl import FORWARD_INFERENCE, Dnnl, Handle
from tilework.cli.contenders.ort import Graph
from tilework.cli.drivers.ip import image
from tilework.cli.drivers.streaming import (
    POSITIVE,
    Direction,
    Streaming,
    tensor,
)
from tilework.cli.problem import Arrays
from tilework.cli.quantization import Scales
from tilework.cli.syntax import Integer, Tags, Types
from tilework.cli.tensor import Array, Tensor, row_major
from tilework.cli.values import Uniform
from tilework.errors import InvalidArguments, Unimplemented
from tilework.specs.norms import GroupNormSpec

EPS = 1e-5

# benchdnn's letters for oneDNN's flags: given statistics, scale, shift, and no mean.
_FLAGS = {"G": 0x1, "C": 0x2, "H": 0x4, "M": 0x20}


def _flags(text: str) -> str:
    if set(text) - _FLAGS.keys():
        raise InvalidArguments(f"{text!r} is not made of the letters {', '.join(_FLAGS)}")
    return text


Flags = Annotated[str, _flags]


class _Norm(Streaming):
    rounding = 4e-6, 4e-6

    def _dnnl_settings(self) -> tuple[c_float, int]:
        present = {
            "G": "variance" in self.tensors,
            "C": "scale" in self.tensors,
            "H": "shift" in self.tensors,
            "M": isinstance(self, RmsNorm),
        }
        return c_float(EPS), sum(bit for flag, bit in _FLAGS.items() if present[flag])

    def _affine(self, arrays: Mapping[str, Any]) -> tuple[Any, Any]:
        """The scale and shift, for a function that finds the statistics itself."""
        if "variance" in arrays:
            raise Unimplemented("the function cannot be given statistics")
        return arrays.get("scale"), arrays.get("shift")


class LayerNorm(_Norm):
    primitive = tw.primitives.LayerNorm

    @property
    def grain(self) -> dict[str, int]:
        return self.tensors["src"].whole(-1)

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return partial(tw.layer_norm, arrays["src"], *self._affine(arrays))

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        arguments = descs["src"], descs["dst"], descs.get("variance"), *self._dnnl_settings(), attr
        return dnnl.primitive_desc("layer_normalization_forward", dnnl.engine, FORWARD_INFERENCE, *arguments)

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

    @property
    def _group_size(self) -> int:
        return int(self.tensors["src"].shape[1] // self.parameters["groups"])

    @property
    def grain(self) -> dict[str, int]:
        src = self.tensors["src"]
        return src.whole(*range(2, len(src.shape))) | {
            "b": src.shape[1] if "mean" in self.tensors else self._group_size
        }

    def reference(self, arrays: Arrays) -> Array:
        """A piece has fewer groups than the problem."""
        spec = copy.copy(self.primitive_desc().spec)
        assert isinstance(spec, GroupNormSpec)
        spec.groups = arrays["src"].shape[1] // self._group_size
        return spec.reference(arrays)

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return partial(tw.group_norm, arrays["src"], self.parameters["groups"], *self._affine(arrays))

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        arguments = (
            descs["src"],
            descs["dst"],
            c_int64(self.parameters["groups"]),
            *self._dnnl_settings(),
            attr,
        )
        return dnnl.primitive_desc("group_normalization_forward", dnnl.engine, FORWARD_INFERENCE, *arguments)

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        self.require_one_type("src", "dst")
        yield partial(torch.group_norm, tensors["src"], self.parameters["groups"], *self._affine(tensors))


class BatchNorm(_Norm):
    primitive = tw.primitives.BatchNorm

    @property
    def grain(self) -> dict[str, int]:
        return self.tensors["src"].whole(0, *range(2, len(self.tensors["src"].shape)))

    def _call(self, function: Any, arrays: Mapping[str, Any]) -> partial[Any]:
        return partial(
            function, *map(arrays.get, ("src", "mean", "variance", "scale", "shift")), "mean" not in arrays
        )

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return self._call(tw.batch_norm, arrays)

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        arguments = descs["src"], descs["dst"], *self._dnnl_settings(), attr
        return dnnl.primitive_desc("batch_normalization_forward", dnnl.engine, FORWARD_INFERENCE, *arguments)

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        self.require_one_type("src", "dst")
        yield self._call(torch.nn.functional.batch_norm, tensors)


def _arguments(
    shape: tuple[int, ...],
    dt: tuple[str, ...],
    tag: tuple[str, ...],
    flags: str,
    channel: int,
    statistics: dict[str, int],
) -> dict[str, Tensor]:
    """`statistics` has the label and the size of each axis of the mean and the variance."""
    src, dst = tensor(shape, dt[0], tag[0]), tensor(shape, dt[-1], tag[-1])
    affine = Tensor((shape[channel],), "f32", "a", src.axes[channel], Uniform(-2, 2))
    given = Tensor(tuple(statistics.values()), "f32", "abx", "".join(statistics), POSITIVE)
    wanted = {
        "scale": "C" in flags,
        "shift": "H" in flags,
        "mean": "G" in flags and "M" not in flags,
        "variance": "G" in flags,
    }
    extras = {name: affine if name in ("scale", "shift") else given for name, flag in wanted.items() if flag}
    return {"src": src, **extras, "dst": dst}


def parse_lnorm(
    descriptor: str,
    *,
    dir: Direction = "FWD_D",
    dt: Types = ("f32",),
    tag: Tags = ("abx",),
    flags: Flags = "",
    attr_post_ops: PostOps = (),
    attr_scales: Scales = (),
) -> LayerNorm:
    shape = syntax.dims(descriptor)
    arguments = _arguments(
        shape, dt, tag, flags, -1, dict(zip(row_major(len(shape) - 1), shape, strict=False))
    )
    return (RmsNorm if "M" in flags else LayerNorm)(
        arguments, Attributes(attr_post_ops, quantization=attr_scales), global_stats="G" in flags
    )


def _images(descriptor: str, mb: int, flags: str, *keys: str) -> tuple[tuple[int, ...], dict[str, int]]:
    size = syntax.sizes(descriptor, (*keys, "mb", "ic", "id", "ih", "iw"))
    if "ic" not in size:
        raise InvalidArguments("ic is required, as in mb2ic64ih56")
    if "M" in flags:
        raise InvalidArguments("only lnorm has the flag M")
    return (mb or size.get("mb", 2), size["ic"], *image(size)), size


def parse_gnorm(
    descriptor: str,
    *,
    dir: Direction = "FWD_D",
    mb: Integer = 0,
    dt: Types = ("f32",),
    tag: Tags = ("abx",),
    flags: Flags = "",
    attr_post_ops: PostOps = (),
    attr_scales: Scales = (),
) -> GroupNorm:
    shape, size = _images(descriptor, mb, flags, "g")
    groups = size.get("g", 1)
    arguments = _arguments(shape, dt, tag, flags, 1, {"a": shape[0], "G": groups})
    attributes = Attributes(attr_post_ops, quantization=attr_scales)
    return GroupNorm(arguments, attributes, groups=groups, global_stats="G" in flags)


def parse_bnorm(
    descriptor: str,
    *,
    dir: Direction = "FWD_D",
    mb: Integer = 0,
    dt: Types = ("f32",),
    tag: Tags = ("abx",),
    flags: Flags = "",
    attr_post_ops: PostOps = (),
) -> BatchNorm:
    shape, _ = _images(descriptor, mb, flags)
    arguments = _arguments(shape, dt, tag, flags, 1, {"b": shape[1]})
    return BatchNorm(arguments, Attributes(attr_post_ops), global_stats="G" in flags)
