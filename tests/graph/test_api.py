"""`tw.graph`: partitions, compiling, executing, and what a user can get wrong."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import random
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from tilework.graph import Graph, LogicalTensor, Op, constant_cache
from tilework.graph.api.constants import shared
from tilework.specs.draws import Dropout

T = {name: LogicalTensor(name, "f32") for name in "abcdefy"}


def layer(rows=5, layout=None):
    """y = relu(x @ w) + r"""
    x, r = LogicalTensor("x", "f32", (rows, 16)), LogicalTensor("r", "f32", (rows, 24))
    graph = Graph()
    graph.add("Add", [T["b"], r], [LogicalTensor("y", "f32", layout=layout)])
    graph.add("MatMul", [x, LogicalTensor("w", "f32", (16, 24), constant=True)], [T["a"]])
    graph.add("ReLU", [T["a"]], [T["b"]])
    (partition,) = graph.get_partitions()
    return partition


def feeds(rows=5):
    return {"r": random(rows, 24), "x": random(rows, 16), "w": random(16, 24)}


def check(y, r, x, w):
    assert_allclose(y, np.maximum(x @ w, 0) + r, atol=1e-5)


def kinds(partitions):
    return [" ".join(op.kind for op in partition.ops) for partition in partitions]


def test_the_compiler_is_imported_on_first_use():
    script = "import sys, tilework as tw; assert 'tilework.graph' not in sys.modules; tw.graph.Graph"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_outputs_are_new_or_the_callers_with_any_strides():
    compiled, given = layer().compile(), feeds()
    assert [t.id for t in compiled.inputs] == ["r", "x", "w"]
    for _ in range(2):  # planned, and then repeated by the gate
        (y,) = compiled.execute(given)
        check(y, **given)
        whole = np.full((24, 11), np.nan, np.float32)
        view = whole.T[1::2]
        assert compiled.execute([*given.values()], [view])[0] is view
        check(view, **given)
        assert np.isnan(whole.T[::2]).all()
    assert len(compiled.profile(given).steps) == 1 and "epilogue" in compiled.draw()


def test_one_compilation_serves_named_sizes_from_several_threads():
    compiled = layer("rows").compile()

    def run(rows):
        check(*compiled.execute(feeds(rows)), **feeds(rows))

    run(3)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, [2, 7, 40, 9, 2]))
    assert len(compiled._compiled.translations) == 1
    run(0)
    assert compiled.query_logical_tensor("y", {"rows": 9}).desc == tw.MemoryDesc((9, 24), "f32")
    with pytest.raises(tw.InvalidArguments, match=r"'x'.*rows = 4; got f32 \(3, 16\)"):
        compiled.execute(feeds(4) | {"x": random(3, 16)})


def test_layouts_of_new_outputs():
    assert layer(layout="ba").compile().execute(feeds())[0].strides == (4, 20)
    image, weights = LogicalTensor(0, "f32", (1, 4, 5, 5)), LogicalTensor(1, "f32", (8, 4, 1, 1))
    op = Op(
        "Convolution",
        [image, weights],
        [LogicalTensor(2, "f32", layout="any")],
        data_format="NCX",
        weights_format="OIX",
    )
    assert Graph([op]).get_partitions()[0].compile().query_logical_tensor(2).desc.tag == "acdb"


def test_compile_takes_other_shapes():
    others = [LogicalTensor("x", "f32", (2, 16)), LogicalTensor("r", "f32", (2, 24))]
    check(*layer().compile(others).execute(feeds(2)), **feeds(2))


def test_in_place_pairs():
    compiled, given = layer().compile(), feeds()
    assert compiled.inplace_ports() == [("r", "y")]
    for _ in range(2):
        r = given["r"].copy()
        compiled.execute(given | {"r": r}, {"y": r})
        check(r, **given)
    both = np.zeros((5, 24), np.float32)
    with pytest.raises(tw.InvalidArguments, match="'y' overlaps tensor 'x'"):
        compiled.execute(given | {"x": both[:, :16]}, [both])


def test_constants_are_copied_shared_and_bounded(monkeypatch):
    constant_cache.clear()
    given = feeds()
    w = given.pop("w")
    mine = w.copy()
    first = layer().compile(constants={"w": mine})
    held = constant_cache.nbytes
    mine[0, 0] += 1  # the same array, changed
    second, third = (layer(rows).compile(constants={"w": array}) for rows, array in ((5, mine), (3, w)))
    assert constant_cache.nbytes == 2 * held > 0
    check(*first.execute(given), **given, w=w)
    check(*second.execute(given), **given, w=mine)

    node = weakref.ref(shared(w.copy()))
    del first, second, third
    gc.collect()
    assert node().forms
    monkeypatch.setattr(constant_cache, "capacity", held - 1)
    gc.collect()
    assert node() is None and constant_cache.nbytes == 0


def test_a_constant_without_a_value_is_read_afresh():
    compiled, given = layer().compile(), feeds()
    for _ in range(3):
        given["w"] += 1
        check(*compiled.execute(given), **given)


def test_the_callers_allocator_holds_the_temporaries():
    x, buffers = LogicalTensor("x", "f32", (8, 8)), []
    (partition,) = Graph(
        [Op("MatMul", [x, x], [T["a"]]), Op("MatMul", [T["a"], x], [T["y"]])]
    ).get_partitions()
    values = np.full((8, 8), 2, np.float32)
    compiled = partition.compile(allocator=lambda n: buffers.append(bytearray(n)) or buffers[-1])
    assert_array_equal(compiled.execute([values])[0], values @ values @ values)
    assert (values @ values).tobytes() in buffers[0]
    for bad, cause in ((bytes, "writable"), (lambda n: bytearray(n // 2), "bytes"), (lambda n: 7, "got int")):
        with pytest.raises(tw.InvalidArguments, match=cause):
            partition.compile(allocator=bad).execute([values])


def test_the_callers_allocator_holds_the_kernels_scratch():
    x, buffers = LogicalTensor("x", "f32", (200, 300)), []
    (partition,) = Graph([Op("MatMul", [x, x], [T["y"]], transpose_b=True)]).get_partitions()
    values = np.full(x.shape, 3, np.float32)
    compiled = partition.compile(allocator=lambda n: buffers.append(bytearray(n)) or buffers[-1])
    assert_array_equal(compiled.execute([values])[0], values @ values.T)
    assert values[0, :64].tobytes() in buffers[-1]  # a packed panel


def test_the_callers_allocator_holds_the_scratch_of_a_decomposed_attention():
    x, buffers = LogicalTensor("x", "f32", (4, 100, 300)), []
    scores = [Op("MatMul", [x, x], [T["a"]], transpose_b=True), Op("SoftMax", [T["a"]], [T["b"]], axis=-1)]
    graph = Graph([*scores, Op("Square", [T["b"]], [T["c"]]), Op("MatMul", [T["c"], x], [T["y"]])])
    (partition,) = graph.get_partitions()
    values = np.full(x.shape, 3, np.float32)
    compiled = partition.compile(allocator=lambda n: buffers.append(bytearray(n)) or buffers[-1])
    assert_allclose(compiled.execute([values])[0], values / 100, 1e-5)
    assert values[0, 0, :64].tobytes() in buffers[-1]  # a packed panel


def test_axes_and_sizes_may_be_tensors():
    x, values = LogicalTensor("x", "f32", (2, 3, 4)), np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    axes = LogicalTensor("axes", "s32", (1,), constant=True)
    (partition,) = Graph([Op("ReduceSum", [x, axes], [T["y"]])]).get_partitions()
    compiled, given = partition.compile(), np.int32([0])
    for given[0] in (1, 2, 0, -2, 1):
        assert_array_equal(compiled.execute([values, given])[0], values.sum(given[0]))
    assert compiled.query_logical_tensor("y", {"axes.0": -1}).shape == (2, 3)
    with pytest.raises(tw.InvalidArguments, match="axis"):
        compiled.execute([values, np.int32([3])])
    assert_array_equal(partition.compile(constants={"axes": given}).execute([values])[0], values.sum(1))

    halves, sizes = LogicalTensor("halves", "f32", (1,)), LogicalTensor("sizes", "s32")
    graph = Graph([Op("Add", [halves, halves], [T["a"]]), Op("TypeCast", [T["a"]], [sizes])])
    graph.add("Interpolate", [x, sizes], [T["y"]], mode="nearest", data_format="NCX")
    first, second = graph.get_partitions()
    resize = second.compile([LogicalTensor("sizes", "s32", (1,))])
    for factor in (2, 3):
        (size,) = first.compile().execute([np.float32([2 * factor])])
        assert_array_equal(resize.execute([values, size])[0], values.repeat(factor, 2))
    with pytest.raises(tw.InvalidArguments):
        resize.execute([values, np.int32([-1])])


def test_dropout_draws_what_the_attribute_does():
    kinds = {"x": ("f32", (9, 50)), "seed": ("s64", ()), "offset": ("s32", (1,)), "p": ("f32", (1,))}
    inputs = [LogicalTensor(id, *kind) for id, kind in kinds.items()]
    (partition,) = Graph([Op("Dropout", inputs, [T["y"], LogicalTensor("mask", "u8")])]).get_partitions()
    compiled, x = partition.compile(), random(9, 50)
    for seed, offset, p in ((7, 0, 0.5), (7, 3, 0.5), (-8, 3, 0.75), (7, 0, 0)):
        y, mask = compiled.execute([x, np.array(seed), np.int32([offset]), np.float32([p])])
        assert_array_equal(mask, Dropout(p).kept(x.shape, {"dropout_seed": seed, "dropout_offset": offset}))
        assert_array_equal(y, x * mask / (1 - p))
    with pytest.raises(tw.InvalidArguments, match="from 0 to 1"):
        compiled.execute([x, np.array(1), np.int32([0]), np.float32([2])])


def test_unsupported_operations_are_alone_and_partitions_have_no_cycle():
    x, codes = LogicalTensor("x", "f32", (4,)), LogicalTensor("q", "s8", (4,))
    graph = Graph()
    graph.add("Dequantize", [codes], [T["e"]], scales=[0.5])
    graph.add("ReLU", [x], [T["a"]])
    graph.add("Wildcard", [T["a"]], [T["b"]])
    graph.add("Exp", [T["a"]], [T["c"]])
    graph.add("Add", [T["b"], T["c"]], [T["d"]])
    graph.add("Multiply", [T["d"], T["e"]], [T["y"]])
    graph.add("End", [T["d"]])
    first, theirs, last = partitions = graph.get_partitions()
    assert kinds(partitions) == ["ReLU Exp", "Wildcard", "Dequantize Add Multiply"]
    assert [p.is_supported for p in partitions] == [True, False, True]
    assert [t.id for t in first.outputs + last.outputs] == [*"acdy"]
    assert len(graph.get_partitions("debug")) == 6
    with pytest.raises(tw.Unimplemented, match="Wildcard"):
        theirs.compile()
    with pytest.raises(tw.InvalidArguments, match="'b': an input needs a shape"):
        last.compile()

    a, c = first.compile().execute([random(4)])
    compiled = last.compile([LogicalTensor(name, "f32", (4,)) for name in "bc"])
    d, y = compiled.execute({"q": np.full(4, 6, np.int8), "b": -a, "c": c})
    assert_allclose([d, y], [np.exp(a) - a, 3 * (np.exp(a) - a)], 1e-6)


def test_tensors_in_give_tensors_out():
    torch = pytest.importorskip("torch")
    compiled = layer().compile()
    for _ in range(2):
        (y,) = compiled.execute({name: torch.from_numpy(array) for name, array in feeds().items()})
        check(y.numpy(), **feeds())


def compiled(*ops):
    return Graph(ops).get_partitions()[0].compile()


X = LogicalTensor("x", "f32", (2, 3))
MISTAKES = {
    "is it MatMul": lambda: Op("MatMull", [X, X], [T["y"]]),
    "inputs must be 2 to 3, got 1": lambda: Op("MatMul", [X], [T["y"]]),
    "list of logical tensors": lambda: Op("ReLU", X, [T["y"]]),
    "unknown attribute 'transposed'": lambda: Op("MatMul", [X, X], [T["y"]], transposed=True),
    "alpha is required": lambda: Op("Elu", [X], [T["y"]]),
    "axis must be an integer, got 1.5": lambda: Op("SoftMax", [X], [T["y"]], axis=1.5),
    "one of NXC, NCX": lambda: Op("BiasAdd", [X, X], [T["y"]], data_format="NHWC"),
    "from 0 up": lambda: LogicalTensor(0, "f32", (-1, 2)),
    "needs 2 strides": lambda: LogicalTensor(0, "f32", (1, 2), (1,)),
    "unsupported data type": lambda: LogicalTensor(0, "f33"),
    "cycle: ReLU -> Exp -> ReLU": lambda: compiled(
        Op("ReLU", [T["a"]], [T["b"]]), Op("Exp", [T["b"]], [T["a"]])
    ),
    "both ReLU and Exp write it": lambda: Graph([Op(kind, [X], [T["y"]]) for kind in ("ReLU", "Exp")]),
    "it is both f32": lambda: Graph([Op("Add", [X, LogicalTensor("x", "bf16")], [T["y"]])]),
    "MatMul 'qk': matmul: .* cannot be multiplied": lambda: compiled(
        Op("MatMul", [X, X], [T["y"]], name="qk")
    ),
    r"given as \(3, 2\), but ReLU makes": lambda: compiled(
        Op("ReLU", [X], [LogicalTensor(1, "f32", (3, 2))])
    ),
    "2 outputs are more": lambda: compiled(Op("ReLU", [X], [T["a"], T["b"]])),
    "not declared constant": lambda: layer().compile(constants={"x": random(5, 16)}),
    r"'w': it must be f32 \(16, 24\)": lambda: layer().compile(constants={"w": random(24, 16)}),
    "the 3 inputs": lambda: layer().compile().execute([random(5, 24)]),
    "'x': expected an array, got NoneType": lambda: layer().compile().execute({"r": random(5, 24)}),
    "got f16": lambda: layer().compile().execute(feeds() | {"x": random(5, 16, dtype="f16")}),
    r"'y': it must be a strided f32 \(5, 24\)": lambda: layer().compile().execute(feeds(), [random(5, 23)]),
    "'y' is read-only": lambda: layer().compile().execute(feeds(), [np.broadcast_to(np.float32(0), (5, 24))]),
    "a value for each of": lambda: layer("rows").compile().query_logical_tensor("y"),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_mistakes_name_their_cause(cause):
    with pytest.raises(tw.InvalidArguments, match=cause):
        MISTAKES[cause]()


def test_axes_as_a_tensor_are_replayed_by_their_values(monkeypatch):
    x, axes = LogicalTensor("x", "f32", (2, 3)), LogicalTensor("axes", "s32", (1,))
    (partition,) = Graph([Op("ReduceSum", [x, axes], [T["y"]])]).get_partitions()
    compiled, values, given = partition.compile(), np.float32([[1, 2, 3], [4, 5, 6]]), np.int32([0])
    for wrong in (np.float32([1]), np.int32([0, 1]), None):
        with pytest.raises(tw.InvalidArguments, match="tensor 'axes'"):
            compiled.execute([values, wrong])
    for turn, given[0] in enumerate((0, 1, 0, 1)):
        if turn == 2:
            monkeypatch.delattr("tilework.graph.calling.Binding")
        assert_array_equal(compiled.execute([values, given])[0], values.sum(given[0]))


def test_axes_that_could_be_mistaken_for_others_are_refused():
    x, (a, b) = LogicalTensor("x", "f32", (2, 3)), (LogicalTensor(id, "s32", (1,)) for id in (1, "1"))
    with pytest.raises(tw.InvalidArguments, match="both as an input and as an attribute"):
        Op("ReduceSum", [x, a], [T["y"]], axes=[0])
    graph = Graph([Op("ReduceSum", [x, a], [T["y"]]), Op("ReduceSum", [x, b], [T["a"]])])
    with pytest.raises(tw.InvalidArguments, match="another size too"):
        graph.get_partitions()[0].compile()
