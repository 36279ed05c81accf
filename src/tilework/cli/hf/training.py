"""One step of training as a problem: forward, a squared error, backward, and PyTorch's fused AdamW."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilework.cli.bench.whole import WholeModel, Work
from tilework.cli.hf.checkpoint import TORCH_TYPES, Checkpoint
from tilework.cli.hf.inputs import Size
from tilework.cli.hf.sample import count, outputs, sample
from tilework.cli.tensor import Array
from tilework.layout import data_type

_SAMPLED = 1024  # elements of each gradient that are compared
_RATE = 1e-6  # the model stays much as it was, however many steps are timed


class Training(WholeModel):
    """The weights are f32. A narrower `precision` is autocast's."""

    def __init__(self, checkpoint: Checkpoint, size: Size, precision: str) -> None:
        self.checkpoint, self.precision = checkpoint, precision
        found = sample(checkpoint, size, is_ragged=False)
        self.feed, self.is_convolutional = found.feed, found.is_convolutional
        with np.load(checkpoint.derived(f"gradients-{size}.npz", self._write)) as file:
            gradients, operations = file["gradients"], int(file["operations"])
        # A gradient jumps wherever rounding flips a ReLU, so it is allowed the error of a narrower type.
        bits = 16 if precision == "f32" else 4
        super().__init__(found.feed, [gradients], Work(operations, precision, found.weights * 4), bits)

    def _write(self, path: Path) -> None:
        import torch

        feed = {name: torch.tensor(array) for name, array in self.feed.items()}
        model = self.checkpoint.load()
        step = Step(model, model, feed, "f32")
        np.savez(path, gradients=step.gradients(), operations=count(step.gradients)[0])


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

    def gradients(self) -> Array:
        """Some elements of each. Libraries draw different numbers, so a model with dropout is in `eval`."""
        self._model.train(not self.is_random)
        self._differentiate()
        self._model.train()
        flat = [p.grad.flatten() for p in self._model.parameters() if p.grad is not None]
        return np.concatenate([each[:: max(len(each) // _SAMPLED, 1)].numpy() for each in flat])

    def __call__(self) -> None:
        self._differentiate()
        self._optimiser.step()
