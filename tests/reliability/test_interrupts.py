"""Ctrl-C in the middle of a run, through each front end."""

import _thread
import gc
import signal
import threading

import numpy as np
import pytest

from tilework.graph import Graph, LogicalTensor

STEPS = 20


def session():
    onnx = pytest.importorskip("tilework.onnx")
    from onnx_models import model

    lines = " ".join(f"v{step + 1} = MatMul(v{step}, v0)" for step in range(STEPS))
    run = onnx.InferenceSession(model(f"g (float[n, n] v0) => (v{STEPS}) {{ {lines} }}")).run
    return lambda x: run(None, {"v0": x})[0]


def partition():
    graph, values = Graph(), [LogicalTensor(step, "f32", ("n", "n")) for step in range(STEPS + 1)]
    for step in range(STEPS):
        graph.add("MatMul", [values[step], values[0]], [values[step + 1]])
    compiled = graph.get_partitions()[0].compile()
    return lambda x: compiled.execute([x])[0]


def optimized():
    torch = pytest.importorskip("torch")
    from tilework.torch import optimize

    class Power(torch.nn.Module):
        def forward(self, x):
            y = x
            for _ in range(STEPS):
                y = y @ x
            return y

    fast = optimize(Power())
    return lambda x: fast(torch.from_numpy(x)).numpy()


@pytest.mark.parametrize("front_end", [session, partition, optimized])
def test_a_run_that_is_interrupted_can_be_followed_by_others(front_end):
    run, shift = front_end(), np.roll(np.eye(7, dtype=np.float32), 1, 0)
    expected = np.linalg.matrix_power(shift, STEPS + 1)
    np.testing.assert_array_equal(run(shift), expected)
    large = np.eye(512, dtype=np.float32)
    run(large)
    gc.collect()  # Python drops an interrupt that it raises in a finaliser
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    timer = threading.Timer(0.05, _thread.interrupt_main)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            for _ in range(1000):
                run(large)
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)
    np.testing.assert_array_equal(run(shift), expected)
