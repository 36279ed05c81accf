"""Inner products (fully connected layers), written `[mbN]icN[idN][ihN][iwN]ocN`."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import tilework as tw
from tilework.cli import syntax
from tilework.cli.attributes import Attributes, Fpmath, PostOps, Scratchpad
from tilework.cli.backward import WeightsDirection
from tilework.cli.contenders.dnnl import FORWARD_INFERENCE, FORWARD_TRAINING, Dnnl, Handle
from tilework.cli.drivers.layer_gradients import backward
from tilework.cli.drivers.product import Factors, Product
from tilework.cli.drivers.quantized import with_test_data
from tilework.cli.problem import Problem
from tilework.cli.quantization import QuantizeSrc, Scales, ZeroPoints
from tilework.cli.syntax import Integer, OptionalType, Tag, ThreeTypes
from tilework.cli.tensor import Tensor
from tilework.cli.values import SmallIntegers
from tilework.errors import InvalidArguments, Unimplemented


class InnerProduct(Product):
    primitive = tw.primitives.InnerProduct
    propagation = FORWARD_INFERENCE

    def factors(self, arrays: Mapping[str, Any]) -> Factors:
        src, weights = arrays["src"], arrays["weights"]
        if src.ndim > 2 and not (self.tensors["src"].is_row_major and self.tensors["weights"].is_row_major):
            raise Unimplemented("these layouts do not flatten into matrices")
        depth = math.prod(src.shape[1:])
        return Factors(
            src.reshape(len(src), depth), weights.reshape(len(weights), depth).T, arrays.get("bias")
        )

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        arguments = map(descs.get, ("src", "weights", "bias", "dst"))
        return dnnl.primitive_desc("inner_product_forward", dnnl.engine, self.propagation, *arguments, attr)

    def onednn_pass(self, dnnl: Dnnl, name: str, descs: list[Handle | None], *last: Handle) -> Handle:
        return dnnl.primitive_desc(f"inner_product_{name}", dnnl.engine, *descs, *last)

    def pytorch_gradients(self, tensors: Mapping[str, Any], outputs: tuple[str, ...]) -> partial[Any]:
        src, weights, _ = self.factors(tensors)
        gradient, shape = tensors["diff_dst"], self.tensors[outputs[0].removeprefix("diff_")].shape

        def mm() -> tuple[Any, ...]:
            product = (gradient @ weights.T if outputs[0] == "diff_src" else gradient.T @ src).view(shape)
            return (product, gradient.sum(0)) if len(outputs) > 1 else (product,)

        return partial(mm)


def parse(
    descriptor: str,
    *,
    dir: WeightsDirection = "FWD_B",
    mb: Integer = 0,
    dt: ThreeTypes = ("f32", "f32", "f32"),
    stag: Tag = "abx",
    wtag: Tag = "any",
    dtag: Tag = "abx",
    bia_dt: OptionalType = "",
    attr_post_ops: PostOps = (),
    attr_fpmath: Fpmath = "strict",
    attr_scratchpad: Scratchpad = "library",
    attr_scales: Scales = (),
    attr_zero_points: ZeroPoints = (),
    attr_quantize_src: QuantizeSrc = None,
) -> Problem:
    size = syntax.sizes(descriptor, ("mb", "ic", "id", "ih", "iw", "oc"))
    if not {"ic", "oc"} <= size.keys():
        raise InvalidArguments("ic and oc are required, as in mb32ic768oc3072")
    rows, columns, features = mb or size.get("mb", 2), size["oc"], (size["ic"], *image(size))
    summed, scaled = "K" * len(features), SmallIntegers.for_weights(math.prod(features))
    arguments = {
        "src": Tensor((rows, *features), dt[0], stag, "M" + summed),
        "weights": Tensor((columns, *features), dt[1], wtag, "N" + summed, scaled),
        "dst": Tensor((rows, columns), dt[2], dtag, "MN"),
    }
    if bia_dt == "" and dir.endswith("B"):
        bia_dt = dt[2] if dt[2] in ("bf16", "f16") else "f32"
    if bia_dt:
        arguments["bias"] = Tensor((columns,), bia_dt, "a", "N")
    quantization = attr_scales + attr_zero_points
    attributes = Attributes(attr_post_ops, attr_fpmath, attr_scratchpad, quantization, attr_quantize_src)
    problem = InnerProduct(with_test_data(arguments, attributes), attributes)
    if dir.startswith("FWD"):
        return problem
    problem.propagation = FORWARD_TRAINING
    return backward(problem, problem, dir)


def image(size: dict[str, int]) -> list[int]:
    """The first size given sets the rank, and one left out repeats the one before: `ih7` is 7x7."""
    extents: list[int] = []
    for key in ("id", "ih", "iw"):
        extents += [size[key]] if key in size else extents[-1:]
    return extents
