"""Reorder, and the operations that are stated as formulas: eltwise, binary, softmax and the norms."""

from tilework import expr
from tilework.cpu.formulas import like_the_others
from tilework.cpu.implementation import Schedule, Tensors, require
from tilework.cpu.nibbles import BYTES
from tilework.cpu.tensors import Tensor
from tilework.errors import InvalidArguments, Unimplemented
from tilework.gpu.indexing import Arena, Indexed, arguments_of, ceil_div, indexed
from tilework.gpu.kernels import maps
from tilework.gpu.launch import Kernel, Pointer, step
from tilework.gpu.mapping import COPY, check_formula, map_steps, row_steps
from tilework.gpu.target import Target
from tilework.layout import DataType, f32, s32, s64, u4, u8
from tilework.runtime.steps import Step
from tilework.specs.formulation import FormulaSpec, Formulation
from tilework.specs.spec import Spec

_PACKED_TILE = 2048  # bytes


def _formulate(spec: Spec) -> list[tuple[Formulation, DataType]]:
    assert isinstance(spec, FormulaSpec)
    try:
        return [(form, form.arithmetic(spec.is_integer)) for form in spec.formulate()]
    except InvalidArguments as reason:
        raise Unimplemented(f"a layout cannot be indexed as the formula needs: {reason}") from None


def accept(spec: Spec, target: Target) -> Spec:
    spec = like_the_others(spec)
    for form, arithmetic in [] if spec.is_runtime else _formulate(spec):
        for _, formula in form.results:
            check_formula(formula, arithmetic)
    return spec


def schedule(spec: Spec, tensors: Tensors, target: Target) -> Schedule:
    steps = list[Step]()
    for form, arithmetic in _formulate(spec):
        items = [indexed(tensors[name]._replace(desc=desc), len(form.shape)) for name, desc in form.terms]
        inputs, outputs = items[: len(form.inputs)], items[len(form.inputs) :]
        results = list(zip(outputs, (formula for _, formula in form.results), strict=True))
        reduces = any(node.op.startswith("row_") for node in form.nodes)  # a norm may be given its statistics
        if len(results) == 1 and not reduces:
            ((output, formula),) = results
            steps += map_steps(formula, output, inputs, target, arithmetic)
        else:
            steps += row_steps(results, inputs, form.shape, form.row_axes or (), target)
    return Schedule(steps)


def _is_unchanged(spec: Spec) -> bool:
    return not (spec.attr.post_ops or spec.attr.quantization or spec.attr.stochastic)


def accept_copy(spec: Spec, target: Target) -> Spec:
    require(spec["src"].dtype is spec["dst"].dtype and _is_unchanged(spec), "the elements change")
    return spec if spec["src"].dtype.bits >= 8 else accept_conversion(spec, target)


def schedule_copy(spec: Spec, tensors: Tensors, target: Target) -> Schedule:
    if spec["src"].dtype.bits < 8:
        nibbles = {name: desc.with_dtype(u4) for name, desc in spec.descs.items()}
        views = {name: tensor._replace(desc=nibbles[name]) for name, tensor in tensors.items()}
        return schedule_conversion(spec.replace(**nibbles), views, target)
    dst, src = (indexed(tensors[name].as_bits()) for name in ("dst", "src"))
    return Schedule(map_steps(COPY, dst, [src], target, s64 if src.dtype is s64 else s32))


def accept_conversion(spec: Spec, target: Target) -> Spec:
    dst = spec["dst"]
    is_dense = dst.is_runtime or (dst.tag is not None and dst.offset % 2 == 0)
    require(dst.dtype.bits >= 8 or is_dense, "dst has 4 bits, so it must be dense and start on a byte")
    check_formula(spec.epilogue()[0])
    return like_the_others(spec)


def _pack(dst: Tensor, codes: Tensor, target: Target) -> Step:
    count = codes.desc.nbytes
    return step(
        Kernel("pack_nibbles", maps.pack_nibbles),
        target,
        [ceil_div(count, 2 * _PACKED_TILE)],
        f"{_PACKED_TILE} bytes each",
        packed=Pointer(dst.buffer, dst.start + dst.desc.offset // 2, u8),
        codes=Pointer(codes.buffer, codes.start, u8),
        size=ceil_div(count, 2),
        count=count,
        BLOCK=_PACKED_TILE,
    )


def schedule_conversion(spec: Spec, tensors: Tensors, target: Target) -> Schedule:
    src, dst, arena = spec["src"].dtype, spec["dst"].dtype, Arena()
    if not spec["dst"].size:
        return Schedule([])
    items = arguments_of(spec, tensors, spec["dst"].ndim)
    formula, names = spec.epilogue(["src_scales"] if "src_scales" in items else [])
    inputs: list[Indexed] = [items[name] for name in ("src", *names)]
    if "src_zero_points" in items:
        formula = expr.rewrite(formula, {COPY: COPY - expr.operand(len(inputs))})
        inputs.append(items["src_zero_points"])

    is_exact = _is_unchanged(spec) and not (src.is_float or dst.is_float)
    arithmetic = f32 if not is_exact else s32 if s32.holds(src) else s64
    if dst.kind in ("int", "uint") and (is_exact or dst.bits < 8):
        formula = expr.ELTWISE["clip"](formula, *dst.limits)
    if dst.bits >= 8:
        return Schedule(map_steps(formula, items["dst"], inputs, target, arithmetic))
    codes = arena.take(spec["dst"].with_dtype(BYTES[dst]).with_offset(0))
    steps = map_steps(formula, indexed(codes), inputs, target, arithmetic)
    return Schedule([*steps, _pack(tensors["dst"], codes, target)], arena.nbytes)
