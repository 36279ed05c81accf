"""A model as an ONNX file, with its sizes fixed, which lets a runtime fold and plan the most."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tilework.cli.hf.checkpoint import Checkpoint
from tilework.cli.hf.sample import outputs
from tilework.cli.tensor import Array

_OPSET = 18


def exported(checkpoint: Checkpoint, feed: dict[str, Array], weights: str | None) -> Path:
    shapes = dict.fromkeys("x".join(map(str, array.shape)) for array in feed.values())
    stem = "-".join(shapes)
    plain = checkpoint.derived(f"{stem}.onnx", partial(_export, checkpoint, feed))
    if not weights:
        return plain
    return checkpoint.derived(f"{stem}-{weights}.onnx", partial(_QUANTIZERS[weights], plain))


@contextmanager
def _without_advice() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


@_without_advice()
def _export(checkpoint: Checkpoint, feed: dict[str, Array], path: Path) -> None:
    from unittest import mock

    import torch

    class Positional(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            # Attention in its plain spelling is what the runtimes' patterns were written for.
            self.model = checkpoint.load(attn_implementation="eager")

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            return tuple(outputs(self.model(**dict(zip(feed, tensors, strict=True)))))

    arguments = Positional().eval(), tuple(map(torch.from_numpy, feed.values())), str(path)
    export = partial(torch.onnx.export, *arguments, input_names=[*feed], opset_version=_OPSET, verbose=False)
    try:
        with mock.patch.object(torch._C, "_jit_onnx_log"):  # on failing, it would print the whole graph
            export(dynamo=False)  # several times quicker
    except Exception:
        export(dynamo=True)


@_without_advice()
def _int8(source: Path, path: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, path, ["MatMul"], per_channel=True, use_external_data_format=True)


@_without_advice()
def _int4(source: Path, path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    int8_activations = 4
    quantizer = MatMulNBitsQuantizer(
        str(source), block_size=32, is_symmetric=True, accuracy_level=int8_activations
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(path), use_external_data_format=True)


_QUANTIZERS = {"int8": _int8, "int4": _int4}
