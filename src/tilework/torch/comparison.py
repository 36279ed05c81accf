"""`compare`: how far an optimised model's results lie from the original's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tilework.errors import InvalidArguments
from tilework.torch.tensors import Tensor


@dataclass(frozen=True)
class Comparison:
    error: float  # the largest relative L2 error of any floating output
    max_error: float  # of any element
    top1_agreement: float | None = None  # the share of predictions, for outputs with logits
    perplexity: float | None = None  # on the input, for language models
    reference_perplexity: float | None = None

    def __str__(self) -> str:
        parts = [f"relative error {self.error:.2e}, largest {self.max_error:.2e}"]
        if self.top1_agreement is not None:
            parts.append(f"top-1 agreement {self.top1_agreement:.1%}")
        if self.perplexity is not None:
            parts.append(f"perplexity {self.perplexity:.3f} against {self.reference_perplexity:.3f}")
        return "; ".join(parts)


def _floats(result: Any, real: Tensor | None) -> list[Tensor]:
    """Without the padded positions, whose values mean nothing."""
    tensors = [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_floating_point()]
    return [(x[real] if real is not None and x.shape[:2] == real.shape else x).double() for x in tensors]


def _perplexity(logits: Tensor, targets: Tensor, counted: Tensor) -> float:
    return math.exp(torch.nn.functional.cross_entropy(logits[counted].float(), targets[counted]))


def _language(model: Any, keywords: Mapping[str, Any], ours: Tensor, theirs: Tensor) -> tuple[float, ...]:
    if not (hasattr(model, "can_generate") and model.can_generate()):
        return ()
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    tokens = keywords.get(f"{prefix}input_ids")
    if tokens is None or tokens.shape != ours.shape[:2] or tokens.shape[1] < 2:
        return ()
    real = torch.ones_like(tokens) if (mask := keywords.get(f"{prefix}attention_mask")) is None else mask
    counted = (real[:, 1:] != 0) & (real[:, :-1] != 0)
    return tuple(_perplexity(logits[:, :-1], tokens[:, 1:], counted) for logits in (ours, theirs))


def compare(fast: Any, model: Any, inputs: Any) -> Comparison:
    """Runs both on `inputs`: a tensor, a tuple of arguments, or keywords such as a tokenizer gives."""
    keywords = dict(inputs) if isinstance(inputs, Mapping) else {}
    args = () if keywords else inputs if isinstance(inputs, tuple | list) else (inputs,)
    with torch.no_grad():
        results = fast(*args, **keywords), model(*args, **keywords)
    real = None if (mask := keywords.get("attention_mask")) is None else mask != 0
    ours, theirs = (_floats(result, real) for result in results)
    if not any(x.numel() for x in theirs) or [x.shape for x in ours] != [x.shape for x in theirs]:
        raise InvalidArguments(
            "compare: both models must give floating tensors of like shapes, not all empty"
        )
    pairs = [
        (torch.where(a == b, 0, a - b), b.nan_to_num(0, 0, 0))
        for a, b in zip(ours, theirs, strict=True)
        if b.numel()
    ]
    error = torch.stack([d.norm() / b.norm().clamp_min(1e-300) for d, b in pairs]).max().item()
    largest = torch.stack([d.abs().max() for d, _ in pairs]).max().item()
    if getattr(results[1], "logits", None) is None:
        return Comparison(error, largest)
    logits = [result.logits for result in results]
    a, b = (x.argmax(-1) for x in _floats(logits, real))
    named = ({"input_ids": args[0]} if args else {}) | keywords
    return Comparison(error, largest, (a == b).double().mean().item(), *_language(model, named, *logits))
