"""The checker must catch wrong results; these tests feed it some."""

import numpy as np
import pytest

from tilework.cli import verify as verifying
from tilework.cli.cases import read_cases
from tilework.cli.operand import Operand
from tilework.cli.tensor import Tensor
from tilework.cli.verify import Mismatch, Tolerance, verify


def judge(line, compute):
    (case,) = read_cases(line.split())
    operands = case.problem.operands()
    verify(case.problem, operands, lambda: compute(**operands), Tolerance.strict(case.problem))


def product(src, weights, dst):
    return np.matmul(src.array, weights.array, out=dst.array)


@pytest.mark.parametrize("piece", [1, 50, 1 << 22])
def test_one_wrong_bit_is_found_in_any_piece(monkeypatch, piece):
    monkeypatch.setattr(verifying, "PIECE_ELEMENTS", piece)

    def nearly(**operands):
        result = product(**operands)
        result[2, 4, 6] = np.nextafter(result[2, 4, 6], np.float32("inf"))
        return result

    judge("matmul 3x5x9:1x9x7", product)
    with pytest.raises(Mismatch, match=r"1 of 105 values differ; dst\[2, 4, 6\]"):
        judge("matmul 3x5x9:1x9x7", nearly)


def test_an_unwritten_result_is_nan():
    with pytest.raises(Mismatch, match=r"20 of 20 .* is nan"):
        judge("matmul 4x0:0x5", lambda dst, **_: dst.array)


def test_an_inexact_post_op_is_allowed_a_little_error():
    line = "matmul --attr-post-ops=tanh 8x64:64x8"
    judge(line, lambda **operands: np.tanh(product(**operands)))
    with pytest.raises(Mismatch):
        judge(line, lambda **operands: np.tanh(product(**operands)) * np.float32(1.0001))


def test_truncating_in_place_of_rounding_is_found():
    def truncate(src, dst):
        return (src.array.view(np.uint32) >> 16).astype(np.uint16).view(dst.array.dtype)

    with pytest.raises(Mismatch):
        judge("reorder --ddt=bf16 64", truncate)


def test_padding_must_be_zeroed():
    def copy(src, dst):
        dst.storage[0, :3] = src.array
        return dst.values()

    with pytest.raises(Mismatch, match="padding"):
        judge("reorder --dtag=A8a 3", copy)


def test_blocked_storage_follows_its_tag():
    operand = Operand("src", Tensor((3, 5), "f32", "Ba4b", "ab")).fill()
    values = operand.values()
    assert operand.storage.shape == (2, 3, 4)
    np.testing.assert_array_equal(operand.storage[0], values[:, :4])
    np.testing.assert_array_equal(operand.storage[1], np.pad(values[:, 4:], ((0, 0), (0, 3))))
