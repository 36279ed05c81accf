"""The contenders that run a whole ONNX file, each through its own session's ordinary call."""

import importlib.util
import os
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tilework as tw
from tilework.cli.bench.stopwatch import Stopwatch
from tilework.cli.contenders.contender import Call, Entry, Peer
from tilework.cli.contenders.ort import OnnxRuntime
from tilework.cli.contenders.ours import Tilework
from tilework.cli.operand import Operands
from tilework.cli.problem import Problem
from tilework.cli.tensor import Array
from tilework.errors import Unimplemented

Feed = dict[str, Array]
Runner = Callable[[Feed], Any]


class ModelPeer(Peer):
    def calls(self, problem: Problem, operands: Operands) -> Iterator[Call]:
        raise Unimplemented("it runs only whole models")


class Runtime(ModelPeer):
    """One session serves all the cases of a file, as it would in a server."""

    precisions: tuple[str, ...] = ("f32",)  # that it can be told to compute an f32 file in
    _loaded: tuple[tuple[Path, str], Runner] | None = None

    @abstractmethod
    def load(self, path: Path, threads: int, precision: str) -> Runner: ...

    def enter(self, problem: Any, copies: int) -> Entry:
        path, precision = problem.path, problem.precision if problem.precision in self.precisions else "f32"
        if not self._loaded or self._loaded[0] != (path, precision):
            self._loaded = (path, precision), self.load(path, tw.get_num_threads(), precision)
        run = partial(self._loaded[1], problem.feed)
        results = run()
        error = problem.verify([results[index] for index in range(len(results))])
        return Entry(Stopwatch([run]), f"{path.name} in {precision}, {error}")


class TileworkSession(Runtime):
    name = Tilework.name

    def start(self, threads: int) -> str:
        return tw.__version__

    def load(self, path: Path, threads: int, precision: str) -> Runner:
        from tilework.onnx import InferenceSession

        return partial(InferenceSession(path).run, None)


class OnnxRuntimeSession(Runtime):
    name, title = OnnxRuntime.name, OnnxRuntime.title

    def start(self, threads: int) -> str:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        return str(onnxruntime.__version__)

    def load(self, path: Path, threads: int, precision: str) -> Runner:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        return partial(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None)


class OpenVino(Runtime):
    name, title = "openvino", "OpenVINO"
    precisions = ("f32", "bf16")

    def start(self, threads: int) -> str:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report home
        return str(importlib.import_module("openvino").__version__)

    def load(self, path: Path, threads: int, precision: str) -> Runner:
        # Left to itself it would compute in bf16.
        options = {
            "INFERENCE_PRECISION_HINT": precision,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
        }
        model = importlib.import_module("openvino").Core().compile_model(str(path), "CPU", options)
        return partial(model.create_infer_request().infer, share_inputs=True, share_outputs=True)


RUNTIMES: dict[str, Peer] = {runtime.name: runtime for runtime in (OnnxRuntimeSession(), OpenVino())}


def reference(path: Path) -> Callable[[Feed], list[Array] | None]:
    """ONNX Runtime's results, where it is installed and runs the model. One thread leaves no pool to spin."""
    runtime, runner = OnnxRuntimeSession(), None
    with suppress(Exception):  # its errors have no common class
        runtime.start(1)
        runner = runtime.load(path, 1, "f32")

    def results(feed: Feed) -> list[Array] | None:
        with suppress(Exception):
            return runner(feed) if runner else None
        return None

    return results
