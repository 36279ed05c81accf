"""`--engine=gpu`: Tilework's primitives, and PyTorch as the peer, on copies of the operands on the GPU."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import tilework as tw
from tilework.cli.bench.stopwatch import Stopwatch
from tilework.cli.contenders.contender import Call, Library
from tilework.cli.contenders.ours import Tilework
from tilework.cli.contenders.pytorch import PyTorch
from tilework.cli.operand import Operands
from tilework.cli.problem import Problem, Results
from tilework.errors import Unimplemented

_BATCH_SECONDS = 2e-3  # long beside the wait for the stream at each end


def gpu_call(problem: Problem, operands: Operands) -> Call:
    """The bound primitive. Checking it copies the outputs up first, since a sum post-op reads them."""
    placed = copy.copy(problem)
    placed.parameters = problem.parameters | {"engine": tw.Engine("gpu")}
    if problem.direct_call(operands) or not (pd := placed.primitive_desc()).engine.device:
        raise Unimplemented("this runs only on the CPU")
    primitive = pd.create()
    memories = primitive.make_arguments(**{n: operands[n].memory for n in pd.arguments if n in operands})
    run = partial(primitive.bind(**memories), **{problem.leading: memories[problem.leading]})

    class Checked(Call):
        def once(self) -> Results:
            for name in problem.outputs:
                tw.reorder(operands[name].memory, memories[name])
            return super().once()

    def read(_: object) -> Results:
        for name in problem.outputs:
            tw.reorder(memories[name], operands[name].memory)
        return problem.results(operands)

    return Checked(run, read, pd.impl_name)


class _Queued(Library):
    def stopwatch(self, runs: Sequence[partial[Any]]) -> Stopwatch:
        device = tw.Engine("gpu").device

        def clock() -> float:
            device.synchronize()
            return perf_counter()

        return Stopwatch(runs, clock, _BATCH_SECONDS)


class TileworkOnGpu(_Queued, Tilework):
    def calls(self, problem: Problem, operands: Operands) -> Iterator[Call]:
        return iter([gpu_call(problem, operands)])


class PyTorchOnGpu(_Queued, PyTorch):
    def place(self, tensor: Any) -> Any:
        return tensor.to(tw.Engine("gpu").device.place)

    def calls(self, problem: Problem, operands: Operands) -> Iterator[Call]:
        if problem.attributes.reads_dst:
            raise Unimplemented("no sum post-op")
        return super().calls(problem, operands)


GPU_PEERS = {PyTorchOnGpu.name: PyTorchOnGpu()}
