import itertools

import numpy as np
import pytest
import scipy.sparse
import torch
from guard import guarded

import tilework as tw

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def whole(*shape):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def thin(rows, columns, density=0.2):
    return whole(rows, columns) * (np.random.default_rng(1).random((rows, columns)) < density)


def encoded(matrix, encoding):
    return scipy.sparse.coo_array(matrix).asformat(encoding)


@pytest.mark.parametrize(("encoding", "n"), [*itertools.product(["csr", "csc", "coo"], [1, 7, 150])])
def test_either_side_may_be_sparse(encoding, n):
    a, b = thin(37, 190), whole(190, n)
    np.testing.assert_array_equal(tw.matmul(encoded(a, encoding), guarded(b)), a @ b)
    np.testing.assert_array_equal(tw.matmul(b.T.copy(), encoded(a.T, encoding)), (a @ b).T)


def test_vectors_strides_and_packed_panels():
    a, b = thin(300, 20, 0.5), whole(20, 256)
    matrix, out = encoded(a, "csr"), np.zeros((128, 300), np.float32).T
    np.testing.assert_array_equal(tw.matmul(matrix, b), a @ b)
    np.testing.assert_array_equal(tw.matmul(matrix, b[:, 3]), a @ b[:, 3])
    np.testing.assert_array_equal(tw.matmul(a[:, 0], matrix), a[:, 0] @ a)
    assert tw.matmul(matrix, b[::-1, ::2], out=out) is out
    np.testing.assert_array_equal(out, a @ b[::-1, ::2])


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 4), (3, 0, 4), (3, 4, 0), (3, 4, 5)])
def test_empty_matrices(m, k, n):
    found = tw.matmul(scipy.sparse.csr_array((m, k), dtype=np.float32), whole(k, n))
    np.testing.assert_array_equal(found, np.zeros((m, n), np.float32), strict=True)


def test_indices_may_repeat_in_any_order_and_what_is_not_stored_takes_no_part():
    matrix = scipy.sparse.coo_array((np.float32([1, 2, 3, 4]), ([1, 0, 1, 1], [0, 0, 2, 0])), shape=(2, 3))
    assert tw.matmul(matrix, np.float32([1, np.inf, 10])).tolist() == [2, 35]


def test_values_are_read_afresh():
    matrix, b = encoded(thin(9, 9), "csr"), whole(9, 7)
    for _ in range(3):
        matrix.data *= 2
        np.testing.assert_array_equal(tw.matmul(matrix, b), matrix @ b)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo])
def test_linear_with_a_sparse_tensor(layout):
    x, w, bias, residual = map(torch.from_numpy, (whole(2, 5, 30), thin(11, 30), whole(11), whole(2, 5, 11)))
    found = tw.linear(x, w.to_sparse(layout=layout), bias, activation="relu", residual=residual)
    assert torch.equal(found, (x @ w.T + bias).relu() + residual)
    with pytest.raises(tw.InvalidArguments, match="requires grad"):
        tw.linear(x, w.to_sparse(layout=layout).requires_grad_())


def test_bits_do_not_depend_on_the_threads():
    matrix = scipy.sparse.random_array((900, 800), density=0.05, format="csr", dtype=np.float32, rng=0)
    b, before, results = whole(800, 7) / 3, tw.get_num_threads(), []
    for threads in (1, 5, before):
        tw.set_num_threads(threads)
        results.append(tw.matmul(matrix, b).tobytes())
    assert len({*results}) == 1


@pytest.mark.parametrize(
    ("part", "place", "value", "cause"),
    [
        ("indices", 3, 9, "index 9 is out of range for 9 columns"),
        ("indices", 0, -1, "index -1"),
        ("indptr", 9, 10**6, "pointers to"),
        ("indptr", 8, 0, "never fall"),
    ],
)
def test_bad_indices_raise_before_anything_is_written(part, place, value, cause):
    matrix, out = encoded(thin(9, 9, 0.5), "csr"), np.ones((9, 7), np.float32)
    getattr(matrix, part)[place] = value
    with pytest.raises(tw.InvalidArguments, match=cause):
        tw.matmul(matrix, whole(9, 7), out=out)
    assert (out == 1).all()


def test_other_mistakes_are_named():
    a = thin(4, 5)
    for matrix, dense, cause in (
        (encoded(a, "lil"), whole(5, 2), "got lil"),
        (encoded(a, "csr").astype(np.float64), whole(5, 2), "float64"),
        (encoded(a, "csr"), whole(4, 2), "does not fit"),
        (encoded(a, "csr"), encoded(a.T, "csr"), "expected an array"),
    ):
        with pytest.raises(tw.InvalidArguments, match=cause):
            tw.matmul(matrix, dense)
    with pytest.raises(tw.InvalidArguments, match="csr, csc, coo"):
        tw.SparseDesc((4, 5), "f32", ["csr"], 1)


def test_the_primitive_matches_its_reference():
    matrix, src = encoded(thin(30, 12), "csr"), whole(5, 30).astype(np.float16)
    pd = tw.primitives.Matmul(
        tw.MemoryDesc((5, 30), "f16"),
        tw.SparseDesc((30, 12), "f32", "csr", matrix.nnz),
        tw.MemoryDesc((5, 12), "f32"),
        attr=tw.Attr(post_ops=[lambda v: v * v]),
    )
    given = {
        "src": src,
        "weights": matrix.data,
        "weights_rows": matrix.indptr,
        "weights_columns": matrix.indices,
    }
    dst = np.empty((5, 12), np.float32)
    pd.create().bind(**given)(dst=dst)
    np.testing.assert_array_equal(dst, (src @ matrix.toarray()) ** 2)
    np.testing.assert_array_equal(dst, pd.spec.reference(given))


@pytest.mark.parametrize("view", [lambda x: x.swapaxes(0, 1), lambda x: x[:, :2], lambda x: x])
def test_leading_axes_may_have_any_strides(view):
    x, w = view(guarded(whole(3, 4, 190))), thin(37, 190)
    gains, out = whole(len(x), 1, 1), view(np.zeros((3, 4, 37), np.float32))
    tw.matmul(x, encoded(w.T, "csc"), out=out)
    np.testing.assert_array_equal(out, x @ w.T)
    found = tw.linear(x, encoded(w, "csr"), residual=out[0], epilogue=lambda v: v * gains)
    np.testing.assert_array_equal(found, (out + out[0]) * gains)


def test_fuse_does_not_take_the_stored_values_for_the_matrix():
    matrix = encoded(np.eye(4, dtype=np.float32), "csr")
    with pytest.raises(tw.Unimplemented, match="sparse"):
        tw.fuse(lambda b: tw.matmul(matrix, b))(whole(4, 3))
