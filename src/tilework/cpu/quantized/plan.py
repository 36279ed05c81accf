"""From the descriptors of a quantised product to its steps."""

import math
from collections.abc import Mapping

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.gemm.plan import merged_batch
from tilework.cpu.gemm.weights import panel_layout
from tilework.cpu.implementation import Schedule, Tensors, dense_where_open, require, require_types
from tilework.cpu.quantized import blocking, codes
from tilework.cpu.quantized.driver import QuantizedGemm
from tilework.cpu.quantized.form import Factor, Form, Matrices, Problem, Spans
from tilework.cpu.tensors import Tensor
from tilework.jit import Dot, View
from tilework.layout import RUNTIME, MemoryDesc, bf16, f4_in_byte, f8_e4m3, f8_e5m2, f16, f32, s8, u8
from tilework.runtime.steps import Address, Step, program
from tilework.specs.spec import Spec

PARAMETERS = ("src_scales", "src_zero_points", "weights_scales", "weights_zero_points")  # as in `Spans`


def _is_integer(spec: Spec) -> bool:
    return not spec["src"].dtype.is_float or bool(spec.attr.quantize_src)


def _dot(spec: Spec, target: jit.Target) -> Dot:
    src, weights, zero_points = spec["src"].dtype, spec["weights"].dtype, spec.attr.zero_points.get("weights")
    if _is_integer(spec):
        return jit.code_dot(target, src, weights)
    # bf16 holds every f8, and every whole number up to 256.
    is_small = zero_points is None or (zero_points.dtype.kind == weights.kind and zero_points.dtype.bits <= 8)
    is_narrow = src is bf16 or src.bits == 8 or spec.attr.fpmath in ("bf16", "any")
    return jit.choose_dot(target, bf16, bf16) if is_small and is_narrow else jit.FLOAT_DOT


def spans_of(spec: Spec) -> Spans:
    """For a product of src [..., M, K] and weights [..., K, N]."""
    found, k = dict.fromkeys(PARAMETERS, 0), spec["src"].shape[-1]
    for name, how in spec.attr.quantization:
        spans = list(how.spans(spec[name].ndim))
        if name != "dst":
            found[f"{name}_{how.field}"] = spans.pop(-1 if name == "src" else -2) or 0
        require(all(span in (None, 1) for span in spans), f"{name} has groups along another axis than K")
    if isinstance(spec.attr.quantize_src, int):
        found["src_scales"] = spec.attr.quantize_src
    return Spans._make(span if span and (k == RUNTIME or span < k) else 0 for span in found.values())


def _check_types(spec: Spec) -> None:
    require_types(spec, ["weights"], codes.CODES)
    require_types(spec, ["src"], (f32, bf16, f16, f8_e4m3, f8_e5m2, f4_in_byte, s8, u8))
    require_types(spec, set(spec.descs) - {"src", "weights"}, jit.CONVERTIBLE)
    weights, spans = spec["weights"].dtype, spans_of(spec)
    word = codes.per_word(weights)
    require(not (_is_integer(spec) and weights.is_float), f"integer rows do not suit {weights} weights")
    for name in {"src", "weights"} & set(spec.attr.zero_points):
        require(not spec[name].dtype.is_float, f"{name} is {spec[name].dtype}, which has no zero points")
    require(math.gcd(*spans) % word == 0, f"groups of {weights} weights must be multiples of {word}")
    if spec.attr.quantize_src:
        require(spans.a_scales in (0, math.gcd(*spans)), "the groups of src must divide those of the weights")


def _width(spec: Spec, target: jit.Target) -> int:
    """That of the panels that the weights are in, if tiles can be so wide. Otherwise the best."""
    weights = spec["weights"]
    given = dict(weights.blocks).get(weights.ndim - 1)
    if given and given % target.lanes == 0 and given <= codes.MOST_VECTORS * target.lanes:
        return given
    return codes.panel_width(target, weights.shape[-1], any(spans_of(spec)), _is_integer(spec))


def _is_transposed(src: MemoryDesc, target: jit.Target) -> bool:
    """Whether packing would gather rows that a reorder can move by whole vectors."""
    is_turned = src.is_plain and src.strides[-1] not in (0, 1) and src.strides[-2] == 1
    return is_turned and src.shape[-2] > target.lanes // 4 and src.shape[-1] > target.lanes // 4


def accept(spec: Spec, target: jit.Target) -> Spec:
    """For src [..., M, K] and weights [..., K, N]."""
    _check_types(spec)
    require(spec.is_runtime or not _is_transposed(spec["src"], target), "src is faster to transpose first")
    weights, spans = spec["weights"], dict(zip(PARAMETERS, spans_of(spec), strict=True))

    def in_panels(name: str) -> MemoryDesc:
        depth = codes.per_word(weights.dtype) if name == "weights" else 1
        return panel_layout(spec[name], _width(spec, target), depth)

    spec = dense_where_open(spec.replace(weights=in_panels("weights")) if weights.is_any else spec)
    for name, desc in spec.descs.items():
        in_tiles = name == "weights" or (name.startswith("weights") and (spans[name] or "zero" in name))
        if not desc.is_plain:
            wanted = in_tiles and in_panels(name)
            is_packed = wanted and desc == wanted.with_offset(desc.offset)
            require(is_packed and desc.offset * desc.dtype.bits % 8 == 0, f"{name} is blocked as {desc}")
        elif name == "weights":
            require(desc.dtype in (s8, u8), f"weights of {desc.dtype} must be packed")
        elif in_tiles:
            require(desc.strides[-1] == 1 or desc.shape[-1] == 1, f"{name} are not contiguous along N")
    return spec


def _strides(desc: MemoryDesc, batch: list[int]) -> tuple[int, ...]:
    """In bytes, over the whole batch. For a blocked matrix they lead only to the corners of blocks."""
    sizes = zip(desc.shape[:-2], desc.strides, strict=False)
    leading = [0] * (len(batch) + 2 - desc.ndim) + [0 if size == 1 else stride for size, stride in sizes]
    matrix = desc.strides[-2:]
    if not desc.is_plain:
        matrix = dict(desc.blocks)[desc.ndim - 1], desc.padded_shape[-2]
    return tuple(stride * desc.dtype.bits // 8 for stride in (*leading, *matrix))


def _views(tensors: Mapping[str, Tensor]) -> tuple[tuple[int, ...], int, dict[str, View]]:
    """The batch, the rows, and each tensor as seen from them. Batch axes that share B join the rows."""
    *batch, m, _ = tensors["dst"].desc.shape
    names = ["src", "weights", *(name for name in tensors if name not in ("src", "weights"))]
    strides = [_strides(tensors[name].desc, batch) for name in names]
    of_b = [name.startswith("weights") for name in names]
    axes, rows = merged_batch(batch, m, strides, of_b)
    views = {}
    for index, name in enumerate(names):
        buffer, desc, start = tensors[name]
        row_stride = strides[index][-2] if of_b[index] else rows.strides[index]
        steps = (*(axis.strides[index] for axis in axes), row_stride, strides[index][-1])
        views[name] = View(Address(buffer, start + desc.offset * desc.dtype.bits // 8), desc.dtype, steps)
    return tuple(axis.size for axis in axes), rows.size, views


def _in_corners(view: View, desc: MemoryDesc) -> View:
    """The class of a view that tiles address a panel at a time."""
    last = 0 if desc.is_plain and desc.shape[-1] == 1 else RUNTIME
    return View(jit.ADDRESS, view.dtype, (*[RUNTIME] * (len(view.strides) - 1), last))


def _as_matrix(tensor: Tensor, rows: int | None, columns: int | None) -> Tensor:
    """With its last two axes broadcast to these sizes, where they are given."""
    *leading, m, n = (1, 1, *tensor.desc.shape)[-max(tensor.desc.ndim, 2) :]
    return tensor.broadcast_to((*leading, m if rows is None else rows, n if columns is None else columns))


def schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    spans = spans_of(spec)
    # If K is 0 there are no groups, and so no parameters to read.
    tensors = {name: t for name, t in tensors.items() if t.desc.size or name not in PARAMETERS}
    by_name = dict(zip(PARAMETERS, spans, strict=True))
    factors = [name for name in PARAMETERS[::2] if name in tensors and not by_name[name]]
    formula, reads = spec.epilogue(factors)

    (m, n), k, weights = spec["dst"].shape[-2:], spec["src"].shape[-1], tensors["weights"].desc
    used = {name: tensors[name] for name in ("src", "weights", "dst")}
    for name in set(PARAMETERS) & set(tensors) - set(factors):
        used[name] = _as_matrix(tensors[name], m if name.startswith("src") else None, None)
    operands = [f"operand_{index}" for index in range(len(reads))]
    used |= {key: _as_matrix(tensors[name], m, n) for key, name in zip(operands, reads, strict=True)}
    batch, rows, views = _views(used)
    classes = {name: view.template() for name, view in views.items()}
    for name in {*PARAMETERS[2:], *([] if weights.is_plain else ["weights"])} & set(views):
        classes[name] = _in_corners(views[name], used[name].desc)

    def matrices(views: Mapping[str, View]) -> Matrices:
        a, b = (
            Factor(views[x], views.get(f"{x}_scales"), views.get(f"{x}_zero_points"))
            for x in ("src", "weights")
        )
        return Matrices(a, b, views["dst"], tuple(views[name] for name in operands))

    template = Problem((RUNTIME,) * len(batch), RUNTIME, RUNTIME, RUNTIME, matrices(classes))
    form = Form(
        target=target,
        dot=_dot(spec, target),
        codes=weights.dtype,
        nr=_width(spec, target),
        is_packed=not weights.is_plain,
        quantizes=bool(spec.attr.quantize_src),
        group=math.gcd(*spans),
        spans=spans,
        template=template,
    )
    return Schedule([_step(QuantizedGemm(form, formula), Problem(batch, rows, n, k, matrices(views)))])


def _step(kernel: QuantizedGemm, p: Problem) -> Step:
    form = kernel.form

    def scratch(threads: int) -> Mapping[str, int]:
        cut = blocking.block(form, p, threads)
        return sharing.for_all_threads(blocking.scratch(form, p, cut)._asdict(), cut.threads)

    def explain(threads: int) -> str:
        cut = blocking.block(form, p, threads)
        return (
            f"{form.mr}x{form.nr} tiles of {form.dot}, KC {cut.kc}, groups of {form.group or 'all K'}; "
            f"batch, rows and columns in {cut.batch_parts}x{cut.row_parts}x{cut.column_parts} tasks "
            f"on {cut.threads} of {threads} threads"
        )

    return Step(program(kernel, form.target), p, jit.known(blocking.cycles(form, p)), scratch, explain)
