"""benchdnn's `--attr-*` options: their syntax, the operands they add, and their meaning in Tilework."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import tilework as tw
from tilework.cli import syntax, values
from tilework.cli.quantization import Parameters
from tilework.cli.tensor import Tensor
from tilework.errors import InvalidArguments
from tilework.expr import BINARY, ELTWISE

# These round nothing on test data, as long as their parameters do not.
_EXACT = {*BINARY, "abs", "clip", "clip_v2", "dw", "linear", "prelu", "relu", "round", "select", "sum"}
_EXACT_PARAMETERS = (0, 0.25, 0.5, 1, 2, 4)

_EVERY_AXIS = -1
_POLICIES = {
    "common": 0,
    "per_oc": 0b10,
    "per_dim_01": 0b11,
    "per_tensor": _EVERY_AXIS,
    **{f"per_dim_{axis}": 1 << axis for axis in range(4)},
}


@dataclass(frozen=True)
class Broadcast:
    """A post-op's operand, in terms of the destination."""

    dtype: str
    mask: int
    tag: str
    values: values.Values


@dataclass(frozen=True)
class PostOp:
    name: str
    alpha: float = 0.0  # a sum's scale
    beta: float = 0.0  # and its zero point
    operands: tuple[Broadcast, ...] = ()
    window: tuple[int, ...] = ()  # the kernel, stride and padding of `dw`
    dtype: str = ""  # and the type of its result

    @property
    def is_exact(self) -> bool:
        return self.name in _EXACT and all(abs(p) in _EXACT_PARAMETERS for p in (self.alpha, self.beta))

    @property
    def activation(self) -> str | None:
        """The name that `tw.linear` knows this post-op by, if it has one."""
        return _ACTIVATIONS.get(self)


_ACTIVATIONS = {
    PostOp("relu"): "relu",
    PostOp("gelu_erf"): "gelu",
    PostOp("gelu_tanh"): "gelu_tanh",
    PostOp("swish", alpha=1.0): "silu",
    PostOp("logistic"): "sigmoid",
    PostOp("tanh"): "tanh",
}


@dataclass(frozen=True)
class Attributes:
    post_ops: tuple[PostOp, ...] = ()
    fpmath: str = "strict"
    scratchpad: str = "library"
    quantization: Parameters = ()
    quantize_src: int | Literal["row"] | None = None
    between: Tensor | None = None  # the image that `dw` filters, and that the post-ops before it work on

    @property
    def reads_dst(self) -> bool:
        return any(op.name == "sum" for op in self.post_ops)

    def chain(self) -> Iterator[tuple[PostOp, list[str]]]:
        """Each post-op, with the argument names of its operands."""
        for index, op in enumerate(self.post_ops):
            yield op, [f"post_op_{index}", f"post_op_{index}_1"][: 2 if op.window else len(op.operands)]

    def tensors(self, dst: Tensor) -> dict[str, Tensor]:
        image, found = self.between or dst, dict[str, Tensor]()
        for op, names in self.chain():
            if op.window:
                found |= dict(zip(names, self._filter(op), strict=True))
                image = dst
            for name, each in zip(names, op.operands, strict=False):
                found[name] = replace(image.broadcast(each.mask, each.dtype, each.tag), values=each.values)
        return found

    def _filter(self, op: PostOp) -> tuple[Tensor, Tensor]:
        """The weights and the bias of `dw`."""
        if not self.between:
            raise InvalidArguments("dw follows only a forward convolution")
        _, channels, *image = self.between.shape
        dtype = self.between.dtype if self.between.is_float else "s8"
        weights = Tensor((channels, 1, *op.window[:1] * len(image)), dtype, "any", "K" * (2 + len(image)))
        return weights, Tensor((channels,), "f32", "a", "C")

    def parameters(self, arguments: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The scales and zero points."""
        if unknown := [each for each in self.quantization if each.argument not in arguments]:
            raise InvalidArguments(f"there is no {unknown[0].argument} to have {unknown[0].kind.field}")
        return {each.name: each.tensor(arguments[each.argument]) for each in self.quantization}

    def for_tilework(self, tensors: Mapping[str, Tensor]) -> tw.Attr:
        post_ops = [
            _translate(op, [tensors[name] for name in names], self.between) for op, names in self.chain()
        ]
        quantization = [
            (each.argument, each.granularity(tensors[each.argument])) for each in self.quantization
        ]
        modes = {"fpmath": self.fpmath, "scratchpad": self.scratchpad, "quantize_src": self.quantize_src}
        return tw.Attr.quantized(quantization, post_ops=post_ops, **modes)


def _translate(op: PostOp, operands: list[Tensor], between: Tensor | None) -> tw.post_ops.PostOp:
    descs = [operand.desc() for operand in operands]
    match op.name:
        case "sum":
            return tw.post_ops.Sum(op.alpha, int(op.beta))
        case "prelu":
            return tw.post_ops.Prelu(operands[0].mask)
        case "select":
            return tw.post_ops.Select(*descs)
        case "dw" if between:
            kernel, stride, before = op.window
            padding = [(before, kernel - before - 1 - (size - 1) % stride) for size in between.shape[2:]]
            return tw.post_ops.Depthwise(descs[0], descs[1], stride, tuple(padding), dtype=between.dtype)
        case name if name in BINARY:
            return tw.post_ops.Binary(name, *descs)
        case name:
            return tw.post_ops.Eltwise(name, op.alpha, op.beta)


def _post_op(text: str) -> PostOp:
    name, _, rest = text.partition(":")
    match name:
        case "sum":
            scale, zero_point, dtype = syntax.fields(rest, 3)
            if dtype or not (zero_point or "0").removeprefix("-").isdecimal():
                raise InvalidArguments("a sum takes only a scale and a whole zero point")
            return PostOp(name, syntax.real(scale or "1"), int(zero_point or 0))
        case "prelu":
            return PostOp(name, operands=(_operand("f32", rest, "", values.POWERS_OF_TWO),))
        case "select":
            first, second = syntax.fields(rest, 2)
            dtype, mask, tag = syntax.fields(first, 3, ".")
            other = _operand(dtype, mask, tag, values.SmallIntegers())
            mask, tag = syntax.fields(second, 2, ".")
            return PostOp(
                name, operands=(other, _operand("s8", mask or "per_tensor", tag, values.CONDITIONS))
            )
        case "dw":
            window, dtype = syntax.fields(rest, 2)
            if not (found := re.fullmatch(r"k([1-9]\d*)s([1-9]\d*)p(\d+)", window)):
                raise InvalidArguments("dw needs a kernel, a stride and a padding, as in dw:k3s1p1")
            return PostOp(
                name, window=tuple(map(int, found.groups())), dtype=syntax.data_type(dtype or "f32")
            )
        case _ if name in BINARY:
            dtype, mask, tag = syntax.fields(rest, 3)
            data = values.POWERS_OF_TWO if name in ("mul", "div") else values.SmallIntegers()
            return PostOp(name, operands=(_operand(dtype, mask, tag, data),))
        case _ if name in ELTWISE:
            alpha, beta = (syntax.real(field or "0") for field in syntax.fields(rest, 2))
            return PostOp(name, alpha, beta)
    raise InvalidArguments(f"unknown post-op {name!r}")


def _operand(dtype: str, mask: str, tag: str, data: values.Values) -> Broadcast:
    if not dtype:
        raise InvalidArguments("a post-op with an operand needs its type, as in add:f32")
    bits = int(mask) if mask.isdecimal() else _POLICIES[syntax.one_of(*_POLICIES)(mask or "common")]
    return Broadcast(syntax.data_type(dtype), bits, "abx" if tag in ("", "any") else tag, data)


def _post_ops(text: str) -> tuple[PostOp, ...]:
    return tuple(map(_post_op, text.split("+")))


def _fpmath(text: str) -> str:
    """benchdnn's `:true` lets the mode apply to integer weights, which here it always does."""
    return syntax.one_of("strict", "bf16", "f16", "tf32", "any")(text.removesuffix(":true"))


PostOps = Annotated[tuple[PostOp, ...], _post_ops]
Fpmath = Annotated[str, _fpmath]
Scratchpad = Annotated[str, syntax.one_of("library", "user")]
