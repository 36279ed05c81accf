"""Instructions that Triton would not choose, each beside the plain definition that its interpreter runs."""

import triton
import triton.language as tl
from triton.language.extra import cuda

_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def follow():
    """Each kernel's first act. It may have started before the last one ended, and so may the next."""
    if _IS_COMPILED and tl.target_info.cuda_capability_geq(9):
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def flushed_exp2(x):
    """One instruction, where keeping subnormal results takes four."""
    if _IS_COMPILED:
        y = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        y = tl.where(x < -126, 0.0, tl.exp2(x))
    return y


@triton.constexpr_function
def _widening(count, shift, mask, flips):
    """PTX that takes `count` bytes in one register, and gives each pair a register of its own."""
    constants = f"{mask * 0x1_0001}, {flips * 0x1_0001}"
    pairs = "".join(
        f"prmt.b32 ${pair}, word, 0, {order}; shr.u32 ${pair}, ${pair}, {shift};"
        f"lop3.b32 ${pair}, ${pair}, {constants}, 0x6A;"
        for pair, order in enumerate(("0x4140", "0x4342")[: count // 2])
    )
    return f"{{ .reg .b32 word; cvt.u32.u{8 * count} word, ${count // 2}; {pairs} }}"


@triton.jit
def widened_bits(codes, SHIFT: tl.constexpr, MASK: tl.constexpr, FLIPS: tl.constexpr):
    """Bytes to 16 bits each, several at a time. LLVM would take them apart, in twice the instructions."""
    if _IS_COMPILED:
        # A thread holds four neighbours along K in a batch of products, and two in a warp group's.
        COUNT: tl.constexpr = 4 if len(codes.shape) == 3 else 2
        CONSTRAINTS: tl.constexpr = "=r,=r,r" if COUNT == 4 else "=r,h"
        wide = tl.inline_asm_elementwise(
            _widening(COUNT, SHIFT, MASK, FLIPS), CONSTRAINTS, [codes], tl.int16, True, COUNT
        )
    else:
        wide = codes.to(tl.int16) >> SHIFT & MASK ^ FLIPS
    return wide


@triton.constexpr_function
def _extending(shift, sign):
    """Offset to be unsigned and then raised to 128, four nibbles carry nothing into each other."""
    each = 0x0101_0101
    return (
        f"shr.u32 $0, $1, {shift}; lop3.b32 $0, $0, {15 * each}, {sign * each}, 0x6A;"
        f"add.u32 $0, $0, {(128 - sign) * each}; xor.b32 $0, $0, {128 * each};"
    )


@triton.jit
def nibbles(codes, SHIFT: tl.constexpr, SIGN: tl.constexpr):
    """One half of each byte as an s8. `SIGN` is its sign bit, or 0."""
    if _IS_COMPILED:
        halves = tl.inline_asm_elementwise(_extending(SHIFT, SIGN), "=r,r", [codes], tl.int8, True, 4)
    else:
        halves = (codes >> SHIFT & 15 ^ SIGN).to(tl.int8) - SIGN
    return halves
