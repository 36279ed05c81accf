"""PyTorch as a peer: eager calls on the same memory, with post-ops in place."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tilework.cli.contenders.contender import Call, Peer
from tilework.cli.contenders.unfused import with_post_ops
from tilework.cli.operand import Operands
from tilework.cli.problem import Problem, Results
from tilework.cli.tensor import Array
from tilework.errors import Unimplemented


class PyTorch(Peer):
    name, title = "torch", "PyTorch"

    def start(self, threads: int) -> str:
        import torch

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        return str(torch.__version__)

    def place(self, tensor: Any) -> Any:
        """The tensor on the device that is timed."""
        return tensor

    def calls(self, problem: Problem, operands: Operands) -> Iterator[Call]:
        import torch

        if problem.is_quantized:
            raise Unimplemented("no scales, zero points or 4-bit types")

        # The two libraries share no bfloat16, so arrays cross as integers of the same width.
        def to_torch(array: Array) -> Any:
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))

        def from_torch(name: str, tensor: Any) -> Array:
            dtype = problem.tensors[name].numpy_type
            bits: Array = tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).cpu().numpy()
            return bits.view(dtype)

        def read(result: Any) -> Results:
            results = zip(problem.outputs, result if isinstance(result, tuple) else (result,), strict=True)
            found = {name: from_torch(name, tensor) for name, tensor in results}
            return found if len(found) > 1 else found[problem.outputs[0]]

        tensors = {name: self.place(to_torch(operand.array)) for name, operand in operands.items()}
        for run in problem.pytorch(tensors):
            yield Call(with_post_ops(run, problem, _post_ops(), tensors), read, run.func.__name__)


def _post_ops() -> dict[str, Callable[..., Any]]:
    import torch

    return {
        "relu": torch.relu_,
        "gelu": torch.ops.aten.gelu_.default,
        "gelu_tanh": partial(torch.ops.aten.gelu_.default, approximate="tanh"),
        "silu": partial(torch.nn.functional.silu, inplace=True),
        "sigmoid": torch.sigmoid_,
        "tanh": torch.tanh_,
        "add": torch.Tensor.add_,
        "sub": torch.Tensor.sub_,
        "mul": torch.Tensor.mul_,
        "div": torch.Tensor.div_,
        "max": torch.Tensor.clamp_min_,
        "min": torch.Tensor.clamp_max_,
    }
