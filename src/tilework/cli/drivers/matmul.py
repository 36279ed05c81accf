"""Matrix products, written `[BATCHx]MxK:[BATCHx]KxN[:[BATCHx]MxN]`."""

import math
from collections.abc import Mapping
from typing import Any

import tilework as tw
from tilework.cli import syntax
from tilework.cli.attributes import Attributes, Fpmath, PostOps, Scratchpad
from tilework.cli.contenders.dnnl import Dnnl, Handle
from tilework.cli.drivers.product import Factors, Product
from tilework.cli.drivers.quantized import with_test_data
from tilework.cli.quantization import QuantizeSrc, Scales, ZeroPoints
from tilework.cli.syntax import Integer, OptionalType, Tag, ThreeTypes, TwoMasks
from tilework.cli.tensor import Tensor, row_major
from tilework.cli.values import SmallIntegers
from tilework.errors import InvalidArguments


class Matmul(Product):
    primitive = tw.primitives.Matmul

    def factors(self, arrays: Mapping[str, Any]) -> Factors:
        return Factors(arrays["src"], arrays["weights"], arrays.get("bias"))

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        arguments = map(descs.get, ("src", "weights", "bias", "dst"))
        return dnnl.primitive_desc("matmul", dnnl.engine, *arguments, attr)


def parse(
    descriptor: str,
    *,
    dt: ThreeTypes = ("f32", "f32", "f32"),
    stag: Tag = "abx",
    wtag: Tag = "",
    dtag: Tag = "abx",
    bia_dt: OptionalType = None,
    bia_mask: Integer = 2,
    runtime_dims_masks: TwoMasks = (0, 0),
    attr_post_ops: PostOps = (),
    attr_fpmath: Fpmath = "strict",
    attr_scratchpad: Scratchpad = "library",
    attr_scales: Scales = (),
    attr_zero_points: ZeroPoints = (),
    attr_quantize_src: QuantizeSrc = None,
) -> Matmul:
    src, weights, dst = _shapes(descriptor)
    batch = row_major(len(dst) - 2)
    src_mask, weights_mask = runtime_dims_masks
    rows, columns = 1 << len(batch), 2 << len(batch)
    dst_mask = src_mask & ~columns | weights_mask & ~rows
    if not wtag:  # one matrix is a layer's weights, packed in advance; a batch of them is activations
        wtag = "any" if math.prod(weights[:-2]) == 1 and not weights_mask else "abx"

    scaled = SmallIntegers.for_weights(src[-1])
    arguments = {
        "src": Tensor(src, dt[0], stag, batch + "MK", runtime_mask=src_mask),
        "weights": Tensor(weights, dt[1], wtag, batch + "KN", scaled, weights_mask),
        "dst": Tensor(dst, dt[2], dtag, batch + "MN", runtime_mask=dst_mask),
    }
    if bia_dt:
        arguments["bias"] = arguments["dst"].broadcast(bia_mask, bia_dt)
    quantization = attr_scales + attr_zero_points
    attributes = Attributes(attr_post_ops, attr_fpmath, attr_scratchpad, quantization, attr_quantize_src)
    return Matmul(with_test_data(arguments, attributes), attributes)


def _shapes(descriptor: str) -> list[tuple[int, ...]]:
    shapes = syntax.shapes(descriptor)
    if len(shapes) not in (2, 3) or len(shapes[0]) < 2 or len(set(map(len, shapes))) > 1:
        raise InvalidArguments("expected shapes of equal rank, as in 10x30:30x20 or 2x10x30:1x30x20")
    src, weights = shapes[:2]
    if src[-1] != weights[-2]:
        raise InvalidArguments(f"src has {src[-1]} columns, but the weights have {weights[-2]} rows")
    if len(shapes) == 2:
        batch = (b if a == 1 else a for a, b in zip(src[:-2], weights[:-2], strict=True))
        shapes.append((*batch, src[-2], weights[-1]))
    return shapes
