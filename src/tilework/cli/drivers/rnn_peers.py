"""A recurrent problem as PyTorch and ONNX Runtime pose it."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tilework.cli.operand import Operands
from tilework.cli.problem import Problem
from tilework.cli.tensor import Array
from tilework.errors import Unimplemented
from tilework.specs.rnn import DIRECTIONS, GATES, ONNX_ORDERS, PYTORCH_CELLS

if TYPE_CHECKING:
    from tilework.cli.contenders.contender import Call


def _parameters(problem: Problem, arrays: Mapping[str, Array], order: str) -> list[Array]:
    """Both matrices [L, D, G * H, C] and both biases [L, D, G * H], with the gates in that order."""
    tensors, (layers, ways, *_, hidden) = problem.tensors, problem.tensors["weights"].shape
    if problem.parameters["direction"] == "sum" or (layers > 1 and ways > 1):
        raise Unimplemented("it combines the directions in another way")
    if tensors["src_iter"].shape != tensors["dst_iter"].shape or len({t.dtype for t in tensors.values()}) > 1:
        raise Unimplemented("the states differ in size, or the arguments in type")
    places = [GATES[problem.parameters["algorithm"]].index(letter) for letter in order]
    rows, recurrent = (layers, ways, len(places) * hidden), np.zeros_like(arrays["bias"][:, :, places])
    if "lbr" in problem.parameters["algorithm"]:
        recurrent[:, :, 2] = arrays["bias"][:, :, 3]
    matrices = [
        np.moveaxis(arrays[name][:, :, :, places], 2, 4).reshape(*rows, -1)
        for name in ("weights", "weights_iter")
    ]
    return [
        *map(np.ascontiguousarray, matrices),
        arrays["bias"][:, :, places].reshape(rows),
        recurrent.reshape(rows),
    ]


def pytorch(problem: Problem, tensors: Mapping[str, Any]) -> partial[Any]:
    import torch

    algorithm, direction, activation = (
        problem.parameters[n] for n in ("algorithm", "direction", "activation")
    )
    mode = {"lstm": "lstm", "lbr_gru": "gru", "rnn": f"rnn_{activation}"}.get(algorithm, "")
    if mode not in PYTORCH_CELLS or direction == "right2left" or "weights_peephole" in tensors:
        raise Unimplemented("no such module")
    arrays = {name: tensor.float().numpy() for name, tensor in tensors.items()}
    parameters, stack = _parameters(problem, arrays, PYTORCH_CELLS[mode].gates), tensors["weights"].shape[:2]
    parameters += [arrays["weights_projection"].swapaxes(2, 3)] if "weights_projection" in arrays else []
    flat = [
        torch.tensor(each[at].copy(), dtype=tensors["src"].dtype)
        for at in np.ndindex(stack)
        for each in parameters
    ]
    states = [tensors[name].flatten(0, 1) for name in ("src_iter", "src_iter_c") if name in tensors]
    options = True, stack[0], 0.0, False, stack[1] == 2, False
    run = partial(
        getattr(torch, mode), tensors["src"], states if mode == "lstm" else states[0], flat, *options
    )

    def layers() -> tuple[Any, ...]:
        y, *finals = run()
        return y, *(final.unflatten(0, stack) for final in finals)

    return partial(layers)


def onnx(problem: Problem, operands: Operands) -> "Call":
    from tilework.cli.contenders.contender import Call
    from tilework.cli.contenders.ort import Graph

    algorithm, arrays = problem.parameters["algorithm"], {name: each.array for name, each in operands.items()}
    operator, ways = algorithm.removeprefix("lbr_").upper(), DIRECTIONS[problem.parameters["direction"]]
    if operator not in ONNX_ORDERS or "weights_projection" in arrays or arrays["src"].dtype != np.float32:
        raise Unimplemented("no such operator")
    w, r, *biases = _parameters(problem, arrays, ONNX_ORDERS[operator])
    attributes: dict[str, Any] = {"hidden_size": r.shape[-1]}
    attributes["direction"] = "bidirectional" if len(ways) == 2 else "reverse" if ways[0] else "forward"
    if operator == "RNN":
        name = problem.parameters["activation"].replace("logistic", "sigmoid")
        attributes["activations"] = [name.capitalize()] * len(ways)
    attributes |= {"linear_before_reset": 1} if "lbr" in algorithm else {}
    graph = Graph()
    value = graph.input(arrays["src"])
    for layer in range(len(w)):
        constants = map(graph.constant, (w[layer], r[layer], np.concatenate([b[layer] for b in biases], 1)))
        inputs = [
            value,
            *constants,
            "",
            *(graph.input(arrays[n][layer]) for n in ("src_iter", "src_iter_c") if n in arrays),
        ]
        if "weights_peephole" in arrays:
            inputs.append(
                graph.constant(arrays["weights_peephole"][layer][:, [0, 2, 1]].reshape(len(ways), -1))
            )
        finals = {f"{name}_{layer}": arrays[name][layer] for name in problem.outputs[1:]}
        value = graph.node_with_outputs(operator, inputs, finals, **attributes)
        value = graph.node("Transpose", value, perm=[0, 2, 1, 3]) if len(ways) == 2 else value
        value = graph.node("Reshape", value, graph.constant(np.array(arrays["dst"].shape)))
    return Call(graph.bind(value, arrays["dst"]), lambda _: problem.results(operands), "CPUExecutionProvider")
