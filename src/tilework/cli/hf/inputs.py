"""A model's arguments at a given size: real text, and noise for images and sound."""

import itertools
import re
import zlib
from typing import Any, NamedTuple

import numpy as np

from tilework.cli.hf.checkpoint import Checkpoint
from tilework.cli.hf.sentences import SENTENCES
from tilework.cli.tensor import Array
from tilework.errors import InvalidArguments

LENGTH, NEW_TOKENS = 128, 32
_SIDE = 224  # of an image, for a model that takes any
_TARGET_LENGTH = 4  # what a decoder is given beside its encoder's input


class Size(NamedTuple):
    batch: int
    length: int  # in tokens, or an image's side; 0 leaves it to the model
    new: int  # tokens to generate

    @classmethod
    def parse(cls, text: str) -> "Size":
        if not (match := re.fullmatch(r"([1-9]\d{0,5})(?:x([1-9]\d{0,5}))?(?:\+([1-9]\d{0,5}))?", text)):
            raise InvalidArguments("write a size as BATCH[xLENGTH][+NEW], such as 8x128 or 1x128+32")
        return cls(*(int(number or 0) for number in match.groups()))

    def __str__(self) -> str:
        return str(self.batch) + f"x{self.length}" * bool(self.length) + f"+{self.new}" * bool(self.new)


def make_feed(checkpoint: Checkpoint, model: Any, size: Size, is_ragged: bool) -> dict[str, Array]:
    config, main = model.config, model.main_input_name
    noise = np.random.default_rng(0).standard_normal
    if is_ragged and main != "input_ids":
        raise InvalidArguments("--skip-padding needs a model of text")

    feed: dict[str, Array] = {}
    if main == "input_ids":
        text = config.get_text_config()
        most = getattr(text, "max_position_embeddings", None) or np.inf
        length = size.length or int(min(LENGTH, most))
        if length + size.new > most:
            raise InvalidArguments(f"the model has only {most} positions")
        arrange = _padded if is_ragged else _dense
        feed = arrange(_tokenized(checkpoint, text.vocab_size), size.batch, length)
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        feed[main] = noise((size.batch, config.num_mel_bins, 2 * config.max_source_positions), np.float32)
    elif main != "pixel_values":
        raise InvalidArguments(f"bench has no data for a model of {main}")

    if main == "pixel_values" or (hasattr(config, "vision_config") and not checkpoint.generates):
        vision = getattr(config, "vision_config", config)
        side = (main == "pixel_values" and size.length) or getattr(vision, "image_size", _SIDE)
        shape = size.batch, getattr(vision, "num_channels", 3), *np.broadcast_to(side, 2)
        feed["pixel_values"] = noise(shape, np.float32)
    if config.is_encoder_decoder:
        length = (main == "input_features" and size.length) or _TARGET_LENGTH
        sentences = _tokenized(checkpoint, config.get_text_config(decoder=True).vocab_size)
        feed["decoder_input_ids"] = _dense(sentences, size.batch, length)["input_ids"]
    return feed


def _tokenized(checkpoint: Checkpoint, vocabulary: int) -> list[list[int]]:
    """A model that was saved without its tokenizer gets an arbitrary token for each word."""
    import transformers

    if not any(checkpoint.folder.glob("tokenizer*")):
        return [[zlib.crc32(word.encode()) % vocabulary for word in text.split()] for text in SENTENCES]
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
    return list(tokenizer(list(SENTENCES))["input_ids"])


def _dense(sentences: list[list[int]], batch: int, length: int) -> dict[str, Array]:
    tokens = np.resize(np.concatenate(sentences, dtype=np.int64), (batch, length))
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}


def _padded(sentences: list[list[int]], batch: int, length: int) -> dict[str, Array]:
    """A sentence to a row, cut at `length` and padded to the longest."""
    rows = [row[:length] for row in itertools.islice(itertools.cycle(sentences), batch)]
    lengths = np.array([*map(len, rows)])
    mask = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate(rows)
    return {"input_ids": tokens, "attention_mask": mask.astype(np.int64)}
