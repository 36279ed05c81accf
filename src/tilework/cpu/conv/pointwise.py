"""A convolution of single taps as a matrix product, which reads plain weights and images in place."""

from typing import cast

from tilework import jit
from tilework.cpu.conv import staging
from tilework.cpu.conv.schedule import epilogue
from tilework.cpu.gemm.plan import gemm_step
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    dense_where_open,
    require,
    require_types,
)
from tilework.cpu.tensors import Tensor
from tilework.layout import MemoryDesc, bf16, f16, f32
from tilework.specs.convolution import ConvolutionSpec, DeconvolutionSpec
from tilework.specs.spec import Spec

_LONGEST_SUM = 1 << 40  # only a broadcast is longer, and the size of its scratch memory would overflow


def _accept(given: Spec, target: jit.Target) -> Spec:
    spec = cast(ConvolutionSpec, given)
    src, weights, dst = spec["src"], spec["weights"], spec["dst"]
    is_pointwise = all((a.kernel, a.stride, a.before, a.after) == (1, 1, 0, 0) for a in spec.window.axes)
    require(is_pointwise and spec.groups == 1, "there are several taps, strides, padding or groups")
    require(spec.algorithm in ("auto", "direct"), f"the algorithm is {spec.algorithm}")
    require(
        not spec.attr.quantization and spec.attr.fpmath == "strict", "the attributes change the arithmetic"
    )
    require_types(spec, ("src", "weights", "dst"), (f32, bf16, f16))
    require_types(spec, spec.descs, jit.CONVERTIBLE)
    require(src.is_plain and dst.is_plain and src.shape[1] <= _LONGEST_SUM, "src or dst is not plain")
    require(not any(desc.blocks for desc in spec.descs.values()) and not spec.form, "an argument is blocked")
    channels_last = staging.has_channels_last(src), staging.has_channels_last(dst)
    require(not (weights.is_any and any(channels_last)), "prepared weights suit channels-last images better")
    return dense_where_open(spec)


def _schedule(given: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    spec = cast(ConvolutionSpec, given)
    if spec["dst"].size == 0:
        return Schedule([])

    def by_pixel(image: Tensor) -> Tensor:
        return image._replace(desc=image.desc.permute([0, *range(2, image.desc.ndim), 1]))

    formula, operands = epilogue(spec, tensors)
    weights = tensors["weights"].desc
    matrix = MemoryDesc(weights.shape[:2], weights.dtype, weights.strides[:2], offset=weights.offset)
    b = tensors["weights"]._replace(
        desc=matrix if isinstance(spec, DeconvolutionSpec) else matrix.permute((1, 0))
    )
    dot = jit.choose_dot(target, spec["src"].dtype, weights.dtype)
    a, c = by_pixel(tensors["src"]), by_pixel(tensors["dst"])
    return Schedule([gemm_step(target, dot, a, b, c, formula, list(map(by_pixel, operands)))])


IMPLEMENTATION = Implementation("matmul", _accept, _schedule)
