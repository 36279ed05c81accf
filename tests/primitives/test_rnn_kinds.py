import numpy as np
import pytest
import torch
from agreement import normal
from guard import guarded

import tilework as tw
from tilework.primitives import Rnn, RnnBackward
from tilework.specs.rnn import DIRECTIONS, GATES, RESULTS


def network(algorithm, direction, layers=2, steps=3, batch=4, hidden=19, state=19, extras=()):
    """The inputs, and the shapes of the results."""
    stack, gates = (layers, len(DIRECTIONS[direction])), len(GATES[algorithm])
    shapes = {
        "src": (steps, batch, state),
        "src_iter": (*stack, batch, state),
        "weights": (*stack, state, gates, hidden),
        "weights_iter": (*stack, state, gates, hidden),
        "bias": (*stack, gates + ("lbr" in algorithm), hidden),
    }
    more = {"weights_peephole": (*stack, 3, hidden), "weights_projection": (*stack, hidden, state)}
    shapes |= {name: more[name] for name in extras}
    shapes |= {"src_iter_c": (*stack, batch, hidden)} if algorithm == "lstm" else {}
    shapes |= {"attention": (steps, batch, 1)} if "augru" in algorithm else {}
    results = {f"dst{name[3:]}": shape for name, shape in shapes.items() if name.startswith("src")}
    results["dst"] = steps, batch, state * (1 + (direction == "concat"))
    return {name: normal(*shape, seed=n) / 4 for n, (name, shape) in enumerate(shapes.items())}, results


def described(arrays):
    return {name: tw.MemoryDesc(array.shape, array.dtype) for name, array in arrays.items()}


def passes(algorithm, direction, inputs, shapes):
    """Both descriptors, and all their arrays."""
    results = {name: np.full(shape, np.nan, np.float32) for name, shape in shapes.items()}
    forward = Rnn(algorithm, **described(inputs | results), direction=direction, training=True)
    gradients = {f"diff_{name}": normal(*shape, seed=9) for name, shape in shapes.items()}
    gradients |= {f"diff_{name}": x * np.nan for name, x in inputs.items() if name != "lengths"}
    workspace = {"workspace": np.full(forward.workspace_desc.shape, 0xFF, np.uint8)}
    return (
        forward,
        RnnBackward(hint=forward, **described(gradients)),
        inputs | results | gradients | workspace,
    )


@pytest.mark.parametrize(
    ("algorithm", "direction", "lengths", "options"),
    [
        ("rnn", "right2left", None, {}),
        ("lstm", "concat", [3, 0, 1, 2], {"state": 7, "extras": ("weights_peephole", "weights_projection")}),
        ("augru", "sum", [3, 0, 1, 2], {}),
        ("lbr_augru", "left2right", None, {"layers": 3}),
        ("rnn", "right2left", None, {"steps": 0}),
    ],
)
def test_both_passes_match_the_reference(algorithm, direction, lengths, options):
    inputs, shapes = network(algorithm, direction, **options)
    *pds, arrays = passes(
        algorithm, direction, inputs | ({"lengths": np.int32(lengths)} if lengths else {}), shapes
    )
    arrays = {name: guarded(array) for name, array in arrays.items()}
    padded = arrays["src"].copy()
    padded[2:, 1:] = np.nan if lengths else padded[2:, 1:]
    for pd in pds:
        pd.create().execute(**{name: arrays[name] for name in pd.arguments} | {"src": guarded(padded)})
        for name, exact in pd.spec.references(arrays).items():
            np.testing.assert_allclose(arrays[name], exact, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("algorithm", "order"), [("lstm", [0, 1, 2, 3]), ("lbr_gru", [1, 0, 2]), ("rnn", [0])]
)
def test_the_reference_matches_autograd(algorithm, order):
    options = {"state": 7, "extras": ("weights_projection",)} if algorithm == "lstm" else {}
    inputs, shapes = network(algorithm, "concat", layers=1, **options)
    forward, backward, arrays = passes(algorithm, "concat", inputs, shapes)
    leaves = {name: torch.tensor(x, dtype=torch.float64, requires_grad=True) for name, x in inputs.items()}
    with torch.enable_grad():
        flat = []
        for way in (0, 1):
            flat += [leaves[name][0, way][:, order].flatten(1).T for name in ("weights", "weights_iter")]
            bias = leaves["bias"][0, way]
            recurrent = torch.cat([0 * bias[:2], bias[3:]]) if algorithm == "lbr_gru" else 0 * bias
            flat += [bias[order].flatten(), recurrent.flatten()]
            flat += [leaves["weights_projection"][0, way].T] if options else []
        states = [leaves[name][0] for name in ("src_iter", "src_iter_c") if name in leaves]
        run = {"lstm": torch.lstm, "lbr_gru": torch.gru, "rnn": torch.rnn_tanh}[algorithm]
        results = run(leaves["src"], states if options else states[0], flat, True, 1, 0, False, True, False)
    given = [
        torch.tensor(arrays[f"diff_{name}"]).double().view(x.shape)
        for name, x in zip(RESULTS, results, strict=False)
    ]
    wanted = dict(zip(RESULTS, results, strict=False))
    wanted |= zip(
        (f"diff_{name}" for name in leaves),
        torch.autograd.grad(results, [*leaves.values()], given),
        strict=True,
    )
    for name, found in (forward.spec.references(arrays) | backward.spec.references(arrays)).items():
        np.testing.assert_allclose(found, wanted[name].detach().view(found.shape), atol=1e-12, err_msg=name)


def test_open_weights_are_packed_and_open_sizes_come_with_the_call():
    inputs, shapes = network("rnn", "left2right", layers=1)
    sequence, matrix = (
        tw.MemoryDesc((tw.RUNTIME, tw.RUNTIME, 19), "f32"),
        tw.MemoryDesc((1, 1, 19, 1, 19), "f32", "any"),
    )
    primitive = (pd := Rnn("rnn", sequence, matrix, matrix, sequence)).create()
    assert pd.weights_desc.blocks
    run = primitive.bind(
        **{name: primitive.make_memory(name, inputs[name]) for name in ("weights", "weights_iter")}
    )
    h, dst = 0, run(src=inputs["src"], dst=np.empty(shapes["dst"], np.float32))
    for x, found in zip(inputs["src"], dst, strict=True):
        h = np.tanh(x @ inputs["weights"][0, 0, :, 0] + (h + 0 * x) @ inputs["weights_iter"][0, 0, :, 0])
        np.testing.assert_allclose(found, h, atol=1e-6)


def test_mistakes_are_named():
    inputs, shapes = network("gru", "left2right")
    forward, _, arrays = passes("gru", "left2right", inputs, shapes)
    descs, other = described(inputs | {"dst": arrays["dst"]}), tw.MemoryDesc((5,), "u8")
    for message, call in {
        "unknown algorithm 'lsmt'": lambda: Rnn("lsmt", **descs),
        r"bias must have the shape \(2, 1, 4, 19\)": lambda: Rnn("lbr_gru", **descs),
        "attention goes with the AUGRU": lambda: Rnn("augru", **descs),
        "only an LSTM takes src_iter_c": lambda: Rnn("gru", **descs, src_iter_c=descs["src_iter"]),
        "a forward descriptor for training": lambda: RnnBackward(hint=Rnn("gru", **descs)),
        "workspace is 5:u8:a, but in the forward pass": lambda: RnnBackward(hint=forward, workspace=other),
        "src must be a memory descriptor": lambda: Rnn("gru", **descs | {"src": inputs["src"]}),
        "the backward pass has no argument 'dst'": lambda: RnnBackward(hint=forward, dst=descs["dst"]),
        "the backward pass has no output": lambda: RnnBackward(hint=forward, diff_dst=descs["dst"]),
        "no argument 'diff_scale'": lambda: RnnBackward(hint=forward, diff_scale=other),
    }.items():
        with pytest.raises(tw.InvalidArguments, match=message):
            call()


def test_int8_rounds_each_state_as_the_reference_does():
    inputs, shapes = network("lbr_gru", "sum")
    arrays = inputs | {
        name: np.empty(shape, np.uint8 if name == "dst" else np.float32) for name, shape in shapes.items()
    }
    arrays["src"] = (inputs["src"] * 100 + 120).astype(np.uint8)
    arrays |= {name: (inputs[name] * 100).astype(np.int8) for name in ("weights", "weights_iter")}
    scales = {"src": tw.Scales(), "weights": tw.Scales(mask=0b11000), "weights_iter": tw.Scales(mask=0b00011)}
    pd = Rnn(
        "lbr_gru",
        **described(arrays),
        direction="sum",
        attr=tw.Attr(scales=scales, zero_points={"src": tw.ZeroPoints()}),
    )
    arrays |= {
        f"{name}_scales": 0.01 + normal(*pd.arg_desc(f"{name}_scales").shape) / 1000 for name in scales
    }
    arrays["src_zero_points"] = np.full((1, 1, 1), 120, np.int32)
    pd.create().execute(**arrays)
    exact = pd.spec.references(arrays)
    np.testing.assert_array_equal(arrays["dst"], np.rint(exact["dst"]).clip(0, 255))
    np.testing.assert_allclose(arrays["dst_iter"], exact["dst_iter"], atol=1e-6)
