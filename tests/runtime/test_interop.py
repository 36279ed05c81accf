import gc
import signal

import numpy as np
import pytest
from ops.samples import BF16, FLOATS, assert_exact, integers, wide
from runtime.fresh import run_python

import tilework as tw
from tilework.runtime import allocator


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def tensors(torch, rng):
    return [torch.tensor(integers(rng, (8, 8))) for _ in range(2)]


def values(tensor):
    return tensor.detach().double().numpy()


class Foreign:
    """An array of some other library, known only by DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16"])
def test_tensors_in_give_tensors_out(torch, tensors, name):
    dtype = getattr(torch, name)
    a, b = tensors[0].to(dtype)[1:, ::2], tensors[1].to(dtype).T[:4]
    for _ in range(2):
        result, out = tw.matmul(a, b), torch.full((8, 7), torch.nan).T
        assert (type(result), result.dtype, result.data_ptr() % 64) == (torch.Tensor, dtype, 0)
        assert tw.matmul(a, b, out=out) is out
        assert tw.matmul(a, b, out_dtype=torch.float16).dtype == torch.float16
        assert_exact(values(result), values(a) @ values(b))
        assert_exact(values(out), values(a) @ values(b))


def test_the_first_array_chooses_the_library(torch, tensors):
    a, b = tensors
    for _ in range(2):
        assert type(tw.matmul(a.numpy(), b)) is np.ndarray
        assert torch.equal(tw.matmul(a, b.numpy()), a @ b)
        assert torch.equal(tw.linear(a, tw.pack(b), epilogue=lambda v: a * v + b), a * (a @ b.T) + b)
        assert torch.equal(tw.maximum(0, a), a.relu())


def test_empty_scalar_and_expanded_tensors(torch, tensors):
    a, b = tensors
    for left, right in [
        (a[:0], b),
        (torch.empty(3, 0), torch.empty(0, 4)),
        (a[0], b[0]),
        (a[:1].expand(5, 8), b),
    ]:
        for _ in range(2):
            assert torch.equal(tw.matmul(left, right), left @ right)


def test_a_resulting_tensor_owns_its_shape_and_memory(torch, tensors):
    a, b = tensors
    results = [tw.matmul(a * scale, b) for scale in range(20)]
    tw.set_verbose("")  # forgets the recipes that they were made from
    gc.collect()
    assert all(torch.equal(result, a * scale @ b) for scale, result in enumerate(results))


def test_gradients_are_refused_in_grad_mode_only(torch, tensors):
    x, w = tensors
    for weight in (torch.nn.Parameter(w), w.clone().requires_grad_()):
        for mode in (torch.no_grad, torch.no_grad, torch.inference_mode):
            with mode():
                assert torch.equal(tw.linear(x, weight), x @ w.T)
                assert type(tw.linear(weight, x)) is torch.Tensor
            with pytest.raises(tw.InvalidArguments, match=r"linear: w: .*torch\.compile"):
                tw.linear(x, weight)


def test_a_parameter_is_read_live(torch, tensors):
    x, w = tensors
    weight = torch.nn.Parameter(w.clone(), requires_grad=False)
    for scale in (1, 2, 3):
        weight.data = w * scale
        assert torch.equal(tw.linear(x, weight), x @ w.T * scale)


def test_the_same_parameter_twice_and_as_the_output(torch, tensors):
    weight, other = map(torch.nn.Parameter, tensors)
    with torch.no_grad():
        for a, b in [(weight, weight), (weight, weight), (weight, other)]:
            assert torch.equal(tw.matmul(a, b), a @ b)
        assert tw.reorder(weight, weight) is weight


def test_a_tensor_without_strides_is_refused_when_given_twice(torch):
    for tensor in (torch.eye(3).to_sparse(), torch.eye(3).to_mkldnn()):
        with pytest.raises(tw.InvalidArguments, match="dense"):
            tw.add(tensor, tensor)


def test_tensors_whose_memory_is_not_their_values_are_refused(torch, tensors):
    a, b = tensors
    freed, freed_view, shrunk, shrunk_view = (x for _ in "ab" for x in (a.clone(), torch.cat([a, a])[8:]))
    for tensor, nbytes in [(freed, 0), (freed_view, 0), (shrunk, 16), (shrunk_view, 2 * a.nbytes - 1)]:
        tensor.untyped_storage().resize_(nbytes)
    for tensor, message in [
        (torch._neg_view(a), "negated"),
        (a.to("meta"), "on the CPU"),
        (a.to_mkldnn(), "dense"),
        (freed, "no storage"),
        (freed_view, "no storage"),
        (shrunk, "no storage"),
        (shrunk_view, "no storage"),
        (torch._efficientzerotensor(8, 8), "no storage"),
        (a.double(), r"\.float\(\)"),
    ]:
        for _ in range(2):
            tw.matmul(a, b)
            with pytest.raises(tw.InvalidArguments, match=f"matmul: a: .*{message}"):
                tw.matmul(tensor, b)


def test_autograd_notices_that_a_saved_tensor_was_overwritten(torch, tensors):
    a, b = tensors
    for _ in range(2):
        saved = torch.ones(8, 8)
        loss = (torch.nn.Parameter(a) * saved).sum()
        tw.matmul(a, b, out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        with torch.inference_mode():  # these tensors have no version
            assert torch.equal(tw.matmul(a, b, out=torch.ones(8, 8)), a @ b)


def test_overlap_across_libraries(tensors):
    a, b = tensors
    tw.matmul(a, b, out=a.numpy().copy())
    with pytest.raises(tw.InvalidArguments, match="out overlaps a"):
        tw.matmul(a, b, out=a.numpy())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_numpy_and_torch_share_a_memory_without_copies(torch, rng, dtype):
    array = integers(rng, (5, 6), dtype)[1:, ::2].T
    tensor = torch.from_dlpack(tw.Memory.from_array(array))
    back = tw.Memory.from_array(tensor).numpy()
    tensor += 1
    assert (tensor.data_ptr(), back.ctypes.data, back.dtype) == (array.ctypes.data, array.ctypes.data, dtype)
    assert_exact(back, values(tensor))
    assert_exact(array, values(tensor))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_any_dlpack_array(rng, dtype):
    a, out = integers(rng, (5, 6), dtype), integers(rng, (5, 5), BF16)
    left, right, foreign_out = (Foreign(tw.Memory.from_array(array)) for array in (a, a.T, out))
    for _ in range(2):
        assert_exact(tw.matmul(left, right), wide(a) @ wide(a).T)
        assert tw.matmul(left, right, out=foreign_out) is foreign_out
        assert_exact(out, wide(a) @ wide(a).T)
    out.flags.writeable = False
    with pytest.raises(tw.InvalidArguments, match="read-only"):
        tw.matmul(left, right, out=Foreign(tw.Memory.from_array(out)))


def test_a_library_with_a_namespace_gets_its_own_arrays_back(rng):
    class Standard(Foreign):
        from_dlpack = classmethod(lambda cls, producer: cls(producer))

        def __array_namespace__(self):
            return Standard

    a = integers(rng, (5, 5))
    for _ in range(2):
        result = tw.matmul(Standard(a), a)
        assert type(result) is Standard
        assert_exact(np.from_dlpack(result), wide(a) @ wide(a))


@pytest.mark.usefixtures("torch")
def test_torch_imported_after_the_first_call_lends_its_threads_until_a_fork(tmp_path):
    script = """
        import os, sys
        from tilework.runtime import threads

        multiply(), multiply()
        assert "torch" not in sys.modules
        import torch

        multiply()
        if "libgomp" in open("/proc/self/maps").read():
            assert threads.service.field("GOMP_parallel")
        a, b = torch.from_numpy(A), torch.from_numpy(B)
        for count in (1, 3, 2):
            tw.set_num_threads(count)
            assert torch.equal(tw.matmul(a, b), a @ b)
        if (child := os.fork()) == 0:
            os._exit(0 if multiply() else 1)
        assert os.waitpid(child, 0)[1] == 0
        kept_until_exit = tw.matmul(a, b)
    """
    run_python(tmp_path, script, TILEWORK_NUM_THREADS="2")


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer's signal")
@pytest.mark.parametrize("work", ["into a tensor", "freeing blocks"])
def test_ctrl_c_is_never_dropped(torch, work):
    a, out, raised = torch.ones(256, 256), torch.empty(256, 256), []
    call = {
        "into a tensor": lambda: tw.matmul(a, a, out=out),
        "freeing blocks": lambda: allocator.Block(100),
    }[work]

    def interrupt(*_):
        raised.append(True)
        raise KeyboardInterrupt

    call()
    gc.collect()  # other libraries' finalisers would drop it
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(30):
            raised.clear()
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                while not raised:
                    call()
    finally:
        signal.signal(signal.SIGALRM, previous)
