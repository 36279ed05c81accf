"""One name for each element type, whichever array library it comes from."""

from contextlib import suppress
from typing import Any, Final, Literal, Protocol, TypeAlias

import numpy as np

from tilework.errors import InvalidArguments
from tilework.forking import cached_property

Kind: TypeAlias = Literal["float", "int", "uint", "bool"]


class DataType:
    """An element type. The instances below are the only ones, so compare them with `is`."""

    def __init__(self, name: str, bits: int, kind: Kind, numpy_name: str, dlpack_code: int) -> None:
        self.name: Final = name
        self.bits: Final = bits
        self.itemsize: Final = -(-bits // 8)
        self.kind: Final[Kind] = kind
        self.is_float: Final = kind == "float"
        self.dlpack: Final = (dlpack_code, bits)
        self.numpy_name: Final = numpy_name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.numpy_name in np.sctypeDict:
            return np.dtype(self.numpy_name)
        import ml_dtypes  # late, because loading it can take several times as long as loading NumPy

        scalar: type[np.generic] = getattr(ml_dtypes, self.numpy_name)
        return np.dtype(scalar)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        low = -(1 << self.bits - 1) if self.kind == "int" else 0
        return low, 1 if self.kind == "bool" else low + (1 << self.bits) - 1

    def holds(self, other: "DataType") -> bool:
        """Whether this integer type has every value of another."""
        return self.limits[0] <= other.limits[0] and other.limits[1] <= self.limits[1]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name  # pickle and copy take a string to mean "the global of this name"


class _TorchDType(Protocol):
    """Stands for `torch.dtype`, so that torch need not be installed."""

    @property
    def is_floating_point(self) -> bool: ...


DataTypeLike: TypeAlias = DataType | str | np.dtype[Any] | type | _TorchDType

# The last column is DLPack's DLDataTypeCode.
f64 = DataType("f64", 64, "float", "float64", 2)
f32 = DataType("f32", 32, "float", "float32", 2)
bf16 = DataType("bf16", 16, "float", "bfloat16", 4)
f16 = DataType("f16", 16, "float", "float16", 2)
f8_e4m3 = DataType("f8_e4m3", 8, "float", "float8_e4m3fn", 10)
f8_e5m2 = DataType("f8_e5m2", 8, "float", "float8_e5m2", 12)
e8m0 = DataType("e8m0", 8, "float", "float8_e8m0fnu", 14)  # a power of two, as the scale of a group
f4_e2m1 = DataType("f4_e2m1", 4, "float", "float4_e2m1fn", 17)
f4_in_byte = DataType("f4_in_byte", 8, "float", "float4_e2m1fn", 17)  # as NumPy holds it: in the low bits
s64 = DataType("s64", 64, "int", "int64", 0)
s32 = DataType("s32", 32, "int", "int32", 0)
s16 = DataType("s16", 16, "int", "int16", 0)
s8 = DataType("s8", 8, "int", "int8", 0)
u64 = DataType("u64", 64, "uint", "uint64", 1)
u32 = DataType("u32", 32, "uint", "uint32", 1)
u16 = DataType("u16", 16, "uint", "uint16", 1)
u8 = DataType("u8", 8, "uint", "uint8", 1)
s4 = DataType("s4", 4, "int", "int4", 0)
u4 = DataType("u4", 4, "uint", "uint4", 1)
boolean = DataType("boolean", 8, "bool", "bool", 6)

# The type of the empty descriptor. `data_type` refuses it.
undefined = DataType("undefined", 0, "uint", "void", 3)

_FLOATS = (f64, f32, bf16, f16, f8_e4m3, f8_e5m2, e8m0, f4_e2m1, f4_in_byte)
_SUPPORTED = (*_FLOATS, s64, s32, s16, s8, u64, u32, u16, u8, s4, u4, boolean)
WHOLE_BYTES = frozenset(dtype for dtype in _SUPPORTED if dtype.bits >= 8)
_SPELLINGS: dict[object, DataType] = {
    spelling: dtype for dtype in _SUPPORTED for spelling in (dtype, dtype.name, dtype.numpy_name)
}


def data_type(x: DataTypeLike) -> DataType:
    """The data type that `x` stands for: ours, NumPy's or torch's, as an object or by name."""
    try:
        return _SPELLINGS[x]
    except (KeyError, TypeError):
        pass

    if isinstance(x, type):
        with suppress(TypeError):  # abstract scalar types such as np.floating have no dtype
            return data_type(np.dtype(x))
    name = str(x).removeprefix("torch.")
    if name in _SPELLINGS:
        if isinstance(x, np.dtype):
            _SPELLINGS[x] = _SPELLINGS[name]  # printing a dtype takes microseconds, so do it once
        return _SPELLINGS[name]
    if isinstance(x, np.dtype) and not x.isnative:
        raise InvalidArguments(f"data type {name} is not in native byte order: cast with .astype({x.name!r})")
    raise InvalidArguments(f"unsupported data type {x!r}: expected one of {', '.join(map(str, _SUPPORTED))}")
