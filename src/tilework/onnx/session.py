"""`InferenceSession`: a model behind ONNX Runtime's interface."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tilework.errors import InvalidArguments, OutOfMemory, Unimplemented
from tilework.graph import drawing
from tilework.graph.compiled import Translation
from tilework.graph.nodes import Values
from tilework.graph.profile import Profile
from tilework.onnx import tensors
from tilework.onnx.files import parsed
from tilework.onnx.loading import load
from tilework.onnx.program import Declared
from tilework.onnx.requests import Input, Request, fail
from tilework.onnx.stages import RUN, Template
from tilework.runtime.interop import Array
from tilework.runtime.lru import LruCache

_MAX_REQUESTS = 64  # distinct choices of outputs and feeds


class NodeArg(NamedTuple):
    """An input or an output. A size is a number, a name, or None if the model leaves it open."""

    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A model from a path, from its bytes, or from an `onnx.ModelProto`.

    It is compiled by the first `run`, and then serves other batch sizes and lengths, and any number of
    threads. ONNX Runtime's further arguments are accepted, and have no effect.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | Any,
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
    ) -> None:
        origin = Path(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        try:
            model = parsed(origin or path_or_bytes)
            self._block = load(model, origin)
        except (InvalidArguments, Unimplemented, MemoryError) as error:
            kind = OutOfMemory if isinstance(error, MemoryError) else type(error)
            raise kind(f"InferenceSession: {f'{origin}: ' if origin else ''}{error}") from None
        graph = model.graph
        self._inputs = {
            value.name: Input(variable, tensors.element_type(declared.code), _template(value.name, declared))
            for value, variable in zip(graph.input, self._block.inputs, strict=True)
            if (declared := Declared.of(value))
        }
        self._outputs = {value.name: v for value, v in zip(graph.output, self._block.outputs, strict=True)}
        self._input_args, self._output_args = [*map(_argument, graph.input)], [*map(_argument, graph.output)]
        texts = model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string
        properties = {entry.key: entry.value for entry in model.metadata_props}
        self._metadata = ModelMetadata(*texts, model.model_version, properties)
        self._requests: LruCache[Request] = LruCache(_MAX_REQUESTS)

    def get_inputs(self) -> list[NodeArg]:
        return [each for each in self._input_args if not self._inputs[each.name].variable.constant]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default value."""
        return [each for each in self._input_args if self._inputs[each.name].variable.constant]

    def get_outputs(self) -> list[NodeArg]:
        return [*self._output_args]

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        return ["CPUExecutionProvider"]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Array],
        run_options: object = None,
    ) -> list[Values]:
        """The named outputs, or all of them, as new NumPy arrays."""
        try:
            return [*self._request(output_names, input_feed).run(*input_feed.values())]
        except MemoryError as error:  # NumPy's too, as it folds constants
            raise OutOfMemory(f"{RUN}: {str(error).removeprefix(f'{RUN}: ')}") from None

    def profile(self, input_feed: Mapping[str, Array]) -> Profile:
        """The time of each step of a run."""
        request = self._request(None, input_feed)
        return Profile.of(lambda timings: request.stage.run(request.arrays(input_feed), timings))

    def draw(self, input_feed: Mapping[str, Array], after: str | None = None) -> str:
        """The first stage's graph in Graphviz's language: as it runs, or `after` a pass."""
        return drawing.draw(self.translation(input_feed)[0], after)

    def translation(self, input_feed: Mapping[str, Array]) -> tuple[Translation, Mapping[str, int]]:
        """The first stage's graphs for such a feed, and the values of their symbols."""
        request = self._request(None, input_feed)
        function, values, _ = request.stage.call(request.arrays(input_feed))
        return function.translation(values), values

    def _request(self, output_names: Sequence[str] | None, feed: Mapping[str, Array]) -> Request:
        is_list = isinstance(output_names, list | tuple) and all(isinstance(n, str) for n in output_names)
        if not (output_names is None or is_list) or not isinstance(feed, Mapping):
            fail("expected a list of output names or None, and a dict of arrays by input name")
        key = tuple(output_names or ()), *feed
        return self._requests.get(key) or self._requests.put(key, self._new_request(output_names, feed))

    def _new_request(self, output_names: Sequence[str] | None, feed: Mapping[str, Array]) -> Request:
        names = output_names or [each.name for each in self._output_args]
        for what, given, known in (("output", names, self._outputs), ("input", feed, self._inputs)):
            if unknown := [name for name in given if name not in known]:
                fail(f"the model has no {what} {unknown[0]!r}: its {what}s are {', '.join(known)}")
        if missing := [each.name for each in self.get_inputs() if each.name not in feed]:
            fail(f"the feed lacks {', '.join(map(repr, missing))}")
        inputs = {name: self._inputs[name] for name in feed}
        return Request.of(self._block, inputs, [self._outputs[name] for name in names])


def _template(name: str, declared: Declared) -> Template | None:
    if declared.shape is None:
        return None
    return tuple(f"{name}.{axis}" if size is None else size for axis, size in enumerate(declared.shape))


def _argument(value: Any) -> NodeArg:
    code, shape = Declared.of(value)
    return NodeArg(value.name, f"tensor({tensors.type_name(code) if code else ''})", [*(shape or ())])
