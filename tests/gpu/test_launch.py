"""What only a real GPU's launches go through, with stand-ins for CUDA and for the compiled kernels."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from gpus import GPU, D

import tilework as tw
from tilework.gpu import driver, launch
from tilework.gpu.device import Device, cuda_target
from tilework.gpu.interpreter import InterpretedDevice
from tilework.gpu.target import H100
from tilework.primitives import Reorder, dispatch

BASE = 1 << 40
DRIVER_CALLS = "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent_v2"


@pytest.fixture
def cuda(monkeypatch):
    """PyTorch's streams and CUDA's driver, as mocks. `current` is the one in use."""
    state = SimpleNamespace(current=mock.Mock())

    @contextlib.contextmanager
    def using(stream):
        before, state.current = state.current, stream
        yield
        state.current = before

    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: state.current)
    monkeypatch.setattr(torch.cuda, "stream", using)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    state.driver = mock.Mock(**{f"{name}.return_value": 0 for name in DRIVER_CALLS})
    monkeypatch.setattr(driver, "library", lambda: state.driver)
    return state


def conversion(src):
    spec = Reorder(src, D(src.shape, "f16"), engine=GPU).spec
    return [launch.launch_of(step) for step in dispatch.walk(spec, H100, engine=GPU).schedule.steps]


def test_a_kernel_runs_only_on_buffers_aligned_as_it_was_compiled_for(cuda, monkeypatch):
    def function(compiled, grid, arguments):
        dst, (src,) = arguments[:2]
        assumed.append(mine := {"dst": dst.pointer.data_ptr() % 16, "src": src.pointer.data_ptr() % 16})
        return SimpleNamespace(launch=lambda at, stream: fits.append(mine == {n: at[n] % 16 for n in at}))

    monkeypatch.setattr(launch.Launch, "compile", mock.Mock())
    monkeypatch.setattr(driver, "Function", function)
    assumed, fits, launches = [], [], conversion(D((64,), "f32"))
    for aligned, shifted in (("src", "dst"), ("dst", "src"), ("src", "dst")):
        Device(0, H100, None).launch(launches, {aligned: BASE, shifted: BASE + 4}, {}, [])
    assert assumed == [{"dst": 4, "src": 0}, {"dst": 0, "src": 4}] and fits == [True] * 3


def test_a_thread_without_the_context_borrows_it(cuda):
    def retain(handle, device):
        handle._obj.value = BASE
        return 0

    cuda.driver.cuDevicePrimaryCtxRetain.side_effect = retain
    Device(0, H100, None).launch([cuda.driver.kernel], {}, {}, [])
    calls = [name for name, *_ in cuda.driver.mock_calls]
    assert calls[-3:] == ["cuCtxPushCurrent_v2", "kernel.run", "cuCtxPopCurrent_v2"]


def test_work_on_another_stream_waits_for_its_inputs_and_keeps_them(cuda):
    device, tensor, earlier = Device(0, H100, None), mock.Mock(), tw.Event(object())
    current, aside = cuda.current, mock.Mock()
    event = device.submit(
        lambda: device.launch([], {}, {}, [tensor]), SimpleNamespace(native=aside), [earlier]
    )
    assert aside.mock_calls == [
        mock.call.wait_stream(current),
        mock.call.wait_event(earlier.native),
        mock.call.record_event(),
    ]
    assert event is aside.record_event.return_value
    device.launch([], {}, {}, [tensor])
    tensor.record_stream.assert_called_once_with(aside)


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
