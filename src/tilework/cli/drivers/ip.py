"""Inner products (fully connected layers), written `[mbN]icN[idN][ihN][iwN]ocN`."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import tilework as tw
from tilework.cli import syntax
from tilework.cli.attributes import Attributes, Fpmath, PostOps, Scratchpad
from tilework.cli.backward import WeightsDirection
from tilework.cli.contenders.dnnl import Dnnl, Handle
from tilework.cli.drivers.images import image_shape
from tilework.cli.drivers.layers import Layer, bias_type
from tilework.cli.drivers.product import Factors, Product
from tilework.cli.drivers.quantized import with_test_data
from tilework.cli.problem import Problem
from tilework.cli.quantization import QuantizeSrc, Scales, ZeroPoints
from tilework.cli.syntax import Integer, OptionalType, Tag, ThreeTypes
from tilework.cli.tensor import Tensor
from tilework.cli.values import SmallIntegers
from tilework.errors import InvalidArguments, Unimplemented


class InnerProduct(Product, Layer):
    primitive = tw.primitives.InnerProduct

    def factors(self, arrays: Mapping[str, Any]) -> Factors:
        src, weights = arrays["src"], arrays["weights"]
        if src.ndim > 2 and not (self.tensors["src"].is_row_major and self.tensors["weights"].is_row_major):
            raise Unimplemented("these layouts do not flatten into matrices")
        depth = math.prod(src.shape[1:])
        src, weights = src.reshape(len(src), depth), weights.reshape(len(weights), depth)
        return Factors(src, weights.T, arrays.get("bias"))

    def onednn_pass(self, dnnl: Dnnl, name: str, descs: list[Handle | None], *last: Handle) -> Handle:
        first = [self.propagation] if name == "forward" else []
        return dnnl.primitive_desc(f"inner_product_{name}", dnnl.engine, *first, *descs, *last)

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
    rows, columns, features = mb or size.get("mb", 2), size["oc"], (size["ic"], *image_shape(size))
    summed, scaled = "K" * len(features), SmallIntegers.for_weights(math.prod(features))
    arguments = {
        "src": Tensor((rows, *features), dt[0], stag, "M" + summed),
        "weights": Tensor((columns, *features), dt[1], wtag, "N" + summed, scaled),
        "dst": Tensor((rows, columns), dt[2], dtag, "MN"),
    }
    if bia_dt := bias_type(bia_dt, dir, dt[2]):
        arguments["bias"] = Tensor((columns,), bia_dt, "a", "N")
    quantization = attr_scales + attr_zero_points
    attributes = Attributes(attr_post_ops, attr_fpmath, attr_scratchpad, quantization, attr_quantize_src)
    return InnerProduct(with_test_data(arguments, attributes), attributes).posed(dir)
