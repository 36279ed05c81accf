"""NumPy as a peer: its BLAS and its ufuncs, writing into a ready output."""

from collections.abc import Callable, Iterator

import numpy as np

from tilework.cli.contenders.contender import Call, Peer
from tilework.cli.contenders.unfused import with_post_ops
from tilework.cli.operand import Operands, arrays_of
from tilework.cli.problem import Problem
from tilework.cli.tensor import Array
from tilework.errors import Unimplemented

_POST_OPS: dict[str, Callable[..., Array]] = {
    "relu": lambda value: np.maximum(value, 0, out=value),
    "tanh": lambda value: np.tanh(value, out=value),
    "add": lambda value, other: np.add(value, other, out=value),
    "sub": lambda value, other: np.subtract(value, other, out=value),
    "mul": lambda value, other: np.multiply(value, other, out=value),
    "div": lambda value, other: np.divide(value, other, out=value),
    "max": lambda value, other: np.maximum(value, other, out=value),
    "min": lambda value, other: np.minimum(value, other, out=value),
}


class NumPy(Peer):
    name, title = "numpy", "NumPy"

    def environment(self, threads: int) -> dict[str, str | None]:
        # Left set, these two keep OpenBLAS from its best kernels for the CPU.
        overrides = dict.fromkeys(("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"))
        return super().environment(threads) | overrides | {"OPENBLAS_NUM_THREADS": str(threads)}

    def start(self, threads: int) -> str:
        return np.__version__

    def calls(self, problem: Problem, operands: Operands) -> Iterator[Call]:
        if problem.is_quantized:
            raise Unimplemented("no scales, zero points or 4-bit types")
        arrays = arrays_of(operands)
        run = problem.numpy(arrays)
        yield Call(with_post_ops(run, problem, _POST_OPS, arrays), lambda _: arrays["dst"], run.func.__name__)
