"""Small ONNX models, written as text, and their comparison with ONNX Runtime."""

import os

import numpy as np
import onnx
import onnx.parser
import pytest
from graphs import random

from tilework.graph.ops.leaves import Input, Pick
from tilework.graph.ops.views import View
from tilework.onnx import InferenceSession


def model(text, opset=17, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    parsed = onnx.parser.parse_model(header + text)
    parsed.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in weights.items()
    )
    return parsed


def matrix(*shape, seed=0):
    return random(*shape, seed=seed) / np.float32(shape[0] ** 0.5)


def onnxruntime(name="onnxruntime"):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return pytest.importorskip(name)


def expected(proto, feed):
    """From ONNX Runtime with its own rewrites off, since some of them lower the precision."""
    ort = onnxruntime()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(proto.SerializeToString(), options).run(None, feed)


def check(proto, *feeds, tolerance=1e-5):
    """Asserts that one session gives ONNX Runtime's results for each feed, and returns that session."""
    session = InferenceSession(proto)
    for feed in feeds:
        for found, wanted in zip(session.run(None, feed), expected(proto, feed), strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            if found.dtype.kind == "f":
                assert np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted)
            else:
                np.testing.assert_array_equal(found, wanted)
    return session


def operations(session, feed):
    """The names of the nodes that compute something."""
    nodes = session.translation(feed)[0].graph.nodes
    return [n.op.name for n in nodes if not n.is_constant and not isinstance(n.op, View | Input | Pick)]


def encoder(width=48):
    """A BERT layer as older exporters spell it: norms and GELU in parts, and shapes computed from shapes."""

    def norm(x, y):
        return f"""
            {y}_m = ReduceMean<axes=[-1]>({x})  {y}_d = Sub({x}, {y}_m)  {y}_s = Pow({y}_d, two)
            {y}_v = ReduceMean<axes=[-1]>({y}_s)  {y}_e = Add({y}_v, eps)  {y}_r = Sqrt({y}_e)
            {y}_n = Div({y}_d, {y}_r)  {y}_g = Mul({y}_n, gain)  {y} = Add({y}_g, bo)"""

    def heads(name, perm):
        return f"""
            {name}0 = MatMul(x, w{name})  {name}1 = Add(b{name}, {name}0)
            {name}2 = Reshape({name}1, split)  {name} = Transpose<perm={perm}>({name}2)"""

    text = f"""encoder (int64[batch, length] input_ids, int64[batch, length] mask)
    => (float[batch, length, {width}] y)
    <float one = {{1}}, float two = {{2}}, float half = {{0.5}}, float eps = {{1e-12}},
     float root = {{1.4142135}},
     float least = {{-3.4028234e38}}, float scale = {{3.4641016}}, int64 first = {{0}}, int64 second = {{1}},
     int64[2] tail = {{4, -1}}, int64[3] whole = {{0, 0, -1}}> {{
        shape = Shape(input_ids)  b = Gather(shape, first)  n = Gather(shape, second)
        b1 = Unsqueeze<axes=[0]>(b)  n1 = Unsqueeze<axes=[0]>(n)  split = Concat<axis=0>(b1, n1, tail)
        m0 = Unsqueeze<axes=[1, 2]>(mask)  m1 = Cast<to=1>(m0)  m2 = Sub(one, m1)  penalty = Mul(m2, least)
        x = Gather(table, input_ids)
        {heads("q", [0, 2, 1, 3])} {heads("k", [0, 2, 3, 1])} {heads("v", [0, 2, 1, 3])}
        s0 = MatMul(q, k)  s1 = Div(s0, scale)  s2 = Add(s1, penalty)  p = Softmax<axis=3>(s2)
        c0 = MatMul(p, v)  c1 = Transpose<perm=[0, 2, 1, 3]>(c0)  c2 = Reshape(c1, whole)
        o0 = MatMul(c2, wo)  o1 = Add(bo, o0)  o2 = Add(o1, x)  {norm("o2", "h")}
        u = MatMul(h, up)  g0 = Div(u, root)  g1 = Erf(g0)  g2 = Add(g1, one)
        g3 = Mul(u, g2)  g = Mul(g3, half)
        d0 = MatMul(g, down)  d1 = Add(d0, h)  {norm("d1", "y")}
    }}"""
    weights = {f"w{name}": matrix(width, width, seed=seed) for seed, name in enumerate("qkvo")}
    weights |= {name: random(width, seed=seed) for seed, name in enumerate(("bq", "bk", "bv", "bo", "gain"))}
    return model(text, 11, table=random(100, width), up=matrix(width, 96), down=matrix(96, width), **weights)


def tokens(batch, length):
    mask = np.ones((batch, length), np.int64)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": np.random.default_rng(length).integers(0, 100, (batch, length)), "mask": mask}


def cnn():
    text = """cnn (float[batch, 3, height, width] image) => (float[batch, 10] y) {
        a0 = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(image, stem, b)  a1 = Relu(a0)
        a = MaxPool<kernel_shape=[2, 2]>(a1)
        c0 = Conv<pads=[1, 1, 1, 1]>(a, inner, b)  c1 = Add(c0, a)  c = Relu(c1)
        d = Conv<group=16>(c, depthwise)
        e = GlobalAveragePool(d)  f = Flatten(e)  y = Gemm<transB=1>(f, head, shift)
    }"""
    shapes = {"stem": (16, 3, 3, 3), "inner": (16, 16, 3, 3), "depthwise": (16, 1, 3, 3), "head": (10, 16)}
    return model(
        text, b=random(16), shift=random(10), **{name: matrix(*shape) for name, shape in shapes.items()}
    )
