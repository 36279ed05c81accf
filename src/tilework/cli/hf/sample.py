"""One run of a model in eager f32: the results that contenders must match, and the work that it took."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilework.cli.hf.checkpoint import Checkpoint
from tilework.cli.hf.inputs import Size, make_feed
from tilework.cli.tensor import Array


class Sample(NamedTuple):
    feed: dict[str, Array]
    expected: list[Array]  # of a generation: each step's logits, as [batch, step, token]
    operations: int  # of a generation: up to its first token
    step_operations: int  # for each further token
    weights: int  # the elements that every pass reads
    is_convolutional: bool


def sample(checkpoint: Checkpoint, size: Size, is_ragged: bool) -> Sample:
    name = f"sample-{size}{'-ragged' * is_ragged}.npz"
    with np.load(checkpoint.derived(name, partial(_write, checkpoint, size, is_ragged))) as file:
        feed = {key: file[key] for key in file["inputs"].tolist()}
        operations, step, weights, convolutions = file["counts"].tolist()
        expected = [file[key] for key in file.files if key.startswith("arr_")]
    return Sample(feed, expected, operations, step, weights, 2 * convolutions > operations)


def outputs(result: Any) -> list[Any]:
    """The tensors of a model's result."""
    import torch

    return [value for value in result.values() if isinstance(value, torch.Tensor)]


def _write(checkpoint: Checkpoint, size: Size, is_ragged: bool, path: Path) -> None:
    import torch

    model = checkpoint.load()
    feed = make_feed(checkpoint, model, size, is_ragged)
    tensors = {name: torch.from_numpy(array) for name, array in feed.items()}
    if size.new:
        generate = partial(model.generate, **tensors, output_logits=True, return_dict_in_generate=True)
        expected = [torch.stack(generate(max_new_tokens=size.new).logits, 1)]
        first, second = (count(partial(generate, max_new_tokens=new)) for new in (1, 2))
        work, step = first, second[0] - first[0]
    else:
        expected, step = outputs(model(**tensors)), 0
        parts = _unpadded(tensors) if is_ragged else [tensors]
        work = count(lambda: [model(**part) for part in parts])

    layers = (layer for layer in model.modules() if not isinstance(layer, torch.nn.Embedding))
    weights = sum(each.numel() for each in {p for layer in layers for p in layer.parameters(recurse=False)})
    arrays: dict[str, Any] = {"inputs": [*feed], "counts": [work[0], step, weights, work[1]], **feed}
    np.savez(path, *(tensor.numpy() for tensor in expected), **arrays)


def _unpadded(tensors: dict[str, Any]) -> list[dict[str, Any]]:
    """Each row alone, since work on padding is not needed."""
    padded = ("input_ids", "attention_mask")
    return [
        {name: x[row : row + 1, : length if name in padded else None] for name, x in tensors.items()}
        for row, length in enumerate(tensors["attention_mask"].sum(1).tolist())
    ]


def count(run: Callable[[], object]) -> tuple[int, int]:
    """The operations of all products and convolutions, and of the convolutions alone."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    # The counter does not know the fused attention of CPUs.
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops(), counter.get_flop_counts()["Global"].get(torch.ops.aten.convolution, 0)
