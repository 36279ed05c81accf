"""Tilework as an `onnx.backend`. The module itself serves as one, as ONNX Runtime's does."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from tilework.errors import InvalidArguments, Unimplemented
from tilework.graph.nodes import Values
from tilework.onnx.session import InferenceSession


class BackendRep(base.BackendRep):  # type: ignore[misc]
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **options: object) -> tuple[Values, ...]:
        """`inputs` is a dict, a sequence in the model's order, or one array."""
        if not isinstance(inputs, Mapping):
            names = [each.name for each in self.session.get_inputs()]
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(names):
                raise InvalidArguments(f"run: the model takes {len(names)} inputs, got {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        outputs = base.namedtupledict("Outputs", [each.name for each in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))  # type: ignore[no-any-return]


class Backend(base.Backend):  # type: ignore[misc]
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **options: object) -> bool:
        try:
            cls.prepare(model, device)
        except Unimplemented:
            return False
        return True

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **options: object) -> BackendRep:
        if not cls.supports_device(device):
            raise Unimplemented(f"prepare: the device must be 'CPU', got {device!r}")
        return BackendRep(InferenceSession(model))

    @classmethod
    def run_node(
        cls,
        node: Any,
        inputs: Sequence[Any],
        device: str = "CPU",
        outputs_info: object = None,
        **options: Any,
    ) -> tuple[Values, ...]:
        helper, opset = onnx.helper, options.get("opset_version", onnx.defs.onnx_opset_version())
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feed.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], node.op_type, declared, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, opset)])
        return cls.prepare(model, device).run(feed)


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run = run_model = Backend.run_model
run_node = Backend.run_node
