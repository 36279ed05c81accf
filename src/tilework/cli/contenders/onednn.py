"""oneDNN as a peer: its own library, with post-ops fused and weights in the layout it asks for."""

from collections.abc import Iterator, Mapping
from ctypes import c_float, c_int64
from pathlib import Path

from tilework.cli.backward import Backward
from tilework.cli.contenders.contender import Call, Peer
from tilework.cli.contenders.dnnl import DST, SRC, WEIGHTS, Dnnl, Handle, c_dims, find_library
from tilework.cli.drivers.streaming import ManySources
from tilework.cli.operand import Operand, Operands
from tilework.cli.problem import Problem, Results

# The DNNL_ARG_* constants.
_SRC_1, _WORKSPACE, _DIFF, _MULTIPLE_SRC, _POST_OP = 2, 64, 128, 1024, 32768
_DEPTHWISE = 16384
_PARAMETERS = {"scales": 4096, "zero_points": 8192}
_ARGUMENTS = {"src": SRC, "src_1": _SRC_1, "src_2": 3, "dst": DST, "weights": WEIGHTS, "bias": 41}
_ARGUMENTS |= {"mean": 49, "variance": 50, "scale": 51, "shift": 52}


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
        if isinstance(problem, Backward):
            hint, workspace = self._run_forward(problem.forward, operands)
            asked = self._asked(problem, operands)
            pd = problem.onednn_backward(dnnl, asked, hint, self._attr(problem, asked))
            operands = {name: operands[name] for name in problem.arguments}
        else:
            pd = self._forward_desc(problem, operands)
            workspace = self._workspace(pd)
        indices, used = _indices(problem), self._memories(problem, pd, operands)

        def read(status: int) -> Results:
            if status:
                raise RuntimeError(f"dnnl_primitive_execute returned {status}")
            for name in problem.outputs:
                if chosen := self._chosen(problem, pd, operands[name]):
                    stored = self._desc(problem, operands[name])
                    given = dnnl.memory(stored, operands[name].bytes.ctypes.data)
                    dnnl.reorder((chosen, stored), used[indices[name]], given)
            return problem.results(operands)

        yield Call(dnnl.bind(pd, used | workspace), read, dnnl.implementation(pd))

    def _forward_desc(self, problem: Problem, operands: Operands) -> Handle:
        asked = self._asked(problem, operands)
        return problem.onednn(self._dnnl, asked, self._attr(problem, asked))

    def _run_forward(self, forward: Problem, operands: Operands) -> tuple[Handle, dict[int, Handle]]:
        """A backward pass's hint, and the workspace that it fills."""
        inputs = {name: each for name, each in operands.items() if name in forward.tensors}
        inputs |= {name: Operand(name, forward.tensors[name]) for name in forward.outputs}
        hint = self._forward_desc(forward, inputs)
        if workspace := self._workspace(hint):
            self._dnnl.bind(hint, self._memories(forward, hint, inputs) | workspace)()
        return hint, workspace

    def _asked(self, problem: Problem, operands: Operands) -> dict[str, Handle]:
        return {
            name: self._desc(problem, operand, "any" if operand.tensor.tag == "any" else "")
            for name, operand in operands.items()
        }

    def _chosen(self, problem: Problem, pd: Handle, operand: Operand) -> Handle | None:
        """The layout that oneDNN wants, if it was free to choose and that is not the test data's."""
        if operand.tensor.tag != "any":
            return None
        desc = self._dnnl.argument_desc(pd, _indices(problem)[operand.name])
        return None if self._dnnl.equal(desc, self._desc(problem, operand)) else desc

    def _memories(self, problem: Problem, pd: Handle, operands: Operands) -> dict[int, Handle]:
        """The operands by oneDNN's indices, copied where it has chosen another layout."""
        dnnl, indices, memories = self._dnnl, _indices(problem), dict[int, Handle]()
        for name, operand in operands.items():
            stored = self._desc(problem, operand)
            memories[indices[name]] = given = dnnl.memory(stored, operand.bytes.ctypes.data)
            if chosen := self._chosen(problem, pd, operand):
                memories[indices[name]] = used = dnnl.memory(chosen)
                dnnl.reorder((stored, chosen), given, used)
        return memories

    def _workspace(self, pd: Handle) -> dict[int, Handle]:
        desc = self._dnnl.argument_desc(pd, _WORKSPACE)
        return {_WORKSPACE: self._dnnl.memory(desc)} if desc and self._dnnl.nbytes(desc) else {}

    def _desc(self, problem: Problem, operand: Operand, tag: str = "") -> Handle:
        """By default in the layout of the test data."""
        tensor = operand.tensor
        if tensor.blocks:
            return self._dnnl.memory_desc(tensor.shape, tensor.dtype, tensor.tag)
        view = problem.as_onednn(operand.name, operand.array)
        strides = [stride // view.itemsize for stride in view.strides]
        return self._dnnl.memory_desc(view.shape, tensor.dtype, tag or strides)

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
                case "dw":
                    types = (dnnl.types[problem.tensors[name].dtype] for name in (*names, "dst"))
                    dnnl.call("post_ops_append_dw", chain, *types, *map(c_int64, op.window))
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
    indices = {**_ARGUMENTS, **problem.onednn_indices}
    indices |= {f"diff_{name}": _DIFF + index for name, index in indices.items()}
    indices |= {"diff_scale": 255, "diff_shift": 256}
    if isinstance(problem, ManySources):
        indices |= {name: _MULTIPLE_SRC + index for index, name in enumerate(problem.sources)}
    for position, (op, names) in enumerate(problem.attributes.chain(), start=1):
        first = _POST_OP * position + (WEIGHTS if op.name == "prelu" else _SRC_1)
        places = (
            [_DEPTHWISE | _ARGUMENTS[name] for name in ("weights", "bias")]
            if op.window
            else [first, first + 1]
        )
        indices |= dict(zip(names, places, strict=False))
    for each in problem.attributes.quantization:
        indices[each.name] = _PARAMETERS[each.kind.field] | indices[each.argument]
    return indices
