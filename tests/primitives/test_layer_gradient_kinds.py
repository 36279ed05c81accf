"""The backward passes of convolution, deconvolution and inner product."""

import numpy as np
import pytest
from cpu.memories import buffer_of, laid_out, memory_holding, memory_of_nans
from ops.samples import assert_exact, assert_same_bits, integers, reals, wide

import tilework as tw
from tilework import primitives
from tilework.cpu.implementation import require
from tilework.specs.window import Window

BF16, F32 = tw.MemoryDesc((1,), "bf16").dtype.numpy, np.float32


class Layer:
    """A forward descriptor, with values for its arguments and for the gradient of its result."""

    def __init__(self, rng, kind, src, weights, fill=integers, dtype=F32, tag="axb", **geometry):
        self.kind, self.tag = kind, tag
        dst = src[0], weights[0]
        if kind != "InnerProduct":
            numbers = (
                geometry.get(name, usual) for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1))
            )
            window = Window.of(kind, src[2:], weights[2:], *numbers)
            dst += window.output_shape(kind, src[2:]) if kind == "Convolution" else ()
        if kind == "Deconvolution":
            dst = src[0], weights[1] * geometry.get("groups", 1), *window.transposed_shape(kind, src[2:])
        shapes = {"src": src, "weights": weights, "diff_dst": dst}
        self.values = {name: fill(rng, shape, dtype) for name, shape in shapes.items()}
        descs = (tw.MemoryDesc(shape, dtype, "any") for shape in shapes.values())
        self.hint = getattr(primitives, kind)(*descs, **geometry)

    def _like(self, name, tag):
        return tw.MemoryDesc(self.values[name].shape, self.values[name].dtype, tag)

    def _run(self, direction, inputs, outputs):
        memories = {name: memory_holding(self.values[name], tag) for name, tag in inputs.items()}
        memories |= {name: memory_of_nans(desc) for name, desc in outputs.items()}
        descs = {name: memory.desc for name, memory in memories.items()}
        self.pd = getattr(primitives, self.kind + direction)(**descs, hint=self.hint)
        self.pd.create().execute(**memories)
        self.memories, self.expected = memories, self.pd.spec.references(self.values)
        return {name: tw.reorder(memories[name]) for name in outputs}

    def data(self, weights_tag="abx"):
        inputs = {"diff_dst": self._tag("diff_dst"), "weights": self._tag("weights", weights_tag)}
        return self._run("BackwardData", inputs, {"diff_src": self._like("src", self.tag)})

    def weights(self, tag="axb"):
        bias = tw.MemoryDesc(self.values["diff_dst"].shape[1:2], "f32")
        outputs = {"diff_weights": self._like("weights", tag), "diff_bias": bias}
        return self._run("BackwardWeights", {name: self._tag(name) for name in ("src", "diff_dst")}, outputs)

    def _tag(self, name, tag=None):
        return self._like(name, tag or (self.tag if self.values[name].ndim > 2 else "ab")).tag

    def assert_exact(self, results):
        for name, result in results.items():
            assert_exact(result, self.expected[name])

    def error(self, results, name):
        return np.linalg.norm(wide(results[name]) - self.expected[name]) / np.linalg.norm(self.expected[name])


LAYERS = [  # the kind, the shapes of src and the weights, and the geometry
    ("Convolution", (2, 17, 8, 7), (19, 17, 3, 2), {"stride": 2, "padding": 1}),
    ("Convolution", (3, 3, 21), (19, 3, 5), {"stride": 3, "padding": 2}),
    ("Convolution", (1, 34, 4, 5, 6), (38, 17, 2, 3, 2), {"dilation": (1, 2, 3), "padding": 1, "groups": 2}),
    ("Convolution", (2, 35, 9, 8), (35, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 35}),
    ("Convolution", (2, 18, 6, 6), (36, 2, 3, 3), {"groups": 9}),
    ("Convolution", (3, 20, 9, 11), (20, 1, 2, 7), {"padding": (0, 3), "groups": 20}),
    ("Convolution", (3, 192, 7, 5), (64, 96, 1, 1), {"groups": 2}),
    ("Deconvolution", (2, 19, 4, 5), (19, 17, 3, 2), {"stride": 2, "padding": 1}),
    ("InnerProduct", (7, 5, 3, 2), (19, 5, 3, 2), {}),
]


@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_gradients_are_exact_and_the_references_are_autograds(rng, case):
    torch = pytest.importorskip("torch")
    kind, src, weights, geometry = case
    layer = Layer(rng, kind, src, weights, **geometry, **({"algorithm": "direct"} if geometry else {}))
    x, w, dy = (torch.from_numpy(wide(values)).requires_grad_() for values in layer.values.values())
    bias = torch.zeros(dy.shape[1], dtype=torch.float64, requires_grad=True)
    if kind == "InnerProduct":
        y = torch.nn.functional.linear(x.flatten(1), w.flatten(1), bias)
    else:
        name = f"conv{'_transpose' * (kind == 'Deconvolution')}{len(src) - 2}d"
        y = getattr(torch.nn.functional, name)(x, w, bias, **geometry)
    wanted = dict(
        zip(("diff_src", "diff_weights", "diff_bias"), torch.autograd.grad(y, (x, w, bias), dy), strict=True)
    )
    for run in (layer.data, layer.weights):
        layer.assert_exact(run())
        for name, expected in layer.expected.items():
            np.testing.assert_array_equal(expected, wanted[name])


@pytest.mark.parametrize("case", LAYERS[0:4:3], ids=str)
def test_weights_in_bf16_with_an_odd_number_of_pixels(rng, target, case):
    kind, src, weights, geometry = case
    layer = Layer(rng, kind, (3, src[1], 9, 8), weights, dtype=BF16, **geometry, algorithm="direct")
    layer.assert_exact(layer.weights())


@pytest.mark.parametrize(
    ("method", "src", "weights", "geometry"),
    [
        ("few_inputs", (2, 23, 5, 5), (41, 23, 5, 5), {"padding": 2}),
        ("few_inputs", (2, 15, 31, 31), (36, 5, 3, 3), {"stride": 2, "groups": 3}),
        ("depthwise", (2, 37, 19, 13), (37, 1, 3, 3), {"padding": 1, "groups": 37}),
        ("depthwise", (1, 128, 19, 7), (128, 1, 3, 3), {"padding": (2, 1), "groups": 128}),
        ("depthwise", (1, 9, 4, 9, 20), (9, 1, 2, 7, 5), {"padding": 3, "dilation": 2, "groups": 9}),
        ("small_groups", (2, 19, 70), (19, 1, 31), {"padding": 15, "groups": 19}),
        ("direct", (3, 100, 9, 9), (37, 100, 1, 1), {}),
    ],
)
def test_tiles_that_do_not_divide_the_weights(rng, set_threads, monkeypatch, method, src, weights, geometry):
    def only_the_method(family, families, offer_of):  # the cost model's choice depends on the CPU
        require(family == method, "another method is under test")
        return offer_of(family)

    monkeypatch.setattr("tilework.cpu.conv.gradient.plan.cheapest", only_the_method)
    set_threads(3)
    layer = Layer(rng, "Convolution", src, weights, **geometry, algorithm="direct")
    layer.assert_exact(layer.weights())
    assert layer.pd.impl_name.startswith(method)


def test_blocked_layouts_get_zeros_as_padding(rng):
    layer = Layer(rng, *LAYERS[0][:3], tag="aBcd8b", **LAYERS[0][3], algorithm="direct")
    results = layer.weights("ABcd4b4a")
    layer.assert_exact(results)
    assert_exact(buffer_of(layer.memories["diff_weights"]), laid_out(results["diff_weights"], "ABcd4b4a"))


@pytest.mark.parametrize(
    ("src", "weights", "geometry"),
    [
        ((32, 4, 32, 32), (8, 4, 1, 1), {"stride": 2}),
        ((4, 40, 30, 30), (70, 40, 3, 3), {"padding": 1, "algorithm": "winograd_4"}),
        ((1, 300, 9, 9), (270, 300, 3, 3), {"algorithm": "direct"}),
        ((4, 35, 30, 30), (35, 1, 3, 3), {"groups": 35}),
    ],
)
def test_the_weights_gradient_is_accurate_whatever_the_threads(rng, set_threads, src, weights, geometry):
    layer, results = Layer(rng, "Convolution", src, weights, reals, **geometry), []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(layer.weights())
        assert max(layer.error(results[-1], name) for name in layer.expected) < 5e-6
        for name in layer.expected:
            assert_same_bits(results[-1][name], results[0][name])


def test_winograd_keeps_what_is_not_finite_to_its_taps(rng):
    layer = Layer(rng, "Convolution", (2, 40, 9, 9), (70, 40, 3, 3), algorithm="winograd_4")
    layer.values["src"][1, 3, 0, 0], layer.values["diff_dst"][1, :, 0, 0] = np.inf, 1
    layer.assert_exact(results := layer.weights())
    assert layer.pd.impl_name.startswith("winograd")
    assert np.isinf(results["diff_weights"]).sum() == 70


def test_the_border_of_the_input_gradient(rng):
    def ones(rng, shape, dtype):
        return np.ones(shape, dtype)

    layer = Layer(rng, "Convolution", (1, 9, 32, 32), (3, 9, 5, 5), ones, stride=3, padding=1)
    covering = np.array([sum(0 <= pixel + 1 - 3 * window < 5 for window in range(10)) for pixel in range(32)])
    assert_exact(layer.data()["diff_src"], np.broadcast_to(3 * np.outer(covering, covering), (1, 9, 32, 32)))


@pytest.mark.parametrize("kind", ["Convolution", "InnerProduct"])
def test_an_empty_batch_gives_zeros(rng, kind):
    results = Layer(rng, kind, (0, 5, 3, 2), (19, 5, 3, 2)).weights()
    assert not any(result.any() for result in results.values())


def test_an_image_that_is_all_padding(rng):
    layer = Layer(rng, "Convolution", (2, 4, 0), (3, 4, 1), padding=1)
    assert layer.data()["diff_src"].shape == (2, 4, 0)
    layer.assert_exact(layer.weights())


def test_winograd_gives_way_where_it_suits_only_the_forward_pass():
    src, weights, dst = (tw.MemoryDesc(shape, "f32") for shape in ((1, 4, 5), (4, 4, 6), (1, 4, 18)))
    hint = primitives.Deconvolution(src, weights, dst, stride=3, algorithm="winograd")
    assert "winograd" not in primitives.DeconvolutionBackwardWeights(src, weights, dst, hint=hint).impl_name


def test_open_layouts_and_sizes(rng):
    image, weights = (
        tw.MemoryDesc((tw.RUNTIME, 17, 8, 7), "f32", "axb"),
        tw.MemoryDesc((19, 17, 3, 2), "f32", "any"),
    )
    result = tw.MemoryDesc((tw.RUNTIME, 19, 4, 4), "f32", "axb")
    hint = primitives.Convolution(image, weights, result, stride=2, padding=1, algorithm="direct")
    layer = Layer(rng, *LAYERS[0][:3], **LAYERS[0][3], algorithm="direct")
    wanted = layer.data() | layer.weights()
    src, diff_dst = (memory_holding(layer.values[name], "acdb") for name in ("src", "diff_dst"))

    data, diff_src = (
        primitives.ConvolutionBackwardData(image, weights, result, hint=hint).create(),
        memory_of_nans(src.desc),
    )
    data.execute(
        diff_dst=diff_dst, weights=data.make_memory("weights", layer.values["weights"]), diff_src=diff_src
    )
    assert_exact(tw.reorder(diff_src), wanted["diff_src"])
    pd = primitives.ConvolutionBackwardWeights(image, weights, result, hint=hint)
    pd.create().execute(
        src=src, diff_dst=diff_dst, diff_weights=(out := memory_of_nans(pd.diff_weights_desc))
    )
    assert_exact(tw.reorder(out), wanted["diff_weights"])


@pytest.mark.parametrize("kind", ["Convolution", "Deconvolution"])
def test_weights_prepared_for_the_forward_pass_are_refused(kind):
    image, weights = (tw.MemoryDesc(shape, "f32", "any") for shape in ((1, 64, 8, 8), (64, 32, 1, 1)))
    hint = getattr(primitives, kind)(image, weights, image, groups=2)
    backward = getattr(primitives, kind + "BackwardData")
    pd = backward(image, weights, image, hint=hint)
    assert pd.weights_desc.nbytes == hint.weights_desc.nbytes
    with pytest.raises(tw.InvalidArguments, match="weights must be"):
        pd.create().bind(weights=tw.Memory(hint.weights_desc))
    with pytest.raises(tw.InvalidArguments, match=r"only the forward pass takes.*\(64, 32, 1, 1\)"):
        backward(image, hint.weights_desc, image, hint=hint)


def test_arguments_must_fit_the_hint():
    src, weights, dst = (tw.MemoryDesc(shape, "f32") for shape in ((2, 4, 8), (6, 4, 3), (2, 6, 6)))
    hint, backward = primitives.Convolution(src, weights, dst), primitives.ConvolutionBackwardWeights
    with pytest.raises(tw.InvalidArguments, match="diff_dst must have the shape of the forward's"):
        backward(src, weights, src, hint=hint)
    with pytest.raises(
        tw.InvalidArguments, match=r"weights must have the shape \(6, 4, 3\).*diff_weights for"
    ):
        backward(src, dst, dst, hint=hint)
    with pytest.raises(tw.InvalidArguments, match="takes no post-ops"):
        backward(src, weights, dst, hint=hint, attr=tw.Attr([tw.post_ops.Sum()]))
    for wrong in (None, backward(src, weights, dst, hint=hint), primitives.Deconvolution(dst, weights, src)):
        with pytest.raises(tw.InvalidArguments, match="the hint must be a forward descriptor"):
            backward(src, weights, dst, hint=wrong)


@pytest.mark.parametrize("direction", ["Data", "Weights"])
def test_stochastic_rounding_gives_a_neighbour(rng, direction):
    layer = Layer(rng, *LAYERS[0][:3], reals, BF16, **LAYERS[0][3], algorithm="direct")
    (name, nearest), *_ = getattr(layer, direction.lower())().items()
    descs = {key: memory.desc for key, memory in layer.memories.items()}
    attr = tw.Attr(rounding={name: "stochastic"})
    pd = getattr(primitives, f"ConvolutionBackward{direction}")(**descs, hint=layer.hint, attr=attr)
    pd.create().execute(**layer.memories, rounding_seed=np.array([7]))
    found = wide(tw.reorder(layer.memories[name]))
    np.testing.assert_allclose(found, layer.expected[name], rtol=2**-7, atol=1e-5)
    assert (found != wide(nearest)).mean() > 0.1
