"""What the two sides of the call gate agree on: its limits, its links to CPython, and recipes."""

from tilework import jit
from tilework.jit import IntField, PointerField

MAX_ARGUMENTS = 512  # the weights of a fused model are among them
MAX_RESULTS = 32
ARENA_SLOT, NEW_SLOT = MAX_ARGUMENTS, MAX_ARGUMENTS + 1  # buffers that the gate itself allocates
NONE, ARGUMENT, NEW, NEW_TUPLE = range(4)  # what a call returns

MAX_RANK = 12


class PythonApi(jit.Record):
    Py_IncRef = PointerField()
    Py_DecRef = PointerField()
    PyBytes_FromStringAndSize = PointerField()
    PyCapsule_New = PointerField()
    PyDict_GetItem = PointerField()
    PyErr_Clear = PointerField()
    PyEval_RestoreThread = PointerField()
    PyEval_SaveThread = PointerField()
    PyLong_AsLongLongAndOverflow = PointerField()
    PyLong_FromLongLong = PointerField()
    PyObject_GetAttr = PointerField()
    PyObject_Vectorcall = PointerField()
    PyObject_VectorcallMethod = PointerField()
    PyTuple_New = PointerField()
    PyTuple_SetItem = PointerField()
    PyType_IsSubtype = PointerField()


class Links(PythonApi):
    """All that the gate calls or compares with."""

    PyArray_NewFromDescr = PointerField()
    PyArray_SetBaseObject = PointerField()
    clock = PointerField()
    take = PointerField()
    give_back = PointerField()
    release_capsule = PointerField()
    for_each = PointerField()
    hold = PointerField()
    thread_count = PointerField()
    none = PointerField()
    false = PointerField()
    ndarray_type = PointerField()
    memmap_type = PointerField()
    int_type = PointerField()
    float_type = PointerField()
    tuple_type = PointerField()
    list_type = PointerField()
    float32_type = PointerField()
    float64_type = PointerField()
    int32_type = PointerField()
    int64_type = PointerField()
    buffer_type = PointerField()
    supply = PointerField()
    # Until PyTorch has been met, the gate watches for it among the modules.
    modules = PointerField()
    torch_name = PointerField()
    requires_grad_name = PointerField()
    is_neg_name = PointerField()
    untyped_storage_name = PointerField()
    storage_offset_name = PointerField()
    nbytes_name = PointerField()
    is_grad_enabled = PointerField()
    increment_version = PointerField()
    tensor_to_dlpack = PointerField()
    tensor_from_dlpack = PointerField()
    parameter_type = PointerField()
    tensor_type = PointerField()
    size_type = PointerField()


class Recipe(jit.Record):
    """How to make the calls of one signature. Places are in words from the record's start."""

    signature = IntField()
    signature_length = IntField()
    table = IntField()
    hazards = IntField()
    hazard_count = IntField()
    is_brief = IntField()  # not worth releasing the GIL for
    holds_team = IntField()
    streams = IntField()
    arena_size = IntField()
    scratchpad_slot = IntField()
    scratchpad_offset = IntField()
    scratchpad_size = IntField()
    result = IntField()
    result_slot = IntField()
    written = IntField()  # the slots of the outputs that the caller gave
    written_count = IntField()
    new = IntField()
    new_count = IntField()
    label = PointerField()  # an object that ends the tuple of new outputs, or null


class New(jit.Record):
    """An output that the gate allocates: a NumPy array, or a tensor if it has no `numpy_dtype`."""

    size = IntField()
    ndim = IntField()
    shape = IntField()
    strides = IntField()
    numpy_dtype = PointerField()
    dlpack_dtype = IntField()


class Hazard(jit.Record):
    output = IntField()
    other = IntField()
    low = IntField()
    high = IntField()
    may_coincide = IntField()
