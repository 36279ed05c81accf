"""A recurrent problem as oneDNN, PyTorch and ONNX Runtime pose it."""

from collections.abc import Mapping
from ctypes import c_float
from functools import partial
from typing import Any

import numpy as np

from tilework.cli.contenders.contender import Call
from tilework.cli.contenders.dnnl import BACKWARD, FORWARD_INFERENCE, FORWARD_TRAINING, Dnnl, Handle
from tilework.cli.contenders.ort import Graph
from tilework.cli.operand import Operands, arrays_of
from tilework.cli.problem import Problem
from tilework.cli.tensor import Array
from tilework.errors import Unimplemented
from tilework.specs.rnn import DIRECTIONS, GATES, ONNX_ORDERS, PYTORCH_CELLS
from tilework.specs.spec import gradients_of

_OVERWRITES = 1  # oneDNN's flag for gradients that are not added to what was there


def onednn(
    problem: Problem, dnnl: Dnnl, descs: Mapping[str, Handle], hint: Handle | None, attr: Handle
) -> Handle:
    """The forward primitive descriptor, or with a `hint` the backward one."""
    algorithm, activation = problem.parameters["algorithm"], problem.parameters["activation"]
    is_lstm, is_plain = algorithm == "lstm", algorithm == "rnn"
    names = ["src", "src_iter", *["src_iter_c"] * is_lstm, *["attention"] * algorithm.endswith("augru")]
    names += ["weights", "weights_iter", *["weights_peephole", "weights_projection"] * is_lstm]
    names += ["bias", "dst", "dst_iter", *["dst_iter_c"] * is_lstm]
    direction = [*DIRECTIONS].index(problem.parameters["direction"]) + 1
    first = *[dnnl.algorithms[f"eltwise_{activation}"]] * is_plain, direction, *map(descs.get, names)
    function, constants = "vanilla_" * is_plain + algorithm, [c_float(0)] * 2 * is_plain
    if hint:
        last = *map(descs.get, gradients_of(names)), _OVERWRITES, *constants, hint, attr
        return dnnl.primitive_desc(f"{function}_backward", dnnl.engine, BACKWARD, *first, *last)
    propagation = FORWARD_TRAINING if problem.parameters["training"] else FORWARD_INFERENCE
    return dnnl.primitive_desc(f"{function}_forward", dnnl.engine, propagation, *first, 0, *constants, attr)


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

    algorithm, activation = problem.parameters["algorithm"], problem.parameters["activation"]
    is_reversed = problem.parameters["direction"] == "right2left"
    mode = {"lstm": "lstm", "lbr_gru": "gru", "rnn": f"rnn_{activation}"}.get(algorithm, "")
    if mode not in PYTORCH_CELLS or is_reversed or "weights_peephole" in tensors:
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


def onnx(problem: Problem, operands: Operands) -> Call:
    algorithm, arrays = problem.parameters["algorithm"], arrays_of(operands)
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
        states = (graph.input(arrays[name][layer]) for name in ("src_iter", "src_iter_c") if name in arrays)
        inputs = [value, *constants, "", *states]
        if "weights_peephole" in arrays:
            peepholes = arrays["weights_peephole"][layer][:, [0, 2, 1]]
            inputs.append(graph.constant(peepholes.reshape(len(ways), -1)))
        finals = {f"{name}_{layer}": arrays[name][layer] for name in problem.outputs[1:]}
        value = graph.node_with_outputs(operator, inputs, finals, **attributes)
        value = graph.node("Transpose", value, perm=[0, 2, 1, 3]) if len(ways) == 2 else value
        value = graph.node("Reshape", value, graph.constant(np.array(arrays["dst"].shape)))
    return Call(graph.bind(value, arrays["dst"]), lambda _: problem.results(operands), "CPUExecutionProvider")
