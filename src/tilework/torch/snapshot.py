"""A model's weights as graph constants, and the tensors that stand for them in its copy."""

from __future__ import annotations

import copy
import fnmatch
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tilework.errors import InvalidArguments
from tilework.graph import build, constants
from tilework.graph.passes.weights import Scheme
from tilework.layout import data_type
from tilework.ops.quantizing import quantize
from tilework.runtime import slabs
from tilework.specs.checks import Checks
from tilework.torch.changes import counted, python_modules
from tilework.torch.tensors import Tensor, as_array, as_tensor

Choice = str | Mapping[str, Any] | None
Weights = str | Mapping[str, Choice] | None

_SCHEMES: dict[str, Mapping[str, Any]] = {
    "int8": {"dtype": "int8", "group_size": 64, "activations": "int8"},
    "int4": {"dtype": "int4", "group_size": 32, "activations": "int8"},
}


class Frozen(torch.Tensor):  # type: ignore[misc]
    """A read-only tensor whose elements belong to a constant, which may hold them only in packed form."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, values: Tensor, scheme: Scheme = ()) -> Any:
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="cpu")
        self.node = (
            values.node if isinstance(values, Frozen) else build.constant(slabs.copy_of(as_array(values)))
        )
        self.scheme = scheme
        self.origin = getattr(values, "origin", object())  # small constants share a node if they are equal
        return self

    def _assign(self, values: Tensor) -> None:
        twin = Frozen(values, self.scheme)
        torch.Tensor.data.__set__(self, twin)
        self.node, self.origin = twin.node, twin.origin

    data = property(torch.Tensor.data.__get__, counted(_assign))  # which is how `Module.to` converts

    def thawed(self) -> Tensor:
        return as_tensor(np.array(constants.value(self.node)))

    def numpy(self, *, force: bool = False) -> Any:
        return self.thawed().numpy()

    def tolist(self) -> Any:
        return self.thawed().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        if operator in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return Frozen(args[0], args[0].scheme)
        if operator._schema.is_mutable and isinstance(args[0], Frozen):
            raise InvalidArguments(
                "the weights of an optimised model are a snapshot: change the original, and optimize again"
            )
        args, keywords = pytree.tree_map_only(Frozen, Frozen.thawed, (args, keywords or {}))
        return operator(*args, **keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return frozen, (self.thawed(), self.scheme, isinstance(self, torch.nn.Parameter))

    def __deepcopy__(self, memo: Any) -> Any:
        return frozen(self, self.scheme, isinstance(self, torch.nn.Parameter))

    def __repr__(self) -> str:
        return repr(self.thawed())


def frozen(values: Tensor, scheme: Scheme, is_parameter: bool) -> Any:
    tensor = Frozen(values, scheme)
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


def _can_be_constant(tensor: Tensor) -> bool:
    try:
        data_type(tensor.dtype)
    except InvalidArguments:
        return False
    return bool(tensor.layout == torch.strided)


def slots(module: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """The dictionary and the key of each parameter and buffer in a module and its children."""
    for part in python_modules(module):
        for holder in (part._parameters, part._buffers):
            yield from (
                (holder, name)
                for name, tensor in holder.items()
                if tensor is not None and _can_be_constant(tensor)
            )


def _scheme(choice: Choice) -> Scheme:
    options = (
        _SCHEMES[Checks("optimize").choice("weights", choice, _SCHEMES)]
        if isinstance(choice, str)
        else choice
    )
    if options is None:
        return ()
    if not isinstance(options, Mapping):
        raise InvalidArguments(f"optimize: weights must be names, dictionaries or None, got {choice!r}")
    try:
        quantize(np.ones((0, 1 << 20), np.float32), **options)
    except TypeError as reason:
        raise InvalidArguments(f"optimize: weights {choice!r}: {reason}") from None
    return tuple(sorted(options.items()))


def _schemes(model: Any, weights: Weights) -> dict[int, Scheme]:
    """By the identity of each parameter. Of the patterns that match its module's name, the last counts."""
    if not isinstance(weights, str | Mapping | None):
        raise InvalidArguments(f"optimize: weights must be a name or a dictionary, got {weights!r}")
    modules, found = dict(model.named_modules(remove_duplicate=False)), dict[int, Scheme]()
    for pattern, choice in (weights if isinstance(weights, Mapping) else {"*": weights}).items():
        if not (isinstance(pattern, str) and (names := fnmatch.filter(modules, pattern))):
            raise InvalidArguments(f"optimize: the pattern {pattern!r} in weights matches no module's name")
        scheme = _scheme(choice)
        found |= {id(parameter): scheme for name in names for parameter in modules[name].parameters()}
    return found


def _thaw_state(module: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """So that what is saved are ordinary tensors, and tied ones stay so."""
    thawed: dict[Any, Tensor] = {}
    for name, tensor in state.items():
        if isinstance(tensor, Frozen) and not isinstance(tensor, torch.nn.Parameter):
            if tensor.origin not in thawed:
                thawed[tensor.origin] = tensor.thawed()
            state[name] = thawed[tensor.origin]


def frozen_copy(model: Any, dtype: Any, weights: Weights) -> Any:
    """`dtype` goes to the floating tensors that are saved with the model, as when it is loaded so."""
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise InvalidArguments("optimize: the model has lazy parameters: call it once first")
    schemes, saved = _schemes(model, weights), {*map(id, model.state_dict(keep_vars=True).values())}
    memo: dict[int, Any] = {}
    for holder, name in slots(model):
        if id(tensor := holder[name]) not in memo:
            if not tensor.is_cpu:
                raise InvalidArguments(
                    f"optimize: the model must be on the CPU, but {name} is on {tensor.device}"
                )
            is_cast = dtype is not None and tensor.is_floating_point() and id(tensor) in saved
            values = tensor.detach().to(dtype) if is_cast else tensor
            memo[id(tensor)] = frozen(
                values, schemes.get(id(tensor), ()), isinstance(tensor, torch.nn.Parameter)
            )
    for part in python_modules(model):  # PyTorch cannot copy a computed weight, such as weight norm leaves
        computed = (x for x in vars(part).values() if isinstance(x, torch.Tensor) and not x.is_leaf)
        memo |= {id(x): x.detach().clone() for x in computed}
    twin = copy.deepcopy(model, memo).eval()
    twin._register_state_dict_hook(_thaw_state)
    return twin
