"""What only a real GPU's launches go through, with stand-ins for CUDA and for the compiled kernels."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from gpus import GPU, D

import tilework as tw
from tilework.gpu import launch
from tilework.gpu.device import Device, cuda_target
from tilework.gpu.interpreter import InterpretedDevice
from tilework.gpu.target import H100
from tilework.primitives import Reorder, dispatch

BASE = 1 << 40


@pytest.fixture
def cuda(monkeypatch):
    """PyTorch's streams, as mocks. `current` is the one in use."""
    state = SimpleNamespace(current=mock.Mock())

    @contextlib.contextmanager
    def using(stream):
        before, state.current = state.current, stream
        yield
        state.current = before

    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: state.current)
    monkeypatch.setattr(torch.cuda, "stream", using)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return state


def conversion(src):
    spec = Reorder(src, D(src.shape, "f16"), engine=GPU).spec
    return dispatch.walk(spec, H100, engine=GPU).schedule.steps


def test_a_kernel_runs_only_on_buffers_aligned_as_it_was_compiled_for(cuda, monkeypatch):
    def remainders(each):
        views = each.arguments["dst"], *each.arguments["inputs"]
        return [view.pointer.data_ptr() % 16 for view in views]

    def compile(each):
        compiled.append(assumed := remainders(each))
        return {each.grid: lambda *arguments, stream: launched.append(assumed == remainders(each))}

    monkeypatch.setattr(launch.Launch, "compile", compile)
    compiled, launched, steps = [], [], conversion(D((64,), "f32"))
    for aligned, shifted in (("src", "dst"), ("dst", "src"), ("src", "dst")):
        Device(0, H100, None).launch(steps, {aligned: BASE, shifted: BASE + 4}, [])
    assert compiled == [[4, 0], [0, 4]] and launched == [True] * 3


def test_work_on_another_stream_waits_for_its_inputs_and_keeps_them(cuda):
    device, tensor, earlier = Device(0, H100, None), mock.Mock(), tw.Event(object())
    current, aside = cuda.current, mock.Mock()
    event = device.submit(lambda: device.launch([], {}, [tensor]), SimpleNamespace(native=aside), [earlier])
    assert aside.mock_calls == [
        mock.call.wait_stream(current),
        mock.call.wait_event(earlier.native),
        mock.call.record_event(),
    ]
    assert event is aside.record_event.return_value
    device.launch([], {}, [tensor])
    tensor.record_stream.assert_called_once_with(aside)


def test_a_place_in_an_empty_tensor_is_null():
    launch.addresses.set({"src": 0})
    assert launch.Pointer("src", 64, D((), "f32").dtype).data_ptr() == 0


def test_more_programs_than_a_grid_holds_are_refused():
    with pytest.raises(tw.Unimplemented, match="more than 2,147,483,647 programs"):
        conversion(D((2**31, 2, 2), "f32", (16, 4, 1)))


def test_asking_without_a_c_compiler_names_what_is_missing(monkeypatch):
    driver = mock.Mock()
    driver.active.utils.get_device_properties.side_effect = RuntimeError("Failed to find C compiler")
    monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", mock.Mock())
    with pytest.raises(tw.Unimplemented, match="needs a C compiler"):
        cuda_target(0)


@pytest.mark.skipif(not isinstance(GPU.device, InterpretedDevice), reason="needs the interpreter")
def test_the_interpreter_refuses_a_cuda_tensor():
    on_cuda = type("OnCuda", (torch.Tensor,), {"is_cuda": True, "get_device": lambda self: 0})
    with pytest.raises(tw.InvalidArguments, match="x: Triton's interpreter cannot read a CUDA tensor"):
        tw.relu(torch.ones(3).as_subclass(on_cuda))
