"""The contenders that run a PyTorch model: eager, Inductor, and Tilework's two ways in."""

import os
from functools import partial
from time import perf_counter
from typing import Any

import tilework as tw
from tilework.cli.bench.stopwatch import Stopwatch
from tilework.cli.contenders.contender import Entry
from tilework.cli.contenders.ours import Tilework
from tilework.cli.contenders.pytorch import PyTorch
from tilework.cli.contenders.runtimes import ModelPeer
from tilework.cli.hf.checkpoint import cache_folder
from tilework.cli.hf.problems import Generation, Pretrained
from tilework.cli.hf.sample import outputs
from tilework.cli.hf.training import Step, Training
from tilework.cli.tensor import Array


class Eager(ModelPeer):
    name, title = PyTorch.name, "Eager"
    quantizes, wants_channels_last, compiles_slowly = False, True, False

    def locate(self) -> str | None:
        return PyTorch().locate()

    def start(self, threads: int) -> str:
        return PyTorch().start(threads)

    def prepare(self, model: Any, problem: Any) -> Any:
        return model

    def enter(self, problem: Any, copies: int) -> Entry:
        import torch

        model = problem.checkpoint.load("f32" if isinstance(problem, Training) else problem.precision)
        feed = {name: torch.tensor(array) for name, array in problem.feed.items()}
        feed = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in feed.items()}
        if problem.is_convolutional and self.wants_channels_last:
            model.to(memory_format=torch.channels_last)
            feed |= {name: x.to(memory_format=torch.channels_last) for name, x in feed.items() if x.ndim == 4}
        if isinstance(problem, Training):
            return self._train(problem, Step(model, self.prepare(model, problem), feed, problem.precision))
        model = self.prepare(model, problem)

        laps: list[float] = []
        if isinstance(problem, Generation):
            generate = partial(model.generate, **feed, max_new_tokens=problem.new)
            results = [_forced_logits(generate, problem.tokens)]
            run = partial(_FirstToken(laps).run, generate)
        else:
            results, run = outputs(model(**feed)), partial(model, **feed)
        error = problem.verify([result.float().numpy() for result in results])
        precision = (self.quantizes and problem.weights) or problem.precision
        return Entry(Stopwatch([run]), f"{precision}, {error}", laps=laps)

    def _train(self, problem: Training, step: Step) -> Entry:
        is_checked = not (step.is_random and self.compiles_slowly)  # that would take a second compilation
        error = problem.verify(step.gradients()) if is_checked else "unchecked"
        step()
        return Entry(Stopwatch([partial(step)]), f"{problem.precision}, {error}")


class Inductor(Eager):
    name, title = "inductor", "Inductor"
    compiles_slowly = True

    def __init__(self, freezes: bool) -> None:
        self._freezes = freezes

    def environment(self, threads: int) -> dict[str, str | None]:
        return super().environment(threads) | {
            "TORCHINDUCTOR_FREEZING": str(int(self._freezes)),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool of processes would not stop with this one
            "TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR")
            or str(cache_folder() / "inductor"),
        }

    def prepare(self, model: Any, problem: Any) -> Any:
        return _compiled(model, "inductor")


class Optimized(Eager):
    name = Tilework.name
    quantizes, wants_channels_last = True, False

    def start(self, threads: int) -> str:
        super().start(threads)
        return tw.__version__

    def prepare(self, model: Any, problem: Pretrained) -> Any:
        from tilework.torch import optimize

        return optimize(model, weights=problem.weights, skip_padding=problem.is_ragged)


class Compiled(Optimized):
    def prepare(self, model: Any, problem: Pretrained) -> Any:
        from tilework.torch.backend import compile_graph

        return _compiled(model, compile_graph)


def _compiled(model: Any, backend: Any) -> Any:
    import torch

    torch.compiler.reset()  # or a second size would make all sizes symbolic
    return torch.compile(model, backend=backend)


def _forced_logits(generate: partial[Any], tokens: Array) -> Any:
    """Each step's logits along the reference's tokens, from which a narrower type would soon stray."""
    import torch

    columns = iter(torch.tensor(tokens.T))

    def force(history: Any, scores: Any) -> Any:
        return torch.zeros_like(scores).scatter_(1, next(columns)[:, None], 1)

    result = generate(logits_processor=[force], output_logits=True, return_dict_in_generate=True)
    return torch.stack(result.logits, 1)


class _FirstToken:
    """A streamer that notes how long the first new token took. `generate` puts the prompt before it."""

    def __init__(self, laps: list[float]) -> None:
        self._laps = laps

    def run(self, generate: partial[Any]) -> None:
        self._puts, self._start = 0, perf_counter()
        generate(streamer=self)

    def put(self, tokens: Any) -> None:
        self._puts += 1
        if self._puts == 2:
            self._laps.append(perf_counter() - self._start)

    def end(self) -> None:
        pass
