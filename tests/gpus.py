"""What the GPU tests share. They run on a GPU if there is one, and else in Triton's interpreter."""

import ml_dtypes
import numpy as np
import pytest

import tilework as tw

pytest.importorskip("triton")

try:
    GPU = tw.Engine("gpu")
except tw.Unimplemented as reason:
    pytest.skip(f"{reason}; TRITON_INTERPRET=1 tests without a GPU", allow_module_level=True)
BF16 = ml_dtypes.bfloat16
D = tw.MemoryDesc
ROUNDING = {"f32": 1e-5, "f16": 1e-3, "bf16": 8e-3, "f8_e4m3": 0.07, "f8_e5m2": 0.13}


def place(values, desc, engine=GPU):
    """Memory that holds the values. NumPy lays out what it can, which is faster than interpreting."""
    if not (desc.is_plain and desc.size) or desc.dtype.bits < 8:
        return tw.reorder(values, tw.Memory(desc, engine=engine))
    staged = tw.Memory(desc)
    staged.numpy()[...] = values
    return tw.Memory(desc, engine.device.upload(staged.data))


def up(array, engine=GPU):
    """A tensor on the GPU, with the array's strides if they are dense."""
    desc = tw.Memory.from_array(array).desc
    return place(array, desc.with_layout(desc.tag), engine).tensor()


def down(item):
    desc = item.desc if isinstance(item, tw.Memory) else tw.Memory.from_array(item).desc
    return tw.reorder(item, np.empty(desc.shape, desc.dtype.numpy if desc.dtype.bits >= 8 else np.int8))


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def sample(name, desc):
    """Values that the argument's type holds."""
    rng = np.random.default_rng([*name.encode()])
    if not desc.dtype.is_float:
        low, high = desc.dtype.limits
        return rng.integers(max(low, -128), min(high, 255), desc.shape, np.int32, endpoint=True)
    values = (
        rng.uniform(0.5, 1.5, desc.shape) / 32 if name.endswith("scales") else rng.normal(size=desc.shape)
    )
    return values.astype(desc.dtype.numpy)


def assert_close(got, expected, tolerance):
    finite = np.abs(expected[np.isfinite(expected)])
    slack = tolerance * (finite.mean() if finite.size else 1)
    np.testing.assert_allclose(got.astype(np.float64), expected, rtol=tolerance, atol=slack)


def check(pd, tolerance=0.0, **given):
    """Runs a primitive on sample values, compares dst with the float64 reference, and gives its arguments."""
    primitive, spec = pd.create(), pd.spec
    values = {name: sample(name, desc) for name, desc in spec.descs.items()} | given
    arguments = primitive.make_arguments() | {name: place(values[name], spec[name]) for name in values}
    primitive.execute(**arguments).wait()
    dtype, got = spec["dst"].dtype, down(arguments["dst"])
    expected = np.broadcast_to(spec.reference(values), got.shape)
    if dtype.is_float:
        assert_close(got, expected, max(tolerance, ROUNDING[dtype.name]))
    else:
        np.testing.assert_allclose(got, np.clip(expected, *dtype.limits), rtol=0, atol=0.5 + tolerance)
    return values, arguments
