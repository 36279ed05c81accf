"""Every spelling of a data type leads to the one singleton, and the rest are refused helpfully."""

import copy
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from tilework import layout
from tilework.errors import InvalidArguments
from tilework.layout import data_type


@pytest.mark.parametrize(
    ("name", "scalar", "bits", "kind", "dlpack_code"),
    [
        ("f64", float, 64, "float", 2),
        ("f32", np.float32, 32, "float", 2),
        ("bf16", ml_dtypes.bfloat16, 16, "float", 4),
        ("f16", np.float16, 16, "float", 2),
        ("f8_e4m3", ml_dtypes.float8_e4m3fn, 8, "float", 10),
        ("f8_e5m2", ml_dtypes.float8_e5m2, 8, "float", 12),
        ("s64", np.longlong, 64, "int", 0),
        ("s32", np.int32, 32, "int", 0),
        ("s16", np.int16, 16, "int", 0),
        ("s8", np.int8, 8, "int", 0),
        ("u64", np.uint64, 64, "uint", 1),
        ("u32", np.uint32, 32, "uint", 1),
        ("u16", np.uint16, 16, "uint", 1),
        ("u8", np.uint8, 8, "uint", 1),
        ("s4", ml_dtypes.int4, 4, "int", 0),
        ("u4", ml_dtypes.uint4, 4, "uint", 1),
        ("boolean", bool, 8, "bool", 6),
    ],
)
def test_every_spelling(name, scalar, bits, kind, dlpack_code):
    dtype, numpy = getattr(layout, name), np.dtype(scalar)
    for spelling in (dtype, name, scalar, numpy, numpy.name, f"torch.{numpy.name}"):
        assert data_type(spelling) is dtype
    assert pickle.loads(pickle.dumps(dtype)) is copy.deepcopy(dtype) is dtype
    assert str(dtype) == repr(dtype) == dtype.name == name
    assert (dtype.bits, dtype.kind, dtype.is_float) == (bits, kind, kind == "float")
    assert (dtype.numpy, dtype.itemsize, dtype.dlpack) == (numpy, numpy.itemsize, (dlpack_code, bits))


@pytest.mark.parametrize("scalar", [np.float32, ml_dtypes.bfloat16])
def test_swapped_bytes_are_refused(scalar):
    with pytest.raises(InvalidArguments, match="byte order"):
        data_type(np.dtype(scalar).newbyteorder())


@pytest.mark.parametrize(
    "spelling",
    ["f33", "undefined", None, 4, [], np.complex64, np.floating, ml_dtypes.float8_e4m3, np.dtype("V2")],
)
def test_unknown_types_are_refused(spelling):
    with pytest.raises(InvalidArguments, match="unsupported data type"):
        data_type(spelling)


def test_ml_dtypes_loads_only_when_needed():
    script = """
import sys
from tilework.layout import MemoryDesc, bf16, f32
assert MemoryDesc((2,), f32.numpy) != MemoryDesc((2,), "bfloat16")
assert "ml_dtypes" not in sys.modules
assert bf16.numpy.name == "bfloat16"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
