"""The public C layouts of CPython, NumPy and DLPack, as far as the call gate reads them."""

import ctypes

from tilework.jit import IntField, Pointer, PointerField, Record
from tilework.layout import s32

NPY_WRITEABLE = 0x400
DLPACK_CPU = 1

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def capsule_address(capsule: object, name: bytes | None) -> int:
    return int(_capsule_pointer(capsule, name))


def pointer_in(capsule: object, name: bytes | None, index: int) -> int:
    """One of the pointers in the table that a capsule holds."""
    return ctypes.c_int64.from_address(capsule_address(capsule, name) + 8 * index).value


class PyObject(Record):
    references = IntField()
    type = PointerField()


class PyTuple(PyObject):
    length = IntField()

    @property
    def items(self) -> Pointer:
        return self.pointer + tuple.__basicsize__


class PyList(PyObject):
    length = IntField()
    items = PointerField()


class NdArray(PyObject):
    data = PointerField()
    ndim = IntField(s32)
    shape = PointerField()
    strides = PointerField()
    base = PointerField()
    dtype = PointerField()
    flags = IntField(s32)


class NumPyDType(PyObject):
    scalar_type = PointerField()
    identity = IntField()  # kind, character code, byte order and type number


class DLTensor(Record):
    data = PointerField()
    device = IntField()  # the type in the low half, the index in the high
    ndim = IntField(s32)
    dtype = IntField(s32)  # code, bits and lanes
    shape = PointerField()
    strides = PointerField()
    byte_offset = IntField()


class DLManagedTensorVersioned(Record):
    """A `DLTensor` follows."""

    version = IntField()
    context = PointerField()
    deleter = PointerField()
    flags = IntField()
