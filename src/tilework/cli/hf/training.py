"""One step of training as a problem: forward, a squared error, backward, and PyTorch's fused AdamW."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilework.cli.bench.whole import WholeModel, Work
from tilework.cli.hf.checkpoint import TORCH_TYPES, Checkpoint
from tilework.cli.hf.inputs import Size
from tilework.cli.hf.sample import count, outputs, sample
from tilework.cli.tensor import Array
from tilework.cli.verify import Mismatch
from tilework.layout import data_type

_SAMPLED = 1024  # elements of each gradient that are compared
_RATE = 1e-6  # the model stays much as it was, however many steps are timed
_NUDGE = 1e-5  # of each weight: more than any order of sums in f32 loses, Winograd's included
_ROUNDING = {"f32": _NUDGE, "f16": 2**-11, "bf16": 2**-8}
_TRIALS = 2


class Training(WholeModel):
    """The weights are f32. A narrower `precision` is autocast's.

    No one tolerance suits all gradients: they jump wherever rounding flips a ReLU, and some are zero but for
    rounding. So each may be off by a multiple of what eager's is, in this precision with nudged weights.
    """

    def __init__(self, checkpoint: Checkpoint, size: Size, precision: str) -> None:
        self.checkpoint, self.precision = checkpoint, precision
        found = sample(checkpoint, size, is_ragged=False)
        self.feed, self.is_convolutional = found.feed, found.is_convolutional
        with np.load(checkpoint.derived(f"gradients-{size}-{precision}.npz", self._write)) as file:
            self._names, self._limits = file["names"].tolist(), file["limits"].tolist()
            gradients = [file[f"arr_{index}"] for index in range(len(self._names))]
            work = Work(int(file["operations"]), precision, found.weights * 4)
        super().__init__(found.feed, gradients, work, data_type(precision).bits)

    def _write(self, path: Path) -> None:
        import torch

        feed = {name: torch.tensor(array) for name, array in self.feed.items()}
        model, noise = self.checkpoint.load(), torch.Generator().manual_seed(0)
        step = Step(model, model, feed, "f32")
        exact, operations = step.gradients(), count(step.gradients)[0]
        names = [name for name, p in model.named_parameters() if p.grad is not None]

        sizes = np.array([*map(_rms, exact)])
        errors = _ROUNDING[self.precision] * sizes
        step = Step(model, model, feed, self.precision)
        for _ in range(_TRIALS):
            for p in model.parameters():
                p.data *= 1 + _NUDGE * torch.randn(p.shape, generator=noise)
            errors = np.maximum(errors, [_rms(a - b) for a, b in zip(step.gradients(), exact, strict=True)])
        errors[errors >= sizes] += _ROUNDING[self.precision] * np.median(sizes)  # these are only rounding
        # Two trials say little about a gradient of few elements, so small errors get a wider margin.
        limits = np.clip(sizes / 10, 2 * errors, 8 * errors)
        np.savez(path, *exact, names=names, limits=limits, operations=operations)

    def verify(self, results: Sequence[Array], bits: int = 64) -> str:
        if len(results) != len(self.expected):
            raise Mismatch(f"{len(results)} parameters have a gradient, not {len(self.expected)}")
        errors = [found - wanted for found, wanted in zip(results, self.expected, strict=True)]
        for name, error, limit in zip(self._names, map(_rms, errors), self._limits, strict=True):
            if not error <= limit:
                raise Mismatch(f"the gradient of {name} is off by {error:.2g}, and may be by {limit:.2g}")
        return f"error {_rms(np.concatenate(errors)) / (_rms(np.concatenate(self.expected)) or 1):.1e}"


def _rms(values: Array) -> float:
    return float(np.linalg.norm(values.astype(np.float64)) / max(values.size, 1) ** 0.5)


class Step:
    """`run` is `model`, or what a compiler made of it."""

    def __init__(self, model: Any, run: Any, feed: dict[str, Any], precision: str) -> None:
        import torch

        model.config.use_cache = False
        self._model, self._run, self._feed = model.requires_grad_().train(), run, feed
        dtype = getattr(torch, TORCH_TYPES[precision])
        self._autocast = partial(torch.autocast, "cpu", dtype, enabled=data_type(precision).bits < 32)
        self._optimiser = torch.optim.AdamW(model.parameters(), _RATE, fused=True)
        self._targets: list[Any] = []

    @property
    def is_random(self) -> bool:
        rates = (value for name, value in self._model.config.to_dict().items() if "drop" in name)
        return any(isinstance(rate, float) and rate > 0 for rate in rates)

    def _differentiate(self) -> None:
        import torch

        self._optimiser.zero_grad()
        with torch.enable_grad():
            with self._autocast():
                results = [x.float() for x in outputs(self._run(**self._feed)) if x.requires_grad]
            if not self._targets:
                noise = torch.Generator().manual_seed(0)
                self._targets = [torch.randn(x.shape, generator=noise) for x in results]
            torch.stack([*map(torch.nn.functional.mse_loss, results, self._targets)]).sum().backward()

    def gradients(self) -> list[Array]:
        """Some elements of each. Libraries draw different numbers, so a model with dropout is in `eval`."""
        self._model.train(not self.is_random)
        self._differentiate()
        self._model.train()
        flat = [p.grad.flatten() for p in self._model.parameters() if p.grad is not None]
        return [each[:: max(len(each) // _SAMPLED, 1)].numpy().copy() for each in flat]

    def __call__(self) -> None:
        self._differentiate()
        self._optimiser.step()
