"""Attributes: all that a primitive is asked for besides its operation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tilework.errors import InvalidArguments
from tilework.specs.post_ops import Function, PostOp

MAX_POST_OPS = 32
_CHOICES = {"fpmath": ("strict", "bf16", "f16", "tf32", "any"), "scratchpad": ("library", "user")}


@dataclass(frozen=True, init=False)
class Attr:
    """Post-ops, the floating-point mode, and who owns the scratchpad.

    A plain function among `post_ops` stands for `post_ops.Function(function)`. An `fpmath` other than
    "strict" lets f32 inputs be rounded to that type where this is faster. With `scratchpad="user"`, every
    execution takes a `scratchpad` argument of `pd.scratchpad_desc`.
    """

    post_ops: tuple[PostOp, ...]
    fpmath: str
    scratchpad: str

    def __init__(
        self,
        post_ops: Iterable[PostOp | Callable[..., object]] = (),
        fpmath: str = "strict",
        scratchpad: str = "library",
    ) -> None:
        chain = tuple(Function(op) if callable(op) and not isinstance(op, type) else op for op in post_ops)
        if len(chain) > MAX_POST_OPS:
            raise InvalidArguments(f"at most {MAX_POST_OPS} post-ops can be fused, got {len(chain)}")
        for op in chain:
            if not isinstance(op, PostOp):
                raise InvalidArguments(f"expected a post-op or a function, got {op!r}")
        modes = {"fpmath": fpmath, "scratchpad": scratchpad}
        for name, mode in modes.items():
            if mode not in _CHOICES[name]:
                raise InvalidArguments(
                    f"unknown {name} mode {mode!r}: choose from {', '.join(_CHOICES[name])}"
                )
        vars(self).update(modes, post_ops=chain)

    def __str__(self) -> str:
        fields = [f"post_ops:{'+'.join(map(_short_name, self.post_ops))}"] if self.post_ops else []
        fields += [
            f"{name}:{mode}" for name in _CHOICES if (mode := getattr(self, name)) != _CHOICES[name][0]
        ]
        return " ".join(fields)


def _short_name(op: PostOp) -> str:
    return getattr(op, "algorithm", type(op).__name__.lower())


DEFAULT_ATTR = Attr()
