import gc
import os

import numpy as np
import pytest
from jit.emulation import EMULATED, require_emulator

import tilework as tw
from tilework import jit

# Triton reads this when it is first imported, which any test that compiles a PyTorch model may cause.
if not os.path.exists("/dev/nvidiactl"):
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True, scope="session")
def private_kernel_cache(tmp_path_factory):
    """Tests compile everything afresh, share it between their processes, and leave the user's cache alone."""
    root = tmp_path_factory.getbasetemp()
    os.environ["TILEWORK_CACHE_DIR"] = str(
        (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "kernels"
    )


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """A full collection takes 0.4 s once PyTorch and transformers are loaded, unless they are frozen."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton would report its frozen objects as leaks


def _capped(request):
    before = jit.current_target()
    tw.set_max_isa(request.param.name)
    yield request.param
    tw.set_max_isa(before.name)


_FLOAT_TARGETS = [
    t
    for t in jit.host_targets()
    if not t.name.endswith(("_vnni", "_dot", "_i8mm")) or t is jit.host_targets()[-1]
]


def _repeats_another(item):
    """In f32 and f16, a target runs the same kernels as a better one of its width."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    target, dtype = parameters.get("target"), parameters.get("dtype")
    has_successor = target in _FLOAT_TARGETS[1:-1] and target.lanes == _FLOAT_TARGETS[-1].lanes
    return has_successor and isinstance(dtype, np.dtype) and dtype in (np.float32, np.float16)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not _repeats_another(item)]


@pytest.fixture(params=_FLOAT_TARGETS, ids=lambda target: target.name)
def target(request):
    """Runs a test on each instruction set that this machine has, less those that only add integer steps."""
    yield from _capped(request)


@pytest.fixture(params=jit.host_targets(), ids=lambda target: target.name)
def integer_target(request):
    """The same, with none left out."""
    yield from _capped(request)


@pytest.fixture(params=[*jit.host_targets(), *EMULATED], ids=lambda target: target.name)
def any_target(request):
    """For kernels that are called through `jit.kernels.run`: also those of other CPUs, under qemu."""
    if request.param in EMULATED:
        require_emulator(request.param)
    return request.param


@pytest.fixture
def set_threads():
    before = tw.get_num_threads()
    yield tw.set_num_threads
    tw.set_num_threads(before)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
