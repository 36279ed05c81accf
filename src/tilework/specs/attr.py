"""Attributes: all that a primitive is asked for besides its operation."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tilework.errors import InvalidArguments
from tilework.specs.checks import Checks
from tilework.specs.draws import Dropout
from tilework.specs.post_ops import Function, PostOp
from tilework.specs.quantization import Granularity, Scales, ZeroPoints

MAX_POST_OPS = 32
_CHOICES = {"fpmath": ("strict", "bf16", "f16", "tf32", "any"), "scratchpad": ("library", "user")}


@dataclass(frozen=True, init=False)
class Attr:
    """Post-ops, scales and zero points, the floating-point mode, and who owns the scratchpad.

    A plain function among `post_ops` stands for `post_ops.Function(function)`. An `fpmath` other than
    "strict" lets f32 inputs be rounded to that type where this is faster. With `scratchpad="user"`, every
    execution takes a `scratchpad` argument of `pd.scratchpad_desc`.

    `scales` and `zero_points` map an argument's name to a `Scales` or `ZeroPoints`, or just to its mask.
    The values arrive with each execution, as `src_scales`, `weights_zero_points` and so on.

    `quantize_src` lets a product round floating src to int8 as it goes, with a scale for each "row" or for
    each group of so many values, and then multiply integers.

    `dropout` comes after the bias and before the post-ops. `rounding` maps an output's name to "nearest" or
    "stochastic". With the latter, every execution takes an s64 `rounding_seed`.
    """

    post_ops: tuple[PostOp, ...]
    fpmath: str
    scratchpad: str
    quantization: tuple[tuple[str, Granularity], ...]  # each with the name of the argument that it is for
    quantize_src: int | Literal["row"] | None
    dropout: Dropout | None
    stochastic: tuple[str, ...]  # the outputs that are rounded at random

    def __init__(
        self,
        post_ops: Iterable[PostOp | Callable[..., object]] = (),
        fpmath: str = "strict",
        scratchpad: str = "library",
        scales: Mapping[str, Scales | int] | None = None,
        zero_points: Mapping[str, ZeroPoints | int] | None = None,
        quantize_src: int | Literal["row"] | None = None,
        dropout: Dropout | float | None = None,
        rounding: Mapping[str, str] | None = None,
    ) -> None:
        check = Checks("Attr")
        if not (quantize_src in (None, "row") or (type(quantize_src) is int and 0 < quantize_src < 1 << 62)):
            check.fail(f"quantize_src must be 'row' or a group size, got {quantize_src!r}")
        vars(self).update(
            post_ops=_chain(check, post_ops),
            fpmath=check.choice("fpmath mode", fpmath, _CHOICES["fpmath"]),
            scratchpad=check.choice("scratchpad mode", scratchpad, _CHOICES["scratchpad"]),
            quantization=(*_by_argument(Scales, scales), *_by_argument(ZeroPoints, zero_points)),
            quantize_src=quantize_src,
            dropout=dropout if isinstance(dropout, Dropout | None) else Dropout(dropout),
            stochastic=_stochastic({} if rounding is None else rounding),
        )

    @classmethod
    def quantized(cls, quantization: Iterable[tuple[str, Granularity]], **others: Any) -> "Attr":
        """With scales and zero points as `quantization` lists them, and the constructor's other arguments."""
        by_field: dict[str, Any] = {Scales.field: {}, ZeroPoints.field: {}}
        for name, how in quantization:
            by_field[how.field][name] = how
        return cls(**by_field, **others)

    def requantized(self, quantization: Iterable[tuple[str, Granularity]]) -> "Attr":
        """The same post-ops and arithmetic, for arguments whose axes have been rearranged."""
        modes = {"fpmath": self.fpmath, "quantize_src": self.quantize_src}
        return self.quantized(quantization, post_ops=self.post_ops, **modes)

    @property
    def scales(self) -> dict[str, Scales]:
        return {name: how for name, how in self.quantization if isinstance(how, Scales)}

    @property
    def zero_points(self) -> dict[str, ZeroPoints]:
        return {name: how for name, how in self.quantization if isinstance(how, ZeroPoints)}

    def __str__(self) -> str:
        fields = [f"post_ops:{'+'.join(map(_short_name, self.post_ops))}"] if self.post_ops else []
        fields += [
            f"{name}:{mode}" for name in _CHOICES if (mode := getattr(self, name)) != _CHOICES[name][0]
        ]
        fields += [f"quantize_src:{self.quantize_src}"] if self.quantize_src else []
        fields += [f"dropout:{self.dropout.probability}"] if self.dropout else []
        fields += [f"{name}_rounding:stochastic" for name in self.stochastic]
        return " ".join([*fields, *(f"{name}_{how.field}:{how}" for name, how in self.quantization)])


def _chain(check: Checks, post_ops: Iterable[PostOp | Callable[..., object]]) -> tuple[PostOp, ...]:
    given = check.sequence("post_ops", post_ops)
    if len(given) > MAX_POST_OPS:
        check.fail(f"at most {MAX_POST_OPS} post-ops can be fused, got {len(given)}")
    for op in given:
        if isinstance(op, type) or not (isinstance(op, PostOp) or callable(op)):
            check.fail(f"expected a post-op or a function, got {op!r}")
    return tuple(op if isinstance(op, PostOp) else Function(op) for op in given)


def _by_argument(
    kind: type[Granularity], given: Mapping[str, Granularity | int] | None
) -> list[tuple[str, Granularity]]:
    if given is None:
        return []
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise InvalidArguments(f"{kind.field} must map names of arguments to masks, got {given!r}")
    return [(name, how if isinstance(how, kind) else kind(how)) for name, how in sorted(given.items())]  # type: ignore[arg-type]


def _stochastic(rounding: Mapping[str, str]) -> tuple[str, ...]:
    if not isinstance(rounding, Mapping) or not all(
        isinstance(name, str) and isinstance(mode, str) and mode in ("nearest", "stochastic")
        for name, mode in rounding.items()
    ):
        raise InvalidArguments(
            f"rounding must map names of outputs to 'nearest' or 'stochastic', got {rounding!r}"
        )
    return tuple(sorted(name for name, mode in rounding.items() if mode == "stochastic"))


def _short_name(op: PostOp) -> str:
    return getattr(op, "algorithm", type(op).__name__.lower())


DEFAULT_ATTR = Attr()
