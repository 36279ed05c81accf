import numpy as np
import pytest
from cpu.memories import buffer_of, laid_out, memory_holding, memory_of_nans
from guard import guarded
from ops.samples import assert_close, assert_exact, integers, reals

import tilework as tw
from tilework import jit
from tilework.layout import sizes
from tilework.primitives import Convolution, Deconvolution, dispatch
from tilework.specs.convolution import ConvolutionSpec, DeconvolutionSpec
from tilework.specs.window import Window


def open_layouts(*shapes, dtype="f32"):
    return [tw.MemoryDesc(shape, dtype, "any") for shape in shapes]


def run(pd, **values):
    primitive = pd.create()
    arguments = primitive.make_arguments(**values)
    primitive.execute(**arguments)
    return tw.reorder(arguments["dst"])


@pytest.mark.parametrize(
    ("src", "weights", "groups", "name"),
    [
        ((1, 64, 56, 56), (64, 64, 3, 3), 1, "winograd"),
        ((1, 2, 56, 56), (64, 2, 1, 9), 1, "few_inputs"),
        ((1, 256, 56, 56), (3, 256, 3, 3), 1, "few_outputs"),
        ((1, 64, 56, 56), (64, 2, 3, 3), 32, "small_groups"),
        ((1, 64, 56, 56), (64, 64, 1, 1), 1, "direct"),
    ],
)
def test_the_cost_model_chooses_and_explains(src, weights, groups, name):
    pd = Convolution(*open_layouts(src, weights, (1, weights[0], 56, 56)), padding="same", groups=groups)
    assert pd.impl_name.startswith(name)
    assert pd.src_desc.tag == pd.dst_desc.tag == "acdb"
    assert "refused by matmul" in pd.explain()


def test_the_algorithm_overrides_the_cost_model():
    descs = open_layouts((1, 2048, 3, 3), (512, 2048, 3, 3), (1, 512, 1, 1))
    assert "cycles, and direct" in Convolution(*descs).explain()
    assert "F(2x2, 3x3)" in Convolution(*descs, algorithm="winograd_2").explain()
    with pytest.raises(tw.Unimplemented, match="winograd: a stride is above 2"):
        Convolution(*descs, stride=3, algorithm="winograd")


def test_a_blocked_image_with_a_sum(rng):
    values = {"src": integers(rng, (2, 17, 5, 5)), "weights": integers(rng, (20, 17, 3, 3))}
    values["dst"] = integers(rng, (2, 20, 3, 3))
    tags = {"src": "aBcd8b", "weights": "ABcd4b4a", "dst": "aBcd16b"}
    memories = {name: memory_holding(values[name], tag) for name, tag in tags.items()}
    attr = tw.Attr([tw.post_ops.Sum(2), tw.post_ops.Prelu(2)])
    pd = Convolution(*(memory.desc for memory in memories.values()), algorithm="direct", attr=attr)
    slopes = integers(rng, (1, 20, 1, 1))
    pd.create().execute(**memories, post_op_1=slopes)
    expected = pd.spec.reference(values | {"post_op_1": slopes}).astype(np.float32)
    assert_exact(buffer_of(memories["dst"]), laid_out(expected, tags["dst"]))


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_sizes_left_open_share_the_prepared_weights(rng, algorithm):
    image, w = (
        tw.MemoryDesc((tw.RUNTIME, 20, tw.RUNTIME, tw.RUNTIME), "f32", "acdb"),
        reals(rng, (20, 20, 3, 3)),
    )
    primitive = Convolution(image, *open_layouts(w.shape), image, padding=1, algorithm=algorithm).create()
    convolve = primitive.bind(weights=primitive.make_memory("weights", w))
    for shape in ((1, 20, 1, 2), (3, 20, 9, 14)):
        x = reals(rng, shape)
        src = memory_holding(x, "acdb")
        result = convolve(src=src, dst=memory_of_nans(src.desc))
        assert_close(result, tw.conv(x, w, padding=1, algorithm="direct"), 1e-4)


@pytest.mark.parametrize(
    ("kind", "types", "channels", "masks"),
    [
        (Convolution, "u8 s8 u8", (1, 21, 70), {"src": 0, "dst": 0}),
        (Convolution, "s8 s8 s32", (1, 3, 20), {"src": 0}),
        (Convolution, "u8 s8 s32", (1, 3, 20), {"src": 0, "weights": 0}),
        (Convolution, "u8 u8 f32", (2, 21, 70), {"src": 2, "weights": 1}),
        (Convolution, "s8 u8 s32", (4, 4, 4), {"src": 2}),
        (Convolution, "s8 s8 s32", (1, 130, 3), {"src": 2}),
        (Deconvolution, "u8 s8 s8", (1, 21, 20), {"src": 0, "weights": 2, "dst": 2}),
    ],
    ids=str,
)
def test_zero_points_are_right_at_the_borders(rng, kind, types, channels, masks):
    (groups, inputs, outputs), transposed = channels, kind is Deconvolution
    shapes = {
        "src": (2, groups * inputs, 4, 5),
        "weights": (groups * inputs, outputs, 3, 3) if transposed else (groups * outputs, inputs, 3, 3),
        "dst": (2, groups * outputs, *((5, 7) if transposed else (3, 4))),
    }
    descs = [
        tw.MemoryDesc(shape, dtype, "any")
        for shape, dtype in zip(shapes.values(), types.split(), strict=True)
    ]
    scales = {} if "s32" in types else {"src": 0, "weights": 1 + transposed, "dst": 0}
    pd = kind(*descs, stride=2, padding=2, groups=groups, attr=tw.Attr(scales=scales, zero_points=masks))
    values = {}
    for name, desc in zip(shapes, descs, strict=True):
        limits = np.iinfo(desc.dtype.numpy if desc.dtype.bits == 8 else np.int8)
        values[name] = rng.integers(limits.min, limits.max + 1, desc.shape).astype(desc.dtype.numpy)
        if name in masks:
            shape = pd.arg_desc(f"{name}_zero_points").shape
            values[f"{name}_zero_points"] = rng.integers(limits.min, limits.max + 1, shape).astype(np.int32)
        if name in scales:
            powers = rng.integers(-1, 2, pd.arg_desc(f"{name}_scales").shape) + 12 * (name == "dst")
            values[f"{name}_scales"] = np.exp2(powers).astype(np.float32)
    expected, result = pd.spec.reference(values), run(pd, **values)
    if result.itemsize == 1:
        expected = np.rint(expected).clip(np.iinfo(result.dtype).min, np.iinfo(result.dtype).max)
    assert len(np.unique(expected)) > 20
    assert_exact(result, expected)


def test_a_zero_point_must_fit_its_type():
    src, weights, dst = (
        tw.MemoryDesc(shape, dtype, "any")
        for shape, dtype in (((1, 20, 4), "u8"), ((20, 20, 3), "s8"), ((1, 20, 2), "s32"))
    )
    pd = Convolution(src, weights, dst, attr=tw.Attr(zero_points={"src": 0}))
    with pytest.raises(tw.InvalidArguments, match="a zero point of src is -3, which its type cannot hold"):
        run(pd, src_zero_points=guarded(np.full((1, 1, 1), -3, np.int32)))


@pytest.mark.parametrize(
    ("kind", "channels", "kernel", "stride", "layout"),
    [
        (ConvolutionSpec, 3, 7, 2, None),
        (ConvolutionSpec, 64, 3, 1, "acdb"),
        (ConvolutionSpec, 64, 1, 2, "acdb"),
        (DeconvolutionSpec, 64, 3, 2, "acdb"),
    ],
)
def test_a_plan_serves_neighbouring_sizes(kind, channels, kernel, stride, layout):
    batch, side = sizes.symbol("batch"), sizes.symbol("side")
    with sizes.assuming({batch: 21, side: 57}) as assumptions:
        window = Window.of("test", (side, side), kernel, stride, kernel // 2)
        image = (window.transposed_shape if kind is DeconvolutionSpec else window.output_shape)(
            "", (side, side)
        )
        src = tw.MemoryDesc((batch, channels, side, side), "f32", layout)
        weights, dst = open_layouts((64, channels, kernel, kernel), (batch, 64, *image))
        assert dispatch.walk(
            kind(None, window, src=src, weights=weights, dst=dst), jit.current_target()
        ).schedule
    other = sizes.Assumptions({batch: 22, side: 58})
    for guard in assumptions.guards.values():
        difference = other.value(guard.difference)
        assert {"==": difference == 0, "!=": difference != 0, ">=": difference >= 0}[guard.relation], guard
