"""llama.cpp as a peer, through its C API: the prompt in one batch, then an argmax for each token."""

import importlib.util
import logging
import weakref
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import tilework as tw
from tilework.cli.bench.stopwatch import Stopwatch
from tilework.cli.contenders.contender import Entry
from tilework.cli.contenders.runtimes import ModelPeer
from tilework.cli.hf.conversion import FORMATS, converted
from tilework.cli.tensor import Array


class LlamaCpp(ModelPeer):
    """Flash attention may win one phase and lose the other, so it is a contender of its own."""

    name, title, uses_flash = "llama.cpp", "llama.cpp", False

    def locate(self) -> str | None:
        specs = [*map(importlib.util.find_spec, ("llama_cpp", "gguf"))]
        return str(Path(specs[0].origin or "").parent) if specs[0] and specs[1] else None

    def start(self, threads: int) -> str:
        import llama_cpp

        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        llama_cpp.llama_backend_init()
        return str(llama_cpp.__version__)

    def enter(self, problem: Any, copies: int) -> Entry:
        format, prompt = FORMATS[problem.weights or problem.precision], problem.feed["input_ids"]
        session = _Session(converted(problem.checkpoint, format), prompt.shape, problem.new, self.uses_flash)
        steps = [session.prefill(prompt).copy()]
        steps += [session.advance(tokens[:, None]).copy() for tokens in problem.tokens.T[:-1]]
        error = problem.verify([np.stack(steps, 1)], bits=16)  # its cache is f16
        laps: list[float] = []
        stopwatch = Stopwatch([partial(session.generate, prompt, problem.new, laps)])
        return Entry(stopwatch, f"{format}, {error}", laps=laps)


class LlamaCppFlash(LlamaCpp):
    name, title, uses_flash = "llama.cpp-flash", "llama.cpp, flash", True


class _Session:
    def __init__(self, path: Path, prompt: tuple[int, int], new: int, uses_flash: bool) -> None:
        import llama_cpp as api

        self._api, (rows, length), self._position = api, prompt, 0
        options = api.llama_model_default_params()
        options.n_gpu_layers = 0
        model = _made(api.llama_model_load_from_file(bytes(path), options), f"load {path}")
        weakref.finalize(self, api.llama_model_free, model).atexit = False
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

        options = api.llama_context_default_params()
        options.n_seq_max, options.n_ctx, options.n_batch = rows, rows * (length + new), rows * length
        options.n_threads = options.n_threads_batch = tw.get_num_threads()
        options.flash_attn_type = int(uses_flash)
        self._context = _made(api.llama_init_from_model(model, options), "make a context")
        self._batch = api.llama_batch_init(rows * length, 0, 1)
        # Finalizers of one object run newest first.
        weakref.finalize(self, api.llama_free, self._context).atexit = False
        weakref.finalize(self, api.llama_batch_free, self._batch).atexit = False

    def generate(self, prompt: Array, new: int, laps: list[float]) -> None:
        start = perf_counter()
        tokens = self.prefill(prompt).argmax(1, keepdims=True)
        laps.append(perf_counter() - start)
        for _ in range(new - 1):
            tokens = self.advance(tokens).argmax(1, keepdims=True)

    def prefill(self, prompt: Array) -> Array:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)
        self._position = 0
        return self.advance(prompt)

    def advance(self, tokens: Array) -> Array:
        """Each row's logits after its last token, valid until the next call."""
        batch, (rows, length) = self._batch, tokens.shape
        batch.n_tokens = tokens.size
        ids, positions, wanted = batch.token, batch.pos, batch.logits
        counts, sequences = batch.n_seq_id, batch.seq_id
        for at, token in enumerate(tokens.ravel().tolist()):
            sequences[at][0], column = divmod(at, length)
            ids[at], positions[at] = token, self._position + column
            counts[at], wanted[at] = 1, column == length - 1
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self._position += length
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._context), (rows, self._vocabulary))


def _made(handle: Any, action: str) -> Any:
    if not handle:
        raise RuntimeError(f"llama.cpp could not {action}")
    return handle
