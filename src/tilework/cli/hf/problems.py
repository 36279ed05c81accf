"""What is raced: one forward pass of a pretrained model, or one call of its `generate`."""

import copy
from pathlib import Path

from tilework.cli.bench.whole import WholeModel, Work
from tilework.cli.hf.checkpoint import Checkpoint
from tilework.cli.hf.export import exported
from tilework.cli.hf.inputs import Size
from tilework.cli.hf.sample import sample
from tilework.cli.tensor import Array
from tilework.layout import data_type

CODE_BITS = {"int8": 8, "int4": 4}


class Pretrained(WholeModel):
    def __init__(
        self, checkpoint: Checkpoint, size: Size, precision: str, weights: str | None, is_ragged: bool
    ) -> None:
        self.checkpoint, self.precision, self.weights = checkpoint, precision, weights
        self.is_ragged, self.new = is_ragged, size.new
        found = sample(checkpoint, size, is_ragged)
        self.is_convolutional, self._step_operations = found.is_convolutional, found.step_operations

        bits = CODE_BITS[weights] if weights else data_type(precision).bits
        if weights and not found.is_convolutional:  # only linear layers are quantised
            work = Work(found.operations, "s8", found.weights * bits // 8)
        else:
            work = Work(found.operations, precision, found.weights * data_type(precision).itemsize)
        super().__init__(found.feed, found.expected, work, bits)

    @property
    def path(self) -> Path:
        return exported(self.checkpoint, self.feed, self.weights)

    def compared(self, result: Array) -> Array:
        """Padded positions mean nothing."""
        mask = self.feed.get("attention_mask")
        is_by_token = mask is not None and result.ndim > 2 and result.shape[:2] == mask.shape
        return super().compared(result[mask != 0] if is_by_token else result)


class Generation(Pretrained):
    """Its work is that of the prompt, up to the first new token."""

    @property
    def tokens(self) -> Array:
        """The reference's choices, as [batch, step]."""
        chosen: Array = self.expected[0].argmax(-1)
        return chosen

    def compared(self, result: Array) -> Array:
        """Adding a number to all of a step's logits changes nothing."""
        logits = WholeModel.compared(self, result)
        centred: Array = logits - logits.mean(-1, keepdims=True)
        return centred

    def phases(self) -> dict[str, "Generation"]:
        """The same problem with the work of each phase, and the tokens that the phase is rated by."""
        rows, steps = len(self.tokens), self.new - 1
        prefill = self.work
        decode = Work(steps * self._step_operations, prefill.dtype, steps * prefill.nbytes)
        total = Work(prefill.operations + decode.operations, prefill.dtype, prefill.nbytes + decode.nbytes)
        phases = {"prefill": self._with(prefill, self.feed["input_ids"].size)}
        if steps:
            phases |= {"decode": self._with(decode, rows * steps), "total": self._with(total, 0)}
        return phases

    def _with(self, work: Work, rated_tokens: int) -> "Generation":
        phase = copy.copy(self)
        phase.set_work(work)
        phase.rated_tokens = rated_tokens
        return phase
