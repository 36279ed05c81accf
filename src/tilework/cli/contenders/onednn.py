"""oneDNN as a peer: its own library, with post-ops fused and weights in the layout it asks for."""

from collections.abc import Iterator, Mapping
from ctypes import c_float
from pathlib import Path

from tilework.cli.contenders.contender import Call, Peer
from tilework.cli.contenders.dnnl import Dnnl, Handle, c_dims, find_library
from tilework.cli.drivers.streaming import ManySources
from tilework.cli.operand import Operand, Operands
from tilework.cli.problem import Problem
from tilework.cli.tensor import Array

# The DNNL_ARG_* constants.
_SRC, _SRC_1, _DST, _WEIGHTS, _BIAS, _POST_OP = 1, 2, 17, 33, 41, 32768
_MULTIPLE_SRC = 1024
_PARAMETERS = {"scales": 4096, "zero_points": 8192}
_OTHERS = {"src_1": _SRC_1, "src_2": 3, "mean": 49, "variance": 50, "scale": 51, "shift": 52}


class OneDnn(Peer):
    name, title = "onednn", "oneDNN"

    def locate(self) -> str | None:
        return find_library()

    def environment(self, threads: int) -> dict[str, str | None]:
        # A conda build needs the C++ runtime beside it, and NumPy would load the system's older one first.
        runtime = Path(self.locate() or "").with_name("libstdc++.so.6")
        return super().environment(threads) | ({"LD_PRELOAD": str(runtime)} if runtime.exists() else {})

    def start(self, threads: int) -> str:
        self._dnnl = Dnnl(self.locate() or "")
        return self._dnnl.version

    def calls(self, problem: Problem, operands: Operands) -> Iterator[Call]:
        dnnl = self._dnnl
        if graphs := problem.onednn_graphs(dnnl, operands):
            yield from graphs
            return
        stored = {name: self._desc(problem, operand) for name, operand in operands.items()}
        asked = {
            name: self._desc(problem, operands[name], "any") if tensor.tag == "any" else stored[name]
            for name, tensor in problem.tensors.items()
        }
        pd = problem.onednn(dnnl, asked, self._attr(problem, asked))

        indices = _indices(problem)
        given = {name: dnnl.memory(stored[name], operands[name].bytes.ctypes.data) for name in operands}
        used = dict(given)
        chosen = {
            name: desc
            for name, tensor in problem.tensors.items()
            if tensor.tag == "any"
            and not dnnl.equal(desc := dnnl.argument_desc(pd, indices[name]), stored[name])
        }
        for name, desc in chosen.items():
            used[name] = dnnl.memory(desc)
            dnnl.bind(dnnl.reorder_desc(stored[name], desc), {_SRC: given[name], _DST: used[name]})()

        def read(status: int) -> Array:
            if status:
                raise RuntimeError(f"dnnl_primitive_execute returned {status}")
            if "dst" in chosen:
                back = dnnl.reorder_desc(dnnl.argument_desc(pd, _DST), stored["dst"])
                dnnl.bind(back, {_SRC: used["dst"], _DST: given["dst"]})()
            return operands["dst"].values()

        yield Call(dnnl.bind(pd, {indices[name]: used[name] for name in used}), read, dnnl.implementation(pd))

    def _desc(self, problem: Problem, operand: Operand, tag: str = "") -> Handle:
        """By default in the layout of the test data."""
        tensor = operand.tensor
        if tensor.blocks:
            return self._dnnl.memory_desc(tensor.shape, tensor.dtype, tensor.tag)
        view = problem.as_onednn(operand.name, operand.array)
        return self._dnnl.memory_desc(
            view.shape, tensor.dtype, tag or [s // view.itemsize for s in view.strides]
        )

    def _attr(self, problem: Problem, descs: Mapping[str, Handle]) -> Handle:
        dnnl = self._dnnl
        chain = dnnl.create("post_ops", "post_ops_create")
        for op, names in problem.attributes.chain():
            operands = [descs[name] for name in names]
            match op.name:
                case "sum":
                    dnnl.call("post_ops_append_sum", chain, c_float(op.alpha), int(op.beta), 0)
                case "prelu":
                    dnnl.call("post_ops_append_prelu", chain, problem.tensors[names[0]].mask)
                case "select":
                    dnnl.call("post_ops_append_binary_v2", chain, dnnl.algorithms["binary_select"], *operands)
                case name if operands:
                    dnnl.call("post_ops_append_binary", chain, dnnl.algorithms[f"binary_{name}"], *operands)
                case name:
                    algorithm = dnnl.algorithms[f"eltwise_{name}"]
                    dnnl.call(
                        "post_ops_append_eltwise", chain, algorithm, c_float(op.alpha), c_float(op.beta)
                    )
        attr = dnnl.create("primitive_attr", "primitive_attr_create")
        dnnl.call("primitive_attr_set_post_ops", attr, chain)
        # It widens integer weights for floating rows only if asked to. It never quantises rows itself.
        weights, mode = problem.tensors.get("weights"), dnnl.fpmath_modes[problem.attributes.fpmath]
        widens = weights is not None and not weights.is_float and problem.tensors["src"].is_float
        dnnl.call("primitive_attr_set_fpmath_mode_v2", attr, mode, int(widens))
        indices = _indices(problem)
        for each in problem.attributes.quantization:
            how = problem.onednn_granularity(each)
            layout = how.mask, len(how.groups), c_dims(how.groups), dnnl.types[how.dtype.name]
            dnnl.call(f"primitive_attr_set_{how.field}", attr, indices[each.argument], *layout)
        return attr


def _indices(problem: Problem) -> dict[str, int]:
    indices = {"src": _SRC, "weights": _WEIGHTS, "bias": _BIAS, "dst": _DST} | _OTHERS
    if isinstance(problem, ManySources):
        indices |= {name: _MULTIPLE_SRC + index for index, name in enumerate(problem.sources)}
    for position, (op, names) in enumerate(problem.attributes.chain(), start=1):
        first = _POST_OP * position + (_WEIGHTS if op.name == "prelu" else _SRC_1)
        indices |= {name: first + offset for offset, name in enumerate(names)}
    for each in problem.attributes.quantization:
        indices[each.name] = _PARAMETERS[each.kind.field] | indices[each.argument]
    return indices
