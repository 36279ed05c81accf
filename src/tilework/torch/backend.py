"""The back end of `torch.compile`. Weights are inputs like any other, so each call reads them live."""

import itertools
import time
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch

from tilework.errors import Unimplemented
from tilework.runtime import interop
from tilework.torch import aten, clock, saving
from tilework.torch.aten import dropout
from tilework.torch.program import Program
from tilework.torch.repeats import Repeats, is_due
from tilework.torch.tensors import Tensor

graphs: WeakSet["CompiledGraph"] = WeakSet()
_numbers = itertools.count()


def _any_is_lazy(tensors: Sequence[Tensor]) -> bool:
    """Any one call of a backward graph may get a gradient that is only marked as negated, or as zero."""
    return any(map(torch.Tensor.is_neg, tensors)) or any(map(torch.Tensor._is_zerotensor, tensors))


class CompiledGraph:
    """One forward or backward graph. If it cannot be translated at all, PyTorch runs it."""

    def __init__(self, module: Any, examples: Sequence[Any]) -> None:
        self._boxed_call = True  # asks for the arguments as one list
        self._seeds = dropout.take_seeds_as_input(module)
        self.module, self.program = module, Program(module)
        self._repeats = Repeats()
        self.number, self.refusal = next(_numbers), ""
        # Of the last call. `report` knows a model's graphs by the addresses of its weights.
        self.addresses: list[int] = []
        self.seconds = self.native_seconds = 0.0
        graphs.add(self)

    def __call__(self, arguments: list[Any]) -> Any:
        started, native = time.perf_counter(), clock.thread.clock.native
        results = self._run([*arguments, dropout.new_seeds(self._seeds)] if self._seeds else arguments)
        self.seconds, self.native_seconds = time.perf_counter() - started, clock.thread.clock.native - native
        return results

    def _run(self, arguments: list[Any]) -> Any:
        entered = time.perf_counter()
        if (made := self._repeats.made(*arguments)) is not None:
            clock.thread.clock.native += time.perf_counter() - entered
            self.addresses = [*map(torch.Tensor.data_ptr, self.program.tensors(arguments))]
            return made[-1](made, arguments)
        tensors = self.program.tensors(arguments)
        if not (self.refusal or _any_is_lazy(tensors)):
            try:
                prepared = self.program.prepared_for(arguments)
            except Unimplemented as reason:
                self.refusal = str(reason)
            else:
                self.addresses = addresses = [*map(interop.address_of, tensors)]
                if is_due(prepared, tensors):
                    self._repeats.learn(self.program.results, prepared, arguments)
                return self.program.run(prepared, arguments, [*addresses])
        self.addresses = [x.data_ptr() for x in arguments if isinstance(x, torch.nn.Parameter)]
        return self._in_pytorch(arguments)

    def _in_pytorch(self, arguments: list[Any]) -> Any:
        return self.module(*arguments)


class _BackwardGraph(CompiledGraph):
    def _in_pytorch(self, arguments: list[Any]) -> Any:
        return self.module(*map(saving.as_traced, arguments, self.program.examples))


@aten.whole_resampling()
@aten.whole_networks()
@aten.tiled_attention()
def compile_graph(module: Any, examples: Sequence[Any], mode: Any = None, options: Any = None) -> Any:
    """`mode` and `options` tune Inductor, and change nothing here."""
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(
        fw_compiler=CompiledGraph,
        bw_compiler=_BackwardGraph,
        partition_fn=saving.partition,
        decompositions=aten.decompositions(),
        keep_inference_input_mutations=True,
    )(module, examples)
