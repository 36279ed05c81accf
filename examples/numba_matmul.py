"""A bf16 matrix product with a fused bias and ReLU: Numba runs the loops, and Tilework the arithmetic.

Run it with `python examples/numba_matmul.py`, after `pip install numba`.
"""

import numba
import numpy as np
from ml_dtypes import bfloat16

import tilework as tw
from tilework.ukernel import Brgemm, PackType, Transform

M, N, K = 256, 512, 1024
ROWS, COLUMNS, DEPTH = 32, 64, 64  # of one product in the batch

transform = Transform(K, N, PackType.NO_TRANS, in_ld=N, out_ld=COLUMNS, in_dtype=bfloat16)
add_bias = tw.post_ops.Binary("add", tw.MemoryDesc((1, COLUMNS), "f32"))
kernel = Brgemm(
    ROWS, COLUMNS, DEPTH, K // DEPTH, lda=K, ldb=COLUMNS, ldc=N, a_dtype=bfloat16, b_dtype=bfloat16,
    post_ops=[add_bias, tw.post_ops.Eltwise("relu")],
)  # fmt: skip
multiply = kernel.c_function_postops


@numba.njit(parallel=True)
def layer(a, panels, offsets, bias, result):
    for block in numba.prange(M // ROWS * (N // COLUMNS)):
        panel, row = block // (M // ROWS), block % (M // ROWS) * ROWS
        params = np.array([bias[panel * COLUMNS :].ctypes.data])
        d = result[row, panel * COLUMNS :].ctypes.data
        multiply(a[row].ctypes.data, panels[panel].ctypes.data, offsets.ctypes.data, 0, d, 0, params.ctypes)


rng = np.random.default_rng(0)
a, b = (rng.integers(-4, 5, shape).astype(bfloat16) for shape in ((M, K), (K, N)))
bias, result = rng.integers(-4, 5, N).astype(np.float32), np.empty((M, N), np.float32)

panels = transform.execute(b, np.empty((N // COLUMNS, K * COLUMNS), bfloat16))
offsets = np.array([(k * a.itemsize, k * COLUMNS * b.itemsize) for k in range(0, K, DEPTH)], np.int64)
with kernel.hw_context():
    layer(a.view(np.uint16), panels.view(np.uint16), offsets, bias, result)  # Numba has no bfloat16

assert np.array_equal(result, np.maximum(a.astype(np.float32) @ b.astype(np.float32) + bias, 0))
print(f"{M}x{K} @ {K}x{N} on {numba.get_num_threads()} threads agrees with NumPy")
